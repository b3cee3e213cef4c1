"""Simulates live experiments, to measure how often the report is wrong and how many searches it needs.

Only the rankers and the users are made up. Assignment, interleaving, records and report are the real ones.
"""

import argparse
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from esfusion.config.experiment import read_experiment
from esfusion.experiments.log import ArmRun, Click, Document, LoggedSearch, click_record, new_search_id, search_record
from esfusion.experiments.report import summarize
from esfusion.fusion.interleave import interleave
from esfusion.stats.metrics import ndcg
from esfusion.stats.significance import ALPHA, cap_for, welch

PAGE, CANDIDATES, QUERIES = 10, 30, 1000
GRADES, GRADE_SHARES = (0, 1, 2), (0.7, 0.2, 0.1)
APPEAL = (0.05, 0.4, 0.9)  # the chance of a click by grade, once a hit is looked at; the chance of a look is 1 / rank
SEARCHES_PER_KEY = 3  # on average
# A ranker sorts by grade plus noise. These are the noise's deviations, and None copies the control.
CONTROL = 1.5
RIVALS = {"identical": None, "equally good": CONTROL, "slightly better": 1.25, "clearly better": 0.9}
# A key buys with this chance. Amounts follow Pareto's law with this exponent, so their variance is infinite.
BUYING, TAIL = 0.04, 1.5
SALES = {"even": ((5000, 5000), 1), "uneven": ((9000, 1000), 1), "half as much again": ((5000, 5000), 1.5)}


@dataclass(frozen=True)
class Query:
    grades: dict[str, int]
    pages: tuple[tuple[Document, ...], ...]


@cache
def queries(rival: str) -> list[Query]:
    chance = random.Random(0)

    def rank(grades: dict[str, int], noise: float) -> tuple[Document, ...]:
        return tuple(("docs", id) for id in sorted(grades, key=lambda id: chance.gauss(-grades[id], noise))[:PAGE])

    found = []
    for _ in range(QUERIES):
        grades = dict(zip(map(str, range(CANDIDATES)), chance.choices(GRADES, GRADE_SHARES, k=CANDIDATES), strict=True))
        control, noise = rank(grades, CONTROL), RIVALS[rival]
        found.append(Query(grades, (control, control if noise is None else rank(grades, noise))))
    if rival == "equally good":  # exactly so: each query has a twin with the pages swapped
        found[1::2] = [Query(query.grades, query.pages[::-1]) for query in found[::2]]
    return found


def traffic(kind: str, rival: str, searches: int, seed: int) -> Iterator[LoggedSearch | Click]:
    """Users differ in how much they search and click, and repeat queries, so their searches are not independent."""
    chance, arms, pool = random.Random(f"{kind} {rival} {searches} {seed}"), ["control", "rival"], queries(rival)
    experiment = read_experiment(f"{kind}-{seed}", {"type": kind, "index": "docs", "arms": arms, "log": "-"}, arms, ())
    for number in range(searches):
        if number == 0 or chance.random() < 1 / SEARCHES_PER_KEY:
            key, eagerness, topic = f"user-{number}", chance.betavariate(2, 1), chance.randrange(QUERIES)
        elif chance.random() < 0.7:
            topic = chance.randrange(QUERIES)
        query, search_id = pool[topic], new_search_id(experiment.name)
        runs = [ArmRun(arm, 5.0, CANDIDATES, page) for arm, page in zip(arms, query.pages, strict=True)]
        if kind == "split":
            run = runs[arms.index(experiment.arm_for(key))]
            page = run.hits
            yield search_record(experiment, search_id, answered=run.profile, arms=[run], key=key)
        else:
            coins = experiment.seed_for(key, str(topic))
            shown = interleave(*query.pages, coins)[:PAGE]
            page = tuple(document for document, _ in shown)
            yield search_record(experiment, search_id, answered=None, arms=runs, key=key, seed=coins, shown=shown)
        for rank, (_, id) in enumerate(page, start=1):
            if chance.random() < eagerness * APPEAL[query.grades[id]] / rank:
                yield click_record(search_id, id)


def winners(kind: str, rival: str, searches: int, experiments: int) -> list[str | None]:
    return [summarize(list(traffic(kind, rival, searches, seed)))[0].winner for seed in range(experiments)]


def searches_for_power(kind: str, rival: str, experiments: int) -> tuple[int, float, int]:
    """The first size, in steps of a quarter, at which the rival wins 80% of experiments; its power; wrong winners."""
    searches, wrong = 100, 0
    while True:
        # A few experiments are enough to pass over a size that is far too small.
        if winners(kind, rival, searches, 20).count("rival") >= 11:
            found = winners(kind, rival, searches, experiments)
            wrong += found.count("control")
            if (power := found.count("rival") / experiments) >= 0.8:
                return searches, power, wrong
        searches = int(float(f"{searches * 1.25:.2g}"))


def sales_differences(sizes: tuple[int, int], gain: float, experiments: int) -> tuple[float, float]:
    """How often value per key differs, by the report's test and by a plain t-test. The rival sells `gain` as often."""
    chance, found = np.random.default_rng(0), []
    for _ in range(experiments):
        totals = [
            (chance.random(size) < BUYING * factor) * 20 * (1 + chance.pareto(TAIL, size))
            for size, factor in zip(sizes, (1, gain), strict=True)
        ]
        cap = cap_for(totals)
        tests = welch(*(each.clip(max=cap) for each in totals), is_skewed=True), welch(*totals)
        found.append([test["p"] < ALPHA for test in tests])
    ours, plain = np.mean(found, axis=0)
    return ours, plain


def mean_ndcg(rival: str, arm: int) -> float:
    return sum(ndcg([id for _, id in query.pages[arm]], query.grades, PAGE) for query in queries(rival)) / QUERIES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experiments", type=int, default=500, help="for each false-alarm rate; a fifth for power")
    count = parser.parse_args().experiments
    for name, (sizes, gain) in SALES.items():
        ours, plain = sales_differences(sizes, gain, 4 * count)
        print(f"sales, {name}: value per key differs in {ours:.1%}, and by a plain t-test in {plain:.1%}")
    for rival in RIVALS:
        print(f"{rival}: nDCG@10 {mean_ndcg(rival, 1):.3f} against {mean_ndcg(rival, 0):.3f}")
        for kind in ("interleave", "split"):
            if rival.endswith("better"):
                searches, power, wrong = searches_for_power(kind, rival, count // 5)
                print(f"  {kind}: found in {power:.0%} at {searches:,} searches; {wrong} wrong winners", flush=True)
            else:
                declared = count - winners(kind, rival, 1000, count).count(None)
                print(f"  {kind}: a winner in {declared} of {count} experiments of 1,000 searches", flush=True)


if __name__ == "__main__":
    main()
