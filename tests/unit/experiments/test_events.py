"""Purchases, other named events, and searches with no result."""

import json

import pytest
from scipy import stats

from benchmarks.experiments import SALES, sales_differences
from esfusion.cli import main
from esfusion.experiments.log import ArmRun, read_feedback
from tests.unit.experiments.records import (
    drafted,
    experiment,
    hits,
    report_of,
    searched,
    shoppers,
    split,
    users,
    with_event,
    write_log,
)


def difference(report, metric):
    return next(each for each in report.comparison["differences"] if each["metric"] == metric)


def test_purchases_decide_a_split_without_any_click():
    report = report_of(shoppers("a", 400, [10] * 40), shoppers("b", 400, [10] * 80))
    sales = report.arms["b"]["events"]["purchase"]
    assert (sales["count"], sales["value"], sales["conversion"]["mean"]) == (80, 800, 0.2)
    assert sales["value_per_key"]["mean"] == 2
    expected = stats.ttest_ind([10] * 80 + [0] * 320, [10] * 40 + [0] * 360, equal_var=False)
    assert difference(report, "value_per_key")["p"] == pytest.approx(2 * expected.pvalue)
    assert report.winner == "b"
    assert "purchase value per key +1.000" in report.verdict


def test_more_clicks_with_fewer_sales_is_no_win_unless_a_goal_says_so():
    records = shoppers("a", 400, [10] * 90, clicking=100), shoppers("b", 400, [10] * 40, clicking=200)
    assert [report_of(*records, goal=goal).winner for goal in (None, "click", "purchase")] == [None, "b", "a"]
    assert "b is mixed against a" in report_of(*records).verdict
    assert "Apart from the goal, b differs from a (purchase" in report_of(*records, goal="click").verdict


def test_a_win_by_clicks_says_what_is_unknown_of_sales():
    def verdict(buyers):
        return report_of(shoppers("a", 400, [10] * buyers, 100), shoppers("b", 400, [10] * buyers, 200)).verdict

    assert "Too few keys had a purchase to test that: it needs about 30 in each arm, not 5." in verdict(5)
    assert "Chance leaves room for a change in purchase rate from -0.0532 to +0.0532" in verdict(40)


def test_another_event_decides_only_as_the_goal():
    records = shoppers("a", 300, [None] * 30, 90, "refund"), shoppers("b", 300, [None] * 90, 90, "refund")
    report = report_of(*records)
    assert (report.winner, report.arms["b"]["events"]["refund"]["value"]) == (None, None)
    assert "Apart from the goal, b differs from a (refund rate +0.2000" in report.verdict
    assert report_of(*records, goal="refund").winner == "b"


def test_one_huge_order_neither_makes_nor_hides_a_winner():
    report = report_of(shoppers("a", 400, [10] * 49 + [1e6]), shoppers("b", 400, [20] * 50), goal="purchase")
    assert report.arms["a"]["events"]["purchase"]["value"] == 1_000_490
    assert difference(report, "value_per_key")["mean"] == pytest.approx((1000 - 510) / 400)
    assert report.winner == "b"
    assert "In purchase value per key, a key counts for at most 20.00." in report.notes


def test_one_keys_many_purchases_count_as_one_buyer():
    robot = (with_event(split("b", "robot"), value=10) for _ in range(300))
    report = report_of(shoppers("a", 300, [10] * 40), shoppers("b", 300, [10] * 40), *robot)
    sales = report.arms["b"]["events"]["purchase"]
    assert (sales["count"], sales["conversion"]["mean"], report.winner) == (340, 41 / 301, None)


def test_heavy_tails_in_an_uneven_split_keep_the_error_rate_and_gain_power():
    ours, plain = sales_differences(*SALES["uneven"], 600)
    assert ours < 0.065 < plain
    ours, plain = sales_differences(*SALES["half as much again"], 100)
    assert ours > plain + 0.1


def test_an_event_counts_once_for_each_event_id():
    (search,) = split("a", "one")
    order = {"search_id": search.search_id, "event": "Purchase ", "value": 5}
    sent = [order, order, order | {"event_id": 7}, order | {"event_id": "7"}, order | {"event_id": 8, "value": -2}]
    report = report_of([search], map(read_feedback, sent), with_event(split("a", "two"))[1:])
    assert [report.arms["a"]["events"]["purchase"][key] for key in ("count", "value")] == [4, 13]
    assert report.oddities.get("duplicate_events", 0) + report.oddities.get("duplicate_records", 0) == 1
    assert report.oddities["events_without_search"] == 1


def test_the_no_result_share_is_of_first_pages_is_tested_by_key_and_names_no_winner():
    empty = [split("a", f"a{n}", page="") for n in range(40) for _ in range(2)]
    others = split("b", "b0", page="", start=10), split("b", "b1", page="", run={"error": "timeout"})
    report = report_of(users("a", 120, 0), users("b", 120, 0), *empty, *others)
    assert [arm["no_result_share"] for arm in report.arms.values()] == [80 / 200, 0]
    found = difference(report, "no_result_share")
    # A third of a's keys found nothing in two searches of three.
    assert found["p"] == pytest.approx(stats.ttest_ind([0] * 120, [2 / 3] * 40 + [0] * 80, equal_var=False).pvalue)
    assert report.winner is None
    assert "b differs from a (no-result share per key -0.222" in report.verdict


def test_one_robots_empty_searches_are_no_evidence():
    empty = [split(arm, f"{arm}{n}", page="") for arm in "ab" for n in range(20)]
    robot = (split("b", "robot", page="") for _ in range(300))
    report = report_of(users("a", 100, 0), users("b", 100, 0), *empty, *robot)
    assert difference(report, "no_result_share")["p"] > 0.05


def test_an_interleaving_tells_of_searches_that_only_one_arm_can_answer():
    runs = [ArmRun("a", 5, 0), ArmRun("b", 5, 1, hits("y"))]
    shown = [(("docs", "y"), None)]
    rescued = (searched(experiment("interleave"), "y", answered=None, arms=runs, shown=shown) for _ in range(10))
    report = report_of(*map(drafted, "xy" * 20), *rescued)
    assert report.sentences[-1] == "b finds nothing in 0.0% of searches, and a in 20.0%."


def test_an_interleaving_credits_an_event_to_its_hits_arm_and_corrects_for_both_votes():
    def bought(click, hit):
        return with_event(drafted(click), id=hit, value=10)

    records = [*(bought("y", "x") for _ in range(30)), *(bought("y", "y") for _ in range(10)), bought("y", None)]
    report = report_of(*records)
    assert report.arms["a"]["events"] == {"purchase": {"count": 30, "value": 300, "votes": 30}}
    assert report.comparison["preferences"][1]["p"] == pytest.approx(2 * 2 * stats.binom.cdf(10, 40, 0.5))
    assert report.oddities == {"events_without_hit": 1}
    assert report.verdict.startswith("No winner, because the evidence is mixed")
    assert report_of(*records, goal="purchase").verdict.startswith("a beats b, with 75.0% of 40 votes by purchase")


def test_the_command_reads_events_from_the_log_and_checks_the_goal(tmp_path, capsys):
    log = write_log(tmp_path / "log", shoppers("a", 1, [1299.5]), shoppers("b", 1, []))
    assert main(["report", log, "--json", "--goal", "Purchase"]) == 0
    (report,) = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["experiments"]
    assert [arm["events"]["purchase"]["value"] for arm in report["arms"].values()] == [1299.5, 0]
    assert report["verdict"] == "Too little data: a verdict needs about 30 keys with a purchase in each arm, not 0."
    assert main(["report", log, "--goal", "purchse"]) == 2
    assert "did you mean purchase" in capsys.readouterr().err
