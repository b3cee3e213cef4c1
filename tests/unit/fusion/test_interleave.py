from collections import Counter
from itertools import product
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from esfusion.fusion.interleave import interleave

rankings = st.lists(st.integers(0, 7), unique=True)
seeds = st.integers(0, 2**32)
quick = settings(derandomize=True, max_examples=300, deadline=None)


def test_teams_take_turns_at_their_best_free_hit():
    # This seed's coins give the first round to team 1, and the second to team 0.
    assert interleave("pabcx", "pbdaefg", 1)[:5] == [("p", None), ("b", 1), ("a", 0), ("c", 0), ("d", 1)]


def test_identical_rankings_and_a_lone_ranking_credit_nobody():
    uncredited = [("a", None), ("b", None)]
    assert interleave("ab", "ab", 0) == interleave("ab", "", 0) == interleave("", "ab", 0) == uncredited


@quick
@given(st.lists(st.integers(0, 7)), st.lists(st.integers(0, 7)), seeds)
def test_each_hit_appears_once_for_a_team_that_found_it(first, second, seed):
    order = interleave(first, second, seed)
    assert sorted(hit for hit, _ in order) == sorted({*first, *second})
    assert all(team is None or hit in (first, second)[team] for hit, team in order)


@quick
@given(rankings, rankings, seeds, st.integers(0, 9))
def test_pages_join_up(first, second, seed, end):
    assert interleave(first[:end], second[:end], seed)[:end] == interleave(first, second, seed)[:end]


def test_every_place_is_as_likely_to_credit_either_team(monkeypatch):
    @quick
    @given(rankings, rankings)
    def check(first, second):
        credits = Counter()
        for coins in product((0.0, 0.9), repeat=4):
            tosses = SimpleNamespace(random=iter(coins).__next__)
            monkeypatch.setattr("esfusion.fusion.interleave.random", SimpleNamespace(Random=lambda _, t=tosses: t))
            credits.update((place, team) for place, (_, team) in enumerate(interleave(first, second, 0)))
        assert all(credits[place, 0] == credits[place, 1] for place in range(8))

    check()
