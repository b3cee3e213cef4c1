from dataclasses import replace

import pytest

from esfusion.config.fitted_on import fitted_on, share_fitted_on
from esfusion.relevance.compare.verdict import Comparison, Summary
from esfusion.stats.paired import Difference

BASELINE = Summary({"nDCG@10": 0.5}, (0.4, 0.6), 1, 2, failed=0, compared=100, difference=None)


def arm(gain, p=0.01, **more):
    found = Difference(gain, gain - 0.01, gain + 0.01, 50, 0, 50, p)
    return replace(BASELINE, **{"means": {"nDCG@10": 0.5 + gain}, "difference": found, **more})


@pytest.mark.parametrize(
    ("arms", "headline", "remarks"),
    [
        ({"b": arm(0.1), "c": arm(0.2, p=0.3)}, "b is better than a", []),
        ({"b": arm(-0.1), "c": arm(-0.2), "d": arm(-0.3)}, "a is better than b, c and d", []),
        ({"b": arm(-0.01, p=0.5), "c": arm(-0.2)}, "These queries do not show that b differs from a", ["a beats c."]),
        (
            {"b": arm(0.1), "knn alone": arm(0.2)},
            "b is better than a",
            ["knn alone scores higher than every profile, so try weights that favour it."],
        ),
        ({"b": arm(0.1, failed=4)}, "b is better than a", ["4 of b's 100 searches failed (4%)."]),
        ({"a": replace(BASELINE, failed=5), "b": arm(0.1)}, "5 of a's 100 searches failed (5%)", []),
        ({"b": arm(0, failed=60, compared=0, difference=None)}, "60 of b's 100 searches failed (60%)", []),
        (
            {"a": replace(BASELINE, fitted_share=0.4), "b": arm(-0.1)},
            "a was fitted on 40% of these queries, so they overstate its gain over b",
            ["Compare a on queries that it has not seen."],
        ),
        (
            {"b": arm(0.01, p=0.5, fitted_share=1)},
            "These queries do not show that b differs from a",
            ["b was fitted on these queries, which flatters it. Compare b on queries that it has not seen."],
        ),
    ],
)
def test_the_headline_says_what_matters_most_and_the_rest_follows(arms, headline, remarks):
    legs = {name: each for name, each in arms.items() if name.endswith(" alone")}
    profiles = {"a": BASELINE} | {name: each for name, each in arms.items() if name not in legs}
    comparison = Comparison("help", 100, True, "nDCG@10", profiles, legs, [], [], 0)
    assert (comparison.headline, comparison.evidence[1:]) == (headline, remarks)


def test_a_profile_knows_its_queries_exactly_if_they_are_few_and_by_a_sample_if_they_are_many():
    queries = [f"query {number}" for number in range(4000)]
    assert share_fitted_on(fitted_on(queries[:20]), [" Query  19", *queries[20:23]]) == 0.25
    setting = fitted_on(queries[:2000])
    assert len(setting) < 1200
    shares = [share_fitted_on(setting, each) for each in (queries[:2000], queries[2000:], queries[1000:3000])]
    assert shares == [1, 0, pytest.approx(0.5, abs=0.1)]
    assert share_fitted_on(None, queries) == 0


def test_a_stored_fingerprint_keeps_its_meaning():
    assert share_fitted_on("e4b9541d", ["red fox"]) == 1
