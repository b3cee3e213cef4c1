"""From a list of queries to grades, a verdict, a config and files."""

import asyncio
import base64
import csv
import json
import re
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openpyxl
import psutil
import pytest
from playwright.sync_api import expect

from esfusion.cli import main, parser_for
from esfusion.errors import EsfusionError
from esfusion.proxy.playground import files
from esfusion.proxy.playground.apart import run_apart
from esfusion.proxy.playground.forms import Judgment
from esfusion.stats.wording import p_in_table
from tests.clocks import patiently
from tests.entries import Failed, http
from tests.playground.using import (
    AWKWARD,
    DOCS,
    MARKUP,
    UI,
    copied,
    downloaded,
    exported,
    follow,
    grade,
    paste,
    searched,
    start_grading,
    titles,
    type_in,
)

on_one_engine = pytest.mark.usually_on("opensearch")
QUERIES = [AWKWARD, *(f"fox{'.' * n}" for n in range(1, 9))]


def choose(page, name, text):
    page.set_input_files("#file", {"name": name, "mimeType": "text/plain", "buffer": text})


def standings(page):
    return sorted(row.split() for row in page.locator("#standings tbody tr").all_inner_texts())


@on_one_engine
@pytest.mark.parametrize("leader", ["vector", "engine fusion", "lexical"])
def test_from_a_list_of_queries_to_the_config_that_serves_the_leader_and_a_command_that_agrees(
    page, serve, process, index, tmp_path, monkeypatch, capsys, leader
):
    proxy = serve({"profile": "secret-profile"})
    pool = http(proxy, "POST", f"{UI}/pool", {"index": index, "query": "fox", "top": 5})
    best = [pool["documents"][key]["title"] for key in pool["rankings"][leader]]
    page.goto(f"{proxy}{UI}#q=vixen")
    page.locator(".mark").first.click()  # a star, on a query that is not graded in full
    start_grading(page, QUERIES[:4])
    for done, query in enumerate(QUERIES[:4]):
        expect(page.locator("#done")).to_have_text(f"{done} of 4 queries done")
        expect(page.locator("#serving")).to_be_hidden()
        grade(page, query, lambda title: (2, 2, 1, 1, 1)[best.index(title)] if title in best else 0)
    expect(page.locator("#counted")).to_have_text("After 4 queries")
    expect(page.locator("#serving")).to_be_visible()
    expect(page.locator("#headline")).to_have_text(
        re.compile(f"^{leader} (is better than|leads|and .* score the same)")
    )
    headline, reasons = page.inner_text("#headline"), page.locator("#reasons li").all_inner_texts()
    shown = standings(page)

    # The command runs as it is printed, on the export as it is.
    page.click("#views [value=judgments]")
    downloaded(page, "#export", tmp_path)
    monkeypatch.chdir(tmp_path)
    compare, tune = (shlex.split(copied(page, page.locator("#commands li").nth(at)))[1:] for at in (0, 1))
    assert main([*compare, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["headline"], found["serve"], found["queries"], found["legs"]) == (headline, leader, 4, {})
    assert found["reasons"] == [reason.replace("this page", "judgments.jsonl") for reason in reasons]
    rows = []
    for name, arm in found["profiles"].items():
        gain = arm["difference"]
        tested = (
            f"{gain['mean']:+.4f} p {p_in_table(gain['p'])} {gain['wins']}/{gain['ties']}/{gain['losses']}"
            if gain
            else ""
        )
        rows.append(f"{name} {arm['nDCG@5']:.4f} {tested or 'today’s search'}".split())  # noqa: RUF001
    assert sorted(rows) == shown
    assert parser_for("tune").parse_args(tune).data == [Path("judgments.jsonl")]

    page.click("#views [value=judge]")
    expect(page.locator("#serving")).to_be_visible()
    follow(page, "#serve-steps", process)
    assert titles(searched(proxy, index))[:5] == best
    page.reload()
    expect(page.locator("#serve-steps")).to_contain_text("the config needs no change")
    expect(page.locator("#done")).to_have_text("4 of 4 queries done")


@pytest.mark.usually_on("opensearch", "elasticsearch")
def test_engine_fusion_and_vector_rank_as_the_engine_does(proxy, index):
    rankings = http(proxy, "POST", f"{UI}/pool", {"index": index, "query": "fox", "top": 10})["rankings"]
    body = {"index": index, "query": "fox", "native": True, "fusion": {"depth": 100}}
    lists = http(proxy, "POST", f"{UI}/search", body)["lists"]
    assert rankings["vector"] == [hit["key"] for hit in lists["vector"][:10]]
    scores = {hit["key"]: hit["score"] for hit in lists["native"]}
    assert [scores[key] for key in rankings["engine fusion"]] == pytest.approx([*scores.values()][:10], abs=1e-3)


@on_one_engine
def test_the_box_takes_typing_pasted_columns_and_tab_and_a_double_enter_ends_one_query(page, proxy, tmp_path):
    page.goto(f"{proxy}{UI}#view=judge")
    type_in(page, "#list", "fox\nvixen")
    expect(page.locator("#list")).to_have_value("fox\nvixen")
    paste(page, "#list", "Query\tCount\nfox\t120\nvixen\t7\nfiller\t1\n")
    page.keyboard.press("Tab")
    expect(page.locator("#list-form .primary")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#done")).to_have_text("0 of 3 queries done")
    expect(page.locator("#judged-query")).to_have_text("fox")
    expect(page.locator("#pool li:focus")).to_be_visible()
    page.wait_for_load_state("networkidle")
    page.clock.install()
    page.clock.pause_at(time.time() + 60)
    page.keyboard.press("Enter")
    expect(page.locator("#judged-query")).to_have_text("vixen")
    expect(page.locator("#pool li:focus")).to_be_visible()
    page.clock.run_for(90)
    page.keyboard.press("Enter")
    assert {row["query"] for row in exported(page, tmp_path)} == {"fox"}
    page.clock.run_for(1000)
    page.click("#rest")
    expect(page.locator("#done")).to_have_text("2 of 3 queries done")


@on_one_engine
def test_after_the_index_is_lost_and_loaded_again_grading_goes_on_where_it_stopped(page, serve, engine, make_index):
    old, new = (make_index(engine, DOCS, properties={"title": {"type": "text"}}) for _ in range(2))
    http(engine.url, "PUT", f"/{old}/_alias/{(alias := f'{old}-alias')}")
    page.goto(serve({"index": alias}) + UI)
    start_grading(page, QUERIES[1:7])
    for query in QUERIES[1:3]:
        grade(page, query, lambda title: 1)
    http(engine.url, "DELETE", f"/{old}/_alias/{alias}")
    page.click("#views [value=judge]")
    expect(page.locator("#no-pool")).to_contain_text("Trying again")
    expect(page.locator("#done")).to_have_text("0 of 6 queries done")
    http(engine.url, "PUT", f"/{new}/_alias/{alias}")
    expect(page.locator("#done")).to_have_text("2 of 6 queries done")
    expect(page.locator("#judged-query")).to_have_text(QUERIES[3])


@on_one_engine
def test_a_finished_list_says_why_it_is_open_again(page, proxy):
    page.goto(proxy + UI)
    start_grading(page, ["fox"])
    grade(page, "fox", lambda title: 1)
    expect(page.locator("#done")).to_have_text("1 of 1 query done")
    page.goto(f"{proxy}{UI}#view=judge&method=rrf&k=200&lexical=1&vector=1&depth=22")
    expect(page.locator("#reopened")).to_contain_text("New hits to grade in 1 query that you had graded")
    expect(page.locator("#reopened")).to_contain_text("rrf")


@on_one_engine
def test_another_indexs_export_is_imported_only_after_a_warning_and_a_models_grades_stay_marked(page, proxy, tmp_path):
    row = {"query": "fox", "index": "other", "doc_id": "d 0", "rating": 2, "labelled_by_model": "big"}
    page.goto(f"{proxy}{UI}#view=judgments")
    expect(page.locator("#commands li")).to_have_count(2)
    choose(page, "theirs.jsonl", json.dumps(row).encode())  # the question is dismissed
    expect(page.locator("#notice")).to_contain_text("Nothing was imported: theirs.jsonl has judgments about other")
    expect(page.locator("#export")).to_be_disabled()
    page.once("dialog", lambda dialog: dialog.accept())
    choose(page, "theirs.jsonl", json.dumps(row).encode())
    expect(page.locator("#notice")).to_contain_text("Read 1 query")
    assert exported(page, tmp_path) == [{key: row[key] for key in row if key != "index"}]
    page.click("#views [value=judge]")
    expect(page.locator("#pool li:focus")).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.locator("#reasons")).to_contain_text(re.compile(r"1 of the \d+ are model-labelled, by big"))


@on_one_engine
def test_the_pool_holds_every_rankings_hits_once_and_in_none_of_their_orders(proxy, index):
    pool = http(proxy, "POST", f"{UI}/pool", {"index": index, "query": "fox", "top": 10})
    order, rankings = list(pool["documents"]), pool["rankings"]
    assert sorted(order) == sorted({key for keys in rankings.values() for key in keys})
    for name, fusion in {"lexical": "native", "auto": "auto"}.items():
        assert [pool["documents"][key]["title"] for key in rankings[name]] == titles(searched(proxy, index, fusion))
    assert all(keys != [key for key in order if key in keys] for keys in rankings.values())


@on_one_engine
def test_a_slip_is_mended_and_grading_goes_on_after_a_reload_or_an_outage(page, proxy, tap, tmp_path):
    page.clock.install()
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto(proxy + UI)
    start_grading(page, ["fox", "", " fox ", "?!", "vixen"])
    expect(page.locator("#left-out")).to_contain_text("?!")
    expect(page.locator("#pool h3", has_text=MARKUP)).to_have_count(1)
    keys = grade(page, "fox", lambda title: 1)[:-1]
    for _ in range(2):
        page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowDown")
    for key in ("0", "Backspace", "2"):
        page.keyboard.press(key)
    expect(page.locator("#pool [aria-pressed=true]")).to_have_text(["1", "2", *"1" * (len(keys) - 2)])
    assert (page.locator("img, b, i").count(), page.evaluate("document.documentElement.scrollWidth")) == (0, 400)

    tap.before = lambda seen: b"vixen" in seen.body and (503, {"error": "down"})
    page.goto("about:blank")
    page.goto(f"{proxy}{UI}#view=judge")
    page.click("#next")
    expect(page.locator("#no-pool")).to_contain_text("Trying again")
    page.keyboard.press("1")
    assert sorted(row["rating"] for row in exported(page, tmp_path)) == [*[1] * (len(keys) - 1), 2]
    tap.before = None
    page.clock.fast_forward(2000)
    expect(page.locator("#no-pool")).to_be_hidden()
    page.click("#rest")
    expect(page.locator("#done")).to_have_text("3 of 3 queries done")
    expect(page.locator("#serving")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 400


@on_one_engine
def test_stars_of_the_first_release_are_kept_even_in_an_outage(page, proxy, index, tap, tmp_path):
    page.goto(proxy + UI)
    old = json.dumps([["fox", "d 29"], ["fox", "d 28"], ["café", "gone"]])
    page.evaluate("([name, old]) => localStorage.setItem(name, old)", [f"esfusion marks {index}", old])
    page.goto("about:blank")
    tap.before = lambda seen: (503, {"error": "down"})
    page.goto(f"{proxy}{UI}#view=judgments")
    expect(page.locator("#listed summary")).to_have_text(["café 1 relevant of 1", "fox 2 relevant of 2"])
    assert sorted([row["query"], row["doc_id"]] for row in exported(page, tmp_path)) == sorted(json.loads(old))

    tap.before = None
    page.goto("about:blank")
    page.goto(f"{proxy}{UI}#q=fox")
    stars = page.locator(".column.vector .mark[aria-pressed=true]")
    expect(stars).to_have_count(2)
    stars.first.click()
    page.reload()
    expect(stars).to_have_count(1)


@on_one_engine
def test_grades_follow_an_alias_to_its_new_index(page, serve, engine, make_index, tmp_path):
    old, new = (make_index(engine, DOCS[:1], properties={"title": {"type": "text"}}) for _ in range(2))
    http(engine.url, "PUT", f"/{old}/_alias/{(alias := f'{old}-alias')}")
    page.goto(f"{serve({'index': alias})}{UI}#q=fox")
    page.locator(".mark").first.click()
    moves = [{"remove": {"index": old, "alias": alias}}, {"add": {"index": new, "alias": alias}}]
    http(engine.url, "POST", "/_aliases", {"actions": moves})
    page.reload()
    expect(page.locator(".mark").first).to_have_attribute("aria-pressed", "true")
    assert exported(page, tmp_path) == [{"query": "fox", "index": new, "doc_id": "d 0", "rating": 1}]


@on_one_engine
def test_judgments_are_imported_listed_and_exported_and_stay_text(page, proxy, index, tmp_path):
    rows = [[AWKWARD, index, "007", 3], [AWKWARD, index, DOCS[-1]["_id"], 0], ["fox", "other", "007", 1]]
    rows.append(["fox", index, "007", 2])
    with (table := tmp_path / "grades.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Query", "Index", "Doc ID", "Rating"], *rows])
    page.goto(f"{proxy}{UI}#view=judgments")
    expect(page.locator("#index")).to_have_value(index)
    page.once("dialog", lambda dialog: dialog.accept())
    page.set_input_files("#file", table)
    expect(page.locator("#notice")).to_have_text("Read 2 queries and 4 judgments from grades.csv.")
    lines = downloaded(page, "#export", tmp_path).read_text().splitlines()
    assert sorted(list(json.loads(line).values()) for line in lines) == sorted(rows)
    assert not [cell for line in lines for cell in re.split("[,; ]", line) if cell.startswith(tuple("=+-@"))]

    book = downloaded(page, "#workbook", tmp_path)
    cells = list(openpyxl.load_workbook(book).active.iter_rows(min_row=2))
    assert sorted([cell.value for cell in row] for row in cells) == sorted(rows)
    assert {cell.data_type for row in cells for cell in row[:3]} == {"s"}
    read = files.read_upload(tmp_path, book.name, book.read_bytes())["judgments"]
    assert sorted([each.query, each.index, each.doc_id, each.rating] for each in read) == sorted(rows)

    page.click("#listed summary:has(b:text-is('fox'))")
    page.click("#listed tr:has-text('007 in other') button")
    page.once("dialog", lambda dialog: dialog.accept())
    choose(page, "new.jsonl", json.dumps({"query": "fox", "index": index, "doc_id": "007", "rating": 0}).encode())
    expect(page.locator("#listed tr")).to_have_text([re.compile(f"007 in {index}Grade 0")])
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#forget")
    expect(page.locator("#listed-count")).to_have_text("0 judgments for 0 queries")

    choose(page, "bad.csv", b"query,doc_id,rating\nfox,1,good\n")
    expect(page.locator("#problem")).to_contain_text("bad.csv, line 2: the grade 'good' is not a number")
    assert len(page.problems) == 1
    page.problems.clear()
    page.click("#views [value=judge]")
    expect(page.locator("#done")).to_have_text("0 of 2 queries done")


@pytest.mark.parametrize(
    ("name", "data", "problem"),
    [
        ("a.txt", b"\n", "a.txt holds no queries"),
        ("a.txt.gz", b"x", "compressed"),
        ("a.xlsx", b"x", "cannot read a.xlsx"),
        ("a.txt", "".join(f"fox {n}x\n" for n in range(501)).encode(), "501 queries"),
    ],
    ids=["empty", "compressed", "broken", "long"],
)
def test_a_file_that_cannot_be_imported_is_refused_by_name(tmp_path, name, data, problem):
    with pytest.raises(EsfusionError, match=problem):
        files.read_upload(tmp_path, name, data)


def test_a_workbook_is_refused_if_it_would_change_an_id():
    with pytest.raises(EsfusionError, match="Export JSON Lines"):
        files.workbook([Judgment("fox", " 1", 1)])


@on_one_engine
def test_one_call_can_ask_for_only_so_much(proxy, index):
    query = {"query": "fox", "rankings": {}, "grades": {}}
    for name, form, problem in [
        ("pool", {"query": "fox", "top": 11}, "<= 10"),
        ("verdict", {"top": 5, "queries": [query] * 501}, "<= 500"),
        ("verdict", {"top": 5, "queries": [query]}, "no longer those that were pooled"),
        ("import", {"name": "a.txt", "data": base64.b64encode(bytes(2**21)).decode()}, "at most 2 MiB"),
    ]:
        with pytest.raises(Failed, match=problem):
            http(proxy, "POST", f"{UI}/{name}", form | {"index": index})


@patiently(0.3)
def test_slow_work_leaves_the_event_loop_free_and_is_ended_at_its_deadline(seconds):
    async def ticks_until_it_ends():
        work, ticks = asyncio.create_task(run_apart(seconds, time.sleep, 600)), 0
        while not work.done():
            await asyncio.sleep(0.01)
            ticks += 1
        with pytest.raises(EsfusionError, match=r"timeouts\.search"):
            await work
        return ticks

    before = set(psutil.Process().children())
    with ThreadPoolExecutor() as pool:  # the browser has this thread's loop
        assert pool.submit(asyncio.run, ticks_until_it_ends()).result() > 2
    assert set(psutil.Process().children()) <= before
