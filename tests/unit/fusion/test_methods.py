"""Each normalizer, combiner and production detail, against arithmetic that is written out."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import esfusion
from esfusion import fuse
from esfusion.fusion.combine import COMBINERS
from esfusion.fusion.neighbours import changes, likeness_of, packed
from esfusion.fusion.normalize import NORMALIZERS

BUILT_IN_NORMALIZERS, BUILT_IN_METHODS = (
    [name for name in NORMALIZERS if name not in ("none", "calibrated", "quantile")],
    [name for name in COMBINERS if name != "learned"],
)
one_leg = st.dictionaries(st.integers(0, 40), st.integers(0, 4000).map(lambda n: n / 16), max_size=25)


def normalized(scores, normalize):
    fused = dict(fuse([dict(enumerate(scores))], "combsum", normalize=normalize))
    return [fused[key] for key in range(len(scores))]


def order(fused):
    return [key for key, _ in fused]


def test_rrf_of_four_documents():
    first, second = (["A", "C", "x", "B", *"efgh", "D"], ["y", "B", "D", *"ijkl", "A"])
    fused = dict(fuse([first, second]))
    assert {key: round(fused[key], 5) for key in "ABCD"} == {"B": 0.03175, "A": 0.03110, "D": 0.03037, "C": 0.01613}


SEVEN = [9, 7, 5, 5, 4, 4, 4, 2]  # mean 5, deviation 2
E = math.e


@pytest.mark.parametrize(
    ("normalize", "scores", "expected"),
    [
        ({"name": "minmax", "lower": 0}, [0.91, 0.90, 0.89], [1, 0.90 / 0.91, 0.89 / 0.91]),
        ({"name": "minmax", "lower": 2, "upper": 6}, [8, 3, 1], [1, 0.25, 0]),
        ({"name": "minmax", "lower": 0}, [0.4], [1]),
        ({"name": "minmax", "lower": 0}, [0.4, 0.4], [1, 1]),
        ({"name": "minmax", "lower": 5}, [2, 1], [0, 0]),
        ({"name": "minmax", "upper": 1}, [3, 2], [1, 1]),
        ({"name": "zscore", "clip": 1}, SEVEN, [2, 2, 1, 1, 0.5, 0.5, 0.5, 0]),
        ("sum", [6, 3, 1], [0.6, 0.3, 0.1]),
        ("sum", [2, -1], [1, 0]),
        ("softmax", [1001, 1000], [E / (E + 1), 1 / (E + 1)]),
        ({"name": "softmax", "temperature": 2}, [3, 1], [E / (E + 1), 1 / (E + 1)]),
        ("rank", [9, 8], [1 / 61, 1 / 62]),
        ("l2", [4, 3], [0.8, 0.6]),
        ("l2", [0, 0], [0, 0]),
        ("dbsf", SEVEN, [(score + 1) / 12 for score in SEVEN]),
        ("dbsf", [3], [0.5]),
        ("theoretical", [8, 2], [1, 0.25]),
        ({"name": "theoretical", "minimum": -1}, [0.6, -0.2], [1, 0.5]),
        ("excess", [7, 3, 1], [0.75, 0.25, 0]),
        ("mixture", [5, 3, 1], [1, 0.5, 0]),
    ],
)
def test_a_normalizer(normalize, scores, expected):
    assert normalized(scores, normalize) == pytest.approx(expected)


def test_mixture_finds_the_relevant_documents():
    rng = random.Random(0)
    relevant, others = [rng.gauss(12, 1) for _ in range(15)], [rng.expovariate(1) + 2 for _ in range(185)]
    probabilities = normalized(relevant + others, "mixture")
    assert min(probabilities[:15]) > 0.8
    assert sum(probabilities) == pytest.approx(15, abs=1.5)


def test_each_leg_can_have_its_own_normalizer():
    fused = fuse([{"a": 4, "b": 3}, {"a": 1, "b": 3}], "combsum", normalize=["l2", {"name": "sum"}])
    assert dict(fused) == pytest.approx({"a": 0.8 + 0.25, "b": 0.6 + 0.75})


@pytest.mark.parametrize(
    ("method", "both", "one"),
    [
        ("combmax", 3 * 0.2, 0.5),
        ("arithmetic_mean", (0.4 + 3 * 0.2) / 4, 0.5 / 4),
        ("geometric_mean", (0.4 * 0.2**3) ** 0.25, 0),
        ("harmonic_mean", 4 / (1 / 0.4 + 3 / 0.2), 0),
    ],
)
def test_a_combiner(method, both, one):
    fused = fuse([{"both": 0.4, "one": 0.5}, {"both": 0.2}], method, normalize="none", weights=[1, 3])
    assert dict(fused) == pytest.approx({"both": both, "one": one})


@given(
    st.lists(one_leg, min_size=1, max_size=3), st.sampled_from(BUILT_IN_METHODS), st.sampled_from(BUILT_IN_NORMALIZERS)
)
def test_every_rule_gives_finite_scores_that_are_not_negative_and_never_rise(legs, method, normalize):
    fused = fuse(legs, method, normalize=normalize)
    scores = [score for _, score in fused]
    assert scores == sorted(scores, reverse=True)
    assert all(0 <= score < math.inf for score in scores)
    assert sorted(order(fused)) == sorted(legs[0] if method == "cascade" else set().union(*legs))


@given(one_leg, st.sampled_from(BUILT_IN_NORMALIZERS))
def test_a_normalizer_keeps_a_legs_order(leg, normalize):
    assert order(fuse([leg], "combsum", normalize=normalize)) == sorted(leg, key=lambda key: -leg[key])


def test_cascade_orders_one_legs_documents_by_the_other():
    legs = [["a", "b", "c", "d"], {"x": 9, "c": 3, "a": 1}]
    assert fuse(legs, "cascade") == [("c", 1), ("a", 0), ("b", 0), ("d", 0)]
    assert order(fuse([{"a": 2, "b": 1}, ["b", "c", "a"]], "cascade", retriever=1)) == ["a", "b", "c"]


def test_copies_become_one_before_ranks_are_counted():
    product = {"red shoe": "shoe", "blue shoe": "shoe"}
    fused = fuse([["hat", "red shoe", "blue shoe", "bag"], ["blue shoe", "bag"]], k=0, dedup_by=product)
    assert fused == [("blue shoe", 1 / 2 + 1), ("hat", 1), ("bag", 1 / 3 + 1 / 2)]


def test_tied_scores_take_distinct_or_shared_ranks():
    leg = {"a": 3, "b": 2, "c": 2, "d": 1}
    assert [score for _, score in fuse([leg], k=0)] == [1, 1 / 2, 1 / 3, 1 / 4]
    assert [score for _, score in fuse([leg], k=0, ties="shared")] == [1, 1 / 2, 1 / 2, 1 / 4]


@given(st.lists(st.dictionaries(st.integers(0, 9), st.integers(0, 3)), max_size=3), st.randoms(), st.booleans())
def test_stable_ties_do_not_depend_on_the_order_of_the_input(legs, rng, shared):
    settings = {"stable_ties": True, "ties": "shared" if shared else "distinct"}
    shuffled = [dict(rng.sample(list(leg.items()), len(leg))) for leg in legs]
    assert fuse(shuffled, **settings) == fuse(legs, **settings)


@pytest.mark.parametrize("method", ["rrf", "combsum", "combmnz"])
def test_a_leg_with_one_score_imposes_no_order(method):
    assert order(fuse([dict.fromkeys("dcba", 1), {"a": 4, "b": 3, "c": 2, "d": 1}], method)) == list("abcd")


def test_a_leg_can_abstain():
    legs = [{"weak": 0.1}, {"a": 0.9, "b": 0.8, "c": 0.2}]
    assert fuse(legs, "combsum")[0] == ("weak", 1)
    assert order(fuse(legs, "combsum", min_hits=2)) == ["a", "b", "c"]
    assert order(fuse(legs, "combsum", floor=0.5)) == ["a", "b"]
    assert order(fuse(legs, "combsum", floor=[None, 0.5], min_hits=[1, 3])) == ["weak"]


def test_reranking_reorders_only_the_top():
    fused = fuse([list("abcd")], rerank=lambda ids: [-2.0, 3.0], rerank_top=2)
    assert fused == [("b", 5), ("a", 0), ("c", 0), ("d", 0)]
    assert fuse([list("abc")], rerank=lambda ids: [0.5, 0.9], rerank_top=2) == [("b", 0.9), ("a", 0.5), ("c", 1 / 63)]


def test_a_function_of_your_own():
    esfusion.register_method("test_min", lambda values, weights: min(value or 0 for value in values))
    esfusion.register_normalizer("test_halved", lambda scores: (score / 2 for score in scores))
    assert fuse([{"a": 8, "b": 2}, {"a": 6}], "test_min", normalize="test_halved") == [("a", 3), ("b", 0)]
    esfusion.register_method("test_broken", lambda values, weights: math.nan)
    with pytest.raises(esfusion.EsfusionError, match="test_broken must give a finite score"):
        fuse([{"a": 1}], "test_broken")
    with pytest.raises(ValueError, match="rrf is built in"):
        esfusion.register_method("rrf", min)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"normalize": {"name": "softmax", "temprature": 1}}, "did you mean temperature"),
        ({"normalize": {"name": "softmax", "temperature": 0}}, "normalize.temperature: must be"),
        ({"normalize": {"name": "minmax", "lower": 2, "upper": 1}}, "must be above `lower`"),
        ({"normalize": ["l2"] * 3}, "normalize: got 3 values for 2 legs"),
        ({"ties": "dense"}, "valid choices: distinct, shared"),
        ({"method": "cascade", "retriever": 2}, "only 2 legs"),
    ],
)
def test_a_mistake(settings, words):
    with pytest.raises(ValueError, match=words):
        fuse([{"a": 1}, {"b": 1}], **{"method": "combsum"} | settings)


def test_smoothing_lifts_the_neighbours_of_the_best_whatever_the_models_spread():
    rng = random.Random(1)
    vectors = [[rng.gauss() for _ in range(32)] for _ in range(16)]
    vectors[10] = [x + rng.gauss(0, 0.1) for x in vectors[0]]
    scores = [1 / (rank + 1) for rank in range(16)]
    moves = changes(scores, likeness_of([packed([vector]) for vector in vectors]))
    assert max(range(16), key=moves.__getitem__) == 10
    narrow = changes(
        scores, likeness_of([packed([[1 + x / 100 for x in vector]]) for vector in vectors])
    )  # every cosine is above 0.999
    assert narrow == pytest.approx(moves, abs=0.03)
