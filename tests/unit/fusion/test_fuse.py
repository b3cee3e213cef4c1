import math
import subprocess
import sys
from fractions import Fraction

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from esfusion import fuse

RULES = [{"method": "rrf"}] + [
    {"method": method, "normalize": normalize}
    for method in ("combsum", "combmnz")
    for normalize in ("minmax", "zscore")
]
any_rule = st.sampled_from(RULES)
one_leg = st.dictionaries(st.integers(0, 30), st.integers(-4000, 4000).map(lambda n: n / 16), max_size=15)
some_legs = st.lists(one_leg, max_size=4)


def order(fused):
    return [key for key, _ in fused]


def test_rrf_counts_ranks_from_one():
    assert fuse([["a", "b"], ["b", "c"]]) == [("b", 1 / 62 + 1 / 61), ("a", 1 / 61), ("c", 1 / 62)]
    assert dict(fuse([["a", "b"], ["b"]], k=1, weights=[2, 3])) == {"a": 2 / 2, "b": 2 / 3 + 3 / 2}


def test_a_dict_is_ranked_by_its_scores():
    assert order(fuse([{"low": 1, "high": 9}])) == ["high", "low"]


def test_combsum_and_combmnz():
    legs = [{"a": 9, "b": 5, "c": 1}, {"b": 0.9, "d": 0.7, "c": 0.5}]
    assert dict(fuse(legs, "combsum", weights=[0.3, 0.7])) == pytest.approx({"b": 0.85, "d": 0.35, "a": 0.3, "c": 0})
    assert dict(fuse(legs, "combmnz")) == pytest.approx({"b": 3, "a": 1, "d": 0.5, "c": 0})


def test_zscore_uses_the_population_deviation_and_starts_at_zero():
    scores = dict(zip("abcdefgh", [9, 7, 5, 5, 4, 4, 4, 2], strict=True))  # mean 5, deviation 2
    assert dict(fuse([scores], "combsum", normalize="zscore")) == pytest.approx(
        {k: (s - 2) / 2 for k, s in scores.items()}
    )


@pytest.mark.parametrize("leg", [{"a": 0.1}, {"a": 0.1, "b": 0.1, "c": 0.1}])
def test_a_lone_hit_and_equal_scores(leg):
    assert fuse([leg], "combsum") == [(key, 1.0) for key in leg]
    assert fuse([leg], "combsum", normalize="zscore") == [(key, 0.0) for key in leg]


def test_ties_go_to_the_strongest_single_rank_then_to_the_earlier_leg():
    assert order(fuse([[1, 2, 3, 4], [5, 4, 3, 1, 2]], k=1)) == [1, 4, 5, 2, 3]
    assert order(fuse([["z"], ["a"]])) == ["z", "a"]


def test_a_repeated_id_counts_once():
    assert fuse([["a", "a", "b"]]) == fuse([["a", "b"]])


def test_a_result_can_be_fused_again():
    first = fuse([["a", "b"], ["b", "c"]])
    assert fuse([first], "combsum", normalize="none") == first


@pytest.mark.parametrize(
    ("legs", "settings", "words"),
    [
        ([["a"]], {"method": "rff"}, "did you mean rrf"),
        ([["a"]], {"normalise": "minmax"}, "did you mean normalize"),
        ([["a"]], {"weights": [1, 2]}, "got 2 weights for 1 legs"),
        ([["a"]], {"weights": [-1]}, "at least 0"),
        ([["a"]], {"k": -1}, "k: must be"),
        ([["a"]], {"method": "combsum"}, "needs scores"),
        ([{"a": math.nan}], {}, "must be finite"),
        ([{"a": "high", "b": 1}], {}, "must be numbers"),
        (["ab", "cd"], {}, "legs.0: must be a list of ids"),
    ],
)
def test_a_mistake_names_its_cause(legs, settings, words):
    with pytest.raises(ValueError, match=words):
        fuse(legs, **settings)


@given(some_legs, any_rule)
def test_each_document_comes_once_with_a_finite_score_that_never_rises(legs, rule):
    fused = fuse(legs, **rule)
    assert sorted(order(fused)) == sorted(set().union(*legs))
    scores = [score for _, score in fused]
    assert scores == sorted(scores, reverse=True)
    assert all(0 <= score < math.inf for score in scores)


@given(some_legs, any_rule)
def test_an_empty_leg_changes_nothing(legs, rule):
    assert fuse([{}, *legs, []], **rule) == fuse(legs, **rule)


@given(some_legs, any_rule)
def test_the_order_of_legs_changes_no_score(legs, rule):
    assert dict(fuse(legs[::-1], **rule)) == pytest.approx(dict(fuse(legs, **rule)))


@given(some_legs, any_rule)
def test_the_scale_of_a_leg_does_not_matter(legs, rule):
    stretched = [{key: 8 * score + 3 for key, score in leg.items()} for leg in legs]
    assert dict(fuse(stretched, **rule)) == pytest.approx(dict(fuse(legs, **rule)))


@given(one_leg, one_leg, any_rule)
@example({0: 0.0, 11: 0.0}, {11: 0.0}, {"method": "rrf"})
def test_a_leg_of_weight_zero_has_no_say(first, second, rule):
    alone = fuse([first], **rule)
    assert fuse([second, first], weights=[0, 1], **rule)[: len(alone)] == alone


@given(st.lists(st.permutations(range(6)), min_size=1, max_size=4), st.integers(0, 60))
def test_rrf_orders_as_exact_fractions_do(legs, k):
    def exact(key):
        ranks = [leg.index(key) + 1 for leg in legs]
        return -sum(Fraction(1, k + rank) for rank in ranks), min(ranks), ranks.index(min(ranks))

    assert order(fuse(legs, k=k)) == sorted(range(6), key=exact)


def test_importing_esfusion_loads_no_client_or_server():
    code = (
        "import sys, esfusion; print({'elasticsearch', 'opensearchpy', 'aiohttp', 'yaml', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
