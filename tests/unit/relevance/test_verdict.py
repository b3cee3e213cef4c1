import random

import pytest

from esfusion.config.stored import fitted_on, share_fitted_on
from esfusion.relevance.inputs.judgments import CLICKS, Source, checked, source_of
from esfusion.relevance.verdict import Contest, decide

FILE = Source(["The grades come from j.csv."])
SAME = [0.5] * 100


def gaining(mean, spread=0.01, failed=0):
    return [None] * failed + [0.5 + mean + spread * (-1) ** n for n in range(failed, 100)]


def verdict(scores, source=FILE, today="a", **more):
    legs = [name for name in scores if name.endswith(" alone")]
    return decide(Contest("nDCG@10", {"a": SAME} | scores, source, today, legs, **more))


@pytest.mark.parametrize(
    ("scores", "headline", "serve", "reason"),
    [
        ({"b": gaining(0.1), "c": gaining(0.2)}, "c is better than a", "c", "Serve c."),
        ({"b": gaining(0.1), "c": gaining(0.11, 0.3)}, "c is better than a", "c", "Its lead over b may be chance."),
        ({"b": gaining(0.01, 0.3)}, "b leads, but that may be chance", "b", "do not show that b differs from a"),
        ({"b": gaining(-0.1), "c": gaining(-0.2)}, "a is better than b and c", "a", "b loses to a, today's search"),
        ({"b": gaining(-0.01, 0.3), "c": gaining(-0.2)}, "a leads, but that may be chance", "a", "a beats c."),
        ({"b": SAME}, "a and b score the same", "a", "Keep serving a."),
        ({"b": gaining(0.1), "knn alone": gaining(0.2)}, "b is better than a", "b", "knn alone scores higher"),
        ({"b": gaining(0.1, failed=4)}, "b is better than a", "b", "4 of b's 100 searches failed (4%)."),
        ({"a": gaining(0, failed=5), "b": gaining(0.1)}, "5 of a's 100 searches failed (5%)", None, "n = 95"),
        ({"b": [None] * 100}, "100 of b's 100 searches failed (100%)", None, "answered no query in common"),
        ({"a": [0] * 100, "b": [0] * 100}, "No winner: no ranking finds a hit that is graded relevant", None, ""),
    ],
)
def test_the_headline_says_what_matters_most_and_the_reasons_follow(scores, headline, serve, reason):
    found = verdict(scores)
    assert (found.headline, found.serve) == (headline, serve)
    assert reason in str(found)


def test_todays_search_can_win_though_it_is_not_the_baseline():
    found = verdict({"b": gaining(0.1), "lexical alone": gaining(0.2)}, today="lexical alone")
    assert (found.serve, found.reasons[0][:40]) == ("lexical alone", "b loses to lexical alone, today's search")


def test_a_ranking_that_was_fitted_on_the_queries_does_not_win_on_them():
    found = verdict({"b": gaining(0.1)}, fitted_shares={"b": 0.4})
    assert (found.headline, found.serve) == (
        "b was fitted on 40% of these queries, so they overstate its gain over a",
        None,
    )
    found = verdict({"b": gaining(-0.1)}, fitted_shares={"b": 1})
    assert (found.serve, "b was fitted on these queries, which flatters it." in str(found)) == ("a", True)


def test_clicks_name_no_winner_and_colour_no_gain():
    found = verdict({"b": gaining(0.14)}, CLICKS)
    assert (found.headline, found.serve, found.tone("b")) == ("No winner: clicks favour what was shown", None, "faint")
    assert not {"beats", "better", "Serve"} & set(str(found).split())


def test_a_gain_that_holds_only_in_a_part_says_so_in_the_headline():
    found = verdict({"b": [0.5] * 80 + [0.9] * 20}, has_matches=[True] * 80 + [False] * 20)
    assert found.headline == "b is better than a, but clearly so only on queries without matches today"
    assert [(round(gain.mean, 3), gain.ties) for gain in found.parts.values()] == [(0, 80), (0.4, 0)]
    found = verdict({"b": gaining(0.1)}, views={"when sorted by price": {"a": SAME, "b": gaining(-0.1)}})
    assert found.headline == "b is better than a, but worse when sorted by price"


@pytest.mark.parametrize("seed", range(40))
def test_every_verdict_tells_the_source_and_todays_search_and_serves_the_best_mean(seed):
    rng, count = random.Random(seed), random.Random(seed).randint(1, 30)
    scores = {name: [rng.choice([0, 0.5, rng.random(), 1]) for _ in range(count)] for name in "abcd"[: 2 + seed % 3]}
    today, matches = rng.choice(list(scores)), [rng.random() < 0.7 for _ in range(count)]
    found = verdict(scores, today=today, has_matches=matches)
    assert sum(scores[found.serve]) == pytest.approx(max(map(sum, scores.values())))
    assert FILE.sentences[0] in found.reasons
    assert f"{today}, today's search" in found.reasons[0]
    assert len(found.headline) < 90


@pytest.mark.parametrize(
    ("pairs", "is_poor"),
    [
        ([(1, 3), (0, 1)] * 10, False),  # another scale
        ([(1, 2)] * 9 + [(1, 0)], False),  # people listed only what is relevant
        ([(1, 2), (1, 0)] * 5, True),
        ([(3, 1), (1, 3)] * 10, True),  # it agrees that all are relevant, and turns their order over
        ([(0, 0)] * 95 + [(2, 0)] * 5, True),  # it agrees on 95% by finding nothing relevant
    ],
)
def test_agreement_with_people_is_judged_on_any_scale(pairs, is_poor):
    found = checked(FILE, pairs)
    assert (bool(found.doubt), "Agreement" in found.sentences[-1]) == (is_poor, True)


def test_a_model_that_gives_one_grade_to_everything_decides_nothing():
    assert source_of("g.csv", [(3, "tiny")] * 10).doubt
    assert source_of("g.csv", [(3, "big"), (0, "big"), (1, None)]) == Source(
        ["The grades come from g.csv. 2 of the 3 are model-labelled, by big."]
    )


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
