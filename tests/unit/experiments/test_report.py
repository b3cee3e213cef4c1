import gzip
import json
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace
from scipy import stats

from benchmarks.experiments import traffic, winners
from esfusion.cli import main
from esfusion.experiments.log import ArmRun, ExperimentLog, click_record
from esfusion.experiments.report import summarize
from esfusion.relevance.inputs.activity import judgments_from
from esfusion.relevance.inputs.judgments import name_of
from tests.unit.experiments.records import (
    drafted,
    experiment,
    hits,
    report_of,
    searched,
    shadowed,
    split,
    users,
    write_log,
)

VERSION_1 = Path(__file__).parents[2] / "fixtures" / "experiment-log-v1.jsonl"  # never to be rewritten


def test_a_shadow_reports_likeness_latency_and_errors_but_no_winner():
    same = [shadowed("xy", ms) for ms in range(1, 38)]
    report = report_of(*same, shadowed("yx", 38), shadowed("uv", 39), shadowed("uv", 40), shadowed("", 41, "timeout"))
    assert report.comparison["overlap"] == 38 / 40
    assert report.comparison["rank_biased_overlap"] == pytest.approx((37 + 0.9) / 40)
    assert [each["rank_biased_overlap"] for each in report.comparison["most_different"]] == pytest.approx([0, 0.9])
    assert [report.arms["a"][key] for key in ("searches", "p50_ms", "p95_ms", "errors")] == [41, 21, 39, {}]
    assert (report.arms["b"]["errors"], report.oddities) == ({"timeout": 1}, {"searches_with_errors": 1})
    assert "cannot tell which ranks better" in report.verdict


def test_a_split_agrees_with_scipy_and_corrects_for_every_test():
    report = report_of(
        users("a", 200, 60, arms="abc"), users("b", 190, 95, arms="abc"), users("c", 210, 66, arms="abc")
    )
    expected = stats.ttest_ind([1] * 95 + [0] * 95, [1] * 60 + [0] * 140, equal_var=False)
    found = report.comparison["differences"][0]
    assert found["p"] == pytest.approx(4 * expected.pvalue)
    assert (found["low"], found["high"]) == pytest.approx(expected.confidence_interval(1 - 0.05 / 4))
    assert report.winner == "b"
    assert "b beats a (click-through +0.200" in report.verdict


def test_one_busy_key_cannot_decide_a_split():
    report = report_of(users("a", 100, 40), users("b", 100, 40), *(split("b", "robot", "x") for _ in range(500)))
    assert report.arms["b"]["click_through"]["mean"] == 41 / 101
    assert report.verdict.startswith("No winner over 201 keys")


def test_reciprocal_rank_takes_the_highest_click_and_counts_earlier_pages():
    report = report_of(split("a", "one", "zy"), split("b", "two", "x", start=10))
    assert [arm["reciprocal_rank"]["mean"] for arm in report.arms.values()] == [1 / 2, 1 / 11]
    assert report.verdict.startswith("Too little data")


def test_an_arm_that_nobody_clicks_on_loses():
    assert report_of(users("a", 100, 80), users("b", 100, 0)).winner == "a"


@pytest.mark.parametrize(
    ("clicking", "winner", "start", "end"),
    [
        ((40, 50), "a", "a beats b (click-through +0.400", "and a beats c (click-through +0.350"),
        ((40, 120), None, "a beats b (click-through +0.400", "c cannot be told from a."),
        ((40, 180), "c", "c beats a (click-through +0.300", "and a beats b"),
    ],
)
def test_the_headline_names_whoever_wins_first(clicking, winner, start, end):
    report = report_of(*(users(arm, 200, n, arms="abc") for arm, n in zip("abc", (120, *clicking), strict=True)))
    assert report.winner == winner
    assert report.verdict.startswith(f"Over 600 keys, {start}")
    assert end in report.verdict


def answered_alone(clicks, start=0):
    """An interleaving in which b failed, as format 1 first wrote it: it does not say who answered."""
    runs = [ArmRun("a", 5, 2, hits("px")), ArmRun("b", 5, error="timeout")]
    return searched(experiment("interleave"), clicks, answered=None, arms=runs, start=start)


def test_an_arm_that_mostly_fails_does_not_win_an_interleaving_and_the_others_clicks_are_not_strays():
    report = report_of(*map(drafted, "y" * 70), *map(answered_alone, "x" * 129), answered_alone("px", start=1))
    assert report.winner is None
    assert report.sentences[0] == "No winner, because b failed 65% of its searches (130 of 200, timeout)."
    assert report.oddities == {"searches_with_errors": 130, "clicks_after_errors": 130, "clicks_not_shown": 1}


@pytest.mark.parametrize("failing", "ab")
@pytest.mark.parametrize("run", [{"error": "timeout"}, {"degraded": "embedder"}])
def test_a_split_with_a_failing_arm_has_no_winner(failing, run):
    more = [split(failing, f"{failing}{n}", run=run, page="") for n in range(100)]
    report = report_of(users("a", 100, 20), users("b", 100, 90), *more)
    assert report.winner is None
    assert report.verdict.startswith(f"No winner, because {failing} failed 50% of its searches (100 of 200, ")


def test_a_shadow_that_mostly_fails_says_so_first():
    report = report_of(*(shadowed("xy") for _ in range(35)), *(shadowed("", error="timeout") for _ in range(65)))
    assert report.sentences[0] == "b failed 65% of its searches (65 of 100, timeout)."


def test_a_few_failures_or_one_robots_are_told_and_leave_the_winner():
    report = report_of(*map(drafted, "y" * 99), answered_alone(""))
    assert (report.winner, report.sentences[1]) == ("b", "b failed 1% of its searches (1 of 100, timeout).")
    robot = (split("b", "robot", run={"error": "parsing_exception"}, page="") for _ in range(100))
    report = report_of(users("a", 100, 20), users("b", 100, 90), *robot)
    assert (report.winner, "b failed 50%" in report.verdict) == ("b", True)


@pytest.mark.parametrize("others", [0, 96])
def test_the_verdict_says_when_a_few_keys_cause_an_arms_failures(others):
    fails = partial(split, "b", run={"error": "parsing_exception"}, page="")
    failures = [*(fails(f"robot{n % 5}") for n in range(100)), *(fails(f"b{n}") for n in range(others))]
    share = "51%" if others else "100%"
    assert (
        f"5 of its 105 keys caused {share} of b's failures."
        in report_of(users("a", 100, 20), users("b", 100, 90), *failures).verdict
    )


@pytest.mark.parametrize("renamed", [False, True])
def test_the_newest_setup_comes_first(tmp_path, capsys, renamed):
    old = [replace(each, time="2027-01-01T10:00:00") for each in users("a", 100, 20) + users("b", 100, 90)]
    log = Path(write_log(tmp_path / "new", users("b", 2, 0, shares=[9, 1])))
    log.write_text(log.read_text().replace("trial", "zeta" if renamed else "trial"))
    main(["report", write_log(tmp_path / "old", old), str(log), "--html", str(tmp_path / "r.html")])
    for text in (capsys.readouterr().out, (tmp_path / "r.html").read_text()):
        assert text.index("Too little data") < text.index("b beats a")


def test_the_commonest_queries_that_go_badly_are_listed_and_sorted_searches_count(tmp_path, capsys):
    def search(arm, query, page, clicks="", by_meaning=False, **more):
        runs = [ArmRun(arm, 5, len(page), hits(page), by_meaning=by_meaning)]
        trial = experiment("split", log_query_text=True)
        return searched(trial, clicks, answered=arm, arms=runs, key=arm, query=query, **more)

    records = [
        *(search("a", text, "") for text in ("Footwear ", "footwear", "xqz")),
        search("a", "footwear", "", is_sorted=True),
        search("a", "boots", "", start=10),
        search("b", "footwear", "x", "x", by_meaning=True),
        *(search(arm, "hose", "xy") for arm in "abb"),
        search("a", "boots", "xy"),
        search("a", "boots", "z", "z", start=10),
    ]
    report = report_of(*records)
    assert {name: [list(each.values()) for each in found] for name, found in report.queries.items()} == {
        "no_result": [["footwear", {"a": 3}], ["xqz", {"a": 1}]],
        "by_meaning_alone": [["footwear", {"b": 1}]],
        "no_click": [["hose", {"a": 1, "b": 2}]],
    }
    assert (report.searches, report.sorted_searches) == (11, 1)
    main(["report", write_log(tmp_path / "log", *records)])
    assert "Commonest queries with hits by meaning alone" in capsys.readouterr().out
    assert not any(report_of(users("a", 3, 1, page="")).queries.values())


def test_metrics_that_disagree_name_no_winner():
    report = report_of(users("a", 300, 150, "x"), users("b", 300, 240, "z"))
    assert report.winner is None
    assert "b is mixed against a" in report.verdict


def test_a_sample_ratio_mismatch_withholds_the_verdict():
    report = report_of(users("a", 400, 100), users("b", 200, 150))
    assert report.winner is None
    assert "sample-ratio mismatch: the arms have 400 / 200 keys where about 300 / 300" in report.verdict
    assert report_of(users("a", 400, 100, shares=[2, 1]), users("b", 200, 150, shares=[2, 1])).winner == "b"


def test_changed_shares_are_not_pooled():
    reports = summarize(users("a", 3, 0) + users("b", 2, 0, shares=[9, 1]))
    assert [report.searches for report in reports] == [2, 3]
    assert "2 setups are reported apart" in reports[0].notes[0]


@pytest.mark.parametrize(("mostly", "seldom", "winner"), [("y", "x", "b"), ("x", "y", "a")])
def test_interleaving_is_decided_by_a_sign_test(mostly, seldom, winner):
    report = report_of(*map(drafted, [mostly] * 30 + [seldom] * 10 + ["xy", "p", ""]))
    assert [report.arms[winner][key] for key in ("wins", "ties", "losses")] == [30, 2, 10]
    assert report.comparison["p"] == pytest.approx(2 * stats.binom.cdf(10, 40, 0.5))
    assert report.winner == winner


@pytest.mark.parametrize("cluster", [{"key": "robot"}, {"seed": 0}])
def test_searches_that_share_a_key_or_their_coins_vote_once(cluster):
    report = report_of(*map(drafted, "xy" * 20), *(drafted("y", **cluster) for _ in range(200)))
    assert (report.arms["b"]["wins"], report.arms["b"]["votes"], report.winner) == (220, 21, None)


def test_stray_and_repeated_records_are_counted_and_change_nothing():
    search, click = drafted("y")
    again, unseen = click_record(search.search_id, "y", "docs"), click_record(search.search_id, "x", "other")
    report = report_of([click, click, again, unseen, search, search], drafted("x")[1:])
    assert (report.searches, report.arms["b"]["wins"]) == (1, 1)
    counts = {"duplicate_records": 2, "duplicate_clicks": 1, "clicks_not_shown": 1, "clicks_without_search": 1}
    assert report.oddities == counts
    assert len(report.notes) == 4


def test_an_id_shown_from_two_indices_needs_its_index():
    runs = [ArmRun("a", 1, 2, (("old", "x"), ("new", "x")))]
    search, vague = searched(experiment("split"), "x", answered="a", arms=runs, key="one")
    report = report_of([search, vague, click_record(search.search_id, "x", "new")])
    assert (report.arms["a"]["reciprocal_rank"]["mean"], report.oddities) == (0.5, {"ambiguous_clicks": 1})


def test_clicks_give_each_indexs_document_its_own_grade(tmp_path):
    runs = [ArmRun("a", 1, 3, (("old", "x"), ("new", "x"), ("new", "y")))]
    (search,) = searched(experiment("split", log_query_text=True), "", answered="a", arms=runs, query="fox")
    write_log(tmp_path / "log", [search, click_record(search.search_id, "x", "new")])
    grades = {name_of("old", "x"): 0, name_of("new", "x"): 4, "y": 0}
    assert judgments_from([tmp_path / "log"]).judgments == {"fox": grades}


def test_the_command_reads_a_version_1_log(capsys):
    assert main(["report", str(VERSION_1), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    draft, ghost, halves = printed["experiments"]
    assert [arm["wins"] for arm in draft["arms"].values()] == [0, 1]
    assert ghost["comparison"]["most_different"][0]["query"] == "rolling restart"
    assert ghost["arms"]["auto"]["errors"] == {"timeout": 1}
    assert halves["arms"]["auto"]["reciprocal_rank"]["mean"] == 1 / 12
    assert (halves["oddities"], printed["torn_lines"]) == ({"dropped_records": 3}, 1)


def test_clicks_may_be_in_another_log_than_their_search(tmp_path, capsys):
    lines = VERSION_1.read_bytes().splitlines(keepends=True)
    clicks, searches = tmp_path / "clicks.gz", tmp_path / "searches"
    clicks.write_bytes(gzip.compress(b"".join(line for line in lines if b'"click"' in line)))
    searches.write_bytes(b"".join(line for line in lines if b'"click"' not in line))
    printed = []
    for logs in ([VERSION_1], [clicks, searches], [clicks]):
        assert main(["report", *map(str, logs)]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    assert "its clicks, but none of its searches" in printed[2]


def test_query_text_is_printed_as_text(tmp_path, capsys):
    log = ExperimentLog(tmp_path / "log")
    log.write(*shadowed("uv", query="[red]\x1b[2J \ud83d"))
    log.close()
    main(["report", str(log.path)])
    assert r"[red]\x1b[2J \ud83d" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"), [("gone", "No such file"), (".", "not a file"), ("notes", "no experiment")]
)
def test_what_is_no_log_gets_a_clear_error(tmp_path, capsys, name, message):
    (tmp_path / "notes").write_text("some notes\n")
    assert main(["report", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["interleave", "split"])
def test_equally_good_rankers_are_seldom_declared_different(kind):
    assert winners(kind, "equally good", 500, 60).count(None) >= 54  # a true rate of 5% passes 97% of the time


def test_identical_rankers_have_no_winner():
    assert report_of(traffic("interleave", "identical", 100, 0)).verdict.startswith("No winner: in all 100 searches")
    assert winners("split", "identical", 500, 60).count(None) >= 54


def test_interleaving_finds_a_better_ranker_with_fewer_searches_than_a_split():
    assert winners("interleave", "clearly better", 400, 30).count("rival") >= 24
    assert winners("split", "clearly better", 400, 30).count("rival") < 24
    assert winners("split", "clearly better", 2000, 10).count("rival") >= 9
