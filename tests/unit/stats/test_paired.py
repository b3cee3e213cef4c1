import random

import pytest
from scipy import stats

from esfusion.stats.metrics import ndcg
from esfusion.stats.significance import corrected, difference


def against(baseline, rankers):
    return corrected({name: difference(baseline, scores) for name, scores in rankers.items()})


def simulated(rng, queries, skills):
    """Each ranker's nDCG@10 when it puts a query's relevant document at a random rank. Queries differ in ease."""
    eases = [rng.uniform(0.1, 1.5) for _ in range(queries)]
    at_rank = [ndcg([*"x" * rank, "good"], {"good": 1}, 10) for rank in range(11)]
    return [[at_rank[min(10, int(rng.expovariate(ease * skill)))] for ease in eases] for skill in skills]


def declared(queries, skills, trials):
    rng, count = random.Random(0), 0
    for _ in range(trials):
        baseline, *others = simulated(rng, queries, skills)
        count += any(found.significant for found in against(baseline, dict(enumerate(others))).values())
    return count / trials


@pytest.mark.parametrize(("queries", "arms"), [(5, 2), (30, 2), (100, 2), (30, 6), (100, 6)])
def test_identical_rankers_are_declared_different_about_one_time_in_twenty_at_most(queries, arms):
    assert declared(queries, [1] * arms, 2000) <= 0.06


def test_a_clearly_better_ranker_is_found_among_equal_ones():
    rng = random.Random(0)
    trials = (simulated(rng, 100, [1, 1, 1, 3]) for _ in range(200))
    found = [against(baseline, dict(enumerate(others)))[2] for baseline, *others in trials]
    assert sum(each.significant and each.mean > 0 for each in found) >= 190


def test_the_test_and_its_interval_are_scipys():
    baseline, scores = simulated(random.Random(1), 60, [1, 1.5])
    ours, theirs = difference(baseline, scores), stats.ttest_rel(scores, baseline)
    assert (ours.p, ours.low, ours.high) == pytest.approx((theirs.pvalue, *theirs.confidence_interval()))
    assert ours.wins + ours.ties + ours.losses == 60


@pytest.mark.parametrize("scores", [[0.0], [1.0], [0.0] * 9, [0.5] * 4])
def test_no_gain_or_a_few_equal_gains_prove_nothing(scores):
    assert not difference([0.0] * len(scores), scores).significant


def test_p_is_no_lower_than_a_sign_test_could_give():
    assert difference([0.0] * 6, [0.5, 0.51] * 3).p == stats.binomtest(6, 6).pvalue
