"""ranx is an independent implementation of the same papers."""

import random

import pytest

from esfusion import fuse

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def ranx():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_DISABLE_JIT", "1")  # compiling would take a minute
        import ranx

        yield ranx


def queries(legs, pool):
    rng = random.Random(legs)
    return {
        f"q{n}": [{f"d{doc}": rng.uniform(0, 20) for doc in rng.sample(range(pool), 25)} for _ in range(legs)]
        for n in range(20)
    }


def theirs(ranx, data, **options):
    legs = len(next(iter(data.values())))
    runs = [ranx.Run({name: lists[leg] for name, lists in data.items()}) for leg in range(legs)]
    return ranx.fuse(runs, **options).to_dict()


@pytest.mark.parametrize("legs", [2, 3])
@pytest.mark.parametrize(
    ("ours", "options"),
    [
        ({"method": "rrf"}, {"method": "rrf", "norm": None}),
        ({"method": "rrf", "k": 7}, {"method": "rrf", "norm": None, "params": {"k": 7}}),
        ({"method": "combsum"}, {"method": "sum", "norm": "min-max"}),
        ({"method": "combmnz"}, {"method": "mnz", "norm": "min-max"}),
    ],
)
def test_scores_agree(ranx, legs, ours, options):
    data = queries(legs, pool=60)
    for name, expected in theirs(ranx, data, **options).items():
        assert dict(fuse(data[name], **ours)) == pytest.approx(dict(expected))


def test_weights_agree(ranx):
    data = queries(2, pool=60)
    for name, expected in theirs(ranx, data, method="wsum", norm="min-max", params={"weights": [0.3, 0.7]}).items():
        assert dict(fuse(data[name], "combsum", weights=[0.3, 0.7])) == pytest.approx(dict(expected))


def test_zscore_agrees_but_for_its_shift(ranx):
    data = queries(2, pool=25)  # both legs hold every document, so the shift is one constant
    for name, expected in theirs(ranx, data, method="sum", norm="zmuv").items():
        shifts = [score - expected[key] for key, score in fuse(data[name], "combsum", normalize="zscore")]
        assert shifts == pytest.approx([shifts[0]] * 25)
