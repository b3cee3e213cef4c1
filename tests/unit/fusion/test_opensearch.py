"""What no OpenSearch that runs here can confirm: the arithmetic of 3.x, written out."""

import pytest

from esfusion.fusion.float32 import above, f32, printed
from esfusion.fusion.opensearch import Bound, Candidate, Processor, fuse_pools


def fused(legs, **processor):
    pool = [[Candidate(key, score, ord(key)) for key, score in leg.items()] for leg in legs]
    return {key: printed(score) for key, score in fuse_pools([pool], Processor(**processor), len(legs)).scores.items()}


def test_z_score_uses_the_sample_deviation_and_has_quirks():
    # Mean 4, sample deviation 2. A score at the mean becomes the raw maximum, and one below it 0.001.
    assert fused([{"a": 6, "b": 4, "c": 2}], normalization="z_score") == {"b": 6, "a": 1, "c": 0.001}
    assert fused([{"a": 3.5}], normalization="z_score") == {"a": 3.5}


@pytest.mark.parametrize(
    ("lower", "upper", "expected"),
    [
        (Bound("apply", 0), Bound(), [1, 0.5, 0.25]),
        (Bound("apply", 3), Bound(), [1, 0.2, 0.001]),
        (Bound("clip", 5), Bound(), [1, 0.001, 0.001]),
        (Bound("clip", 9), Bound(), [1, 1 / 3, 0.001]),
        (Bound(), Bound("apply", 10), [0.75, 0.25, 0.001]),
        (Bound(), Bound("clip", 6), [1, 0.5, 0.001]),
    ],
)
def test_bounds(lower, upper, expected):
    result = fused([{"a": 8, "b": 4, "c": 2}], lower_bounds=(lower,), upper_bounds=(upper,))
    assert [result[key] for key in "abc"] == pytest.approx(expected)


def test_ranks_are_global_only_from_3_5():
    pools = [[[Candidate("weak", 1, 0)]], [[Candidate("strong", 9, 0)]]]
    by_shard, overall = (
        fuse_pools(pools, Processor("rrf", "rrf", rank_constant=1, global_ranks=flag), 1) for flag in (False, True)
    )
    assert by_shard.scores == {"weak": 0.5, "strong": 0.5}
    assert overall.scores == {"strong": 0.5, "weak": f32(1 / 3)}


@pytest.mark.parametrize("value", [0.0, 1e-45, 1e-39, 0.99999994, 1.0, 3.3, 1e30])
def test_the_next_float32(value):
    np = pytest.importorskip("numpy")
    assert above(f32(value)) == float(np.nextafter(np.float32(value), np.float32("inf")))
