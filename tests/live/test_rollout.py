"""From a config to the report of an experiment, on an index that esfusion did not make."""

import json
import threading
import time

import pytest
import urllib3
from playwright.sync_api import expect

from benchmarks.experiments import traffic
from esfusion.cli import main
from esfusion.relevance.inputs.activity import judgments_from
from tests.clocks import patiently
from tests.embedders import CONFIG, RULE
from tests.entries import Failed, http
from tests.indices import ids, match, rrf, summed
from tests.playground.using import chromium
from tests.unit.experiments.records import shadowed, shoppers, write_log

MARKUP = '</script><img src=x onerror="document.title=1">'


class Shop:
    """An application under an experiment."""

    def __init__(self, entry, index, log, capsys):
        self.entry, self.index, self.log, self._capsys = entry, index, log, capsys
        self.records = 0

    def search(self, body, user):
        self.records += 1
        return self.entry.search(self.index, body, headers={"X-Esfusion-Key": f"user-{user}"})

    def tell(self, response, **about):
        self.records += 1
        about["search_id"] = response["fusion"]["search_id"]
        if hasattr(self.entry, "client"):
            self.entry.client.feedback(**about)
        else:
            http(self.entry.url, "POST", "/_esfusion/feedback", about)

    def report(self, *arguments):
        deadline = time.monotonic() + 20
        while not self.log.exists() or self.log.read_text().count("\n") < self.records:
            assert time.monotonic() < deadline, "the log lacks records"
            time.sleep(0.02)
        self._capsys.readouterr()
        assert main(["report", "--json", str(self.log), *map(str, arguments)]) == 0
        return json.loads(self._capsys.readouterr().out)["experiments"][0]


@pytest.fixture
def start(connect, engine, five, tmp_path_factory, capsys):
    def start(kind, arms=("lexical", "auto"), way="sync", url=engine.url, sample=1, **config):
        log = tmp_path_factory.mktemp("log") / "rollout.jsonl"
        experiment = {"type": kind, "index": five, "arms": list(arms), "log": str(log), "sample": sample}
        experiment["log_query_text"] = config.pop("log_query_text", False)
        config |= {"rules": [RULE | {"profile": "lexical"}]} if "lexical" in arms else {}
        config |= {"experiments": {"rollout": experiment}}
        entry = connect(way, url, engine.is_opensearch, CONFIG | config, keep=way == "proxy")
        return Shop(entry, five, log, capsys)

    return start


@pytest.fixture(scope="module")
def open_page():
    with chromium() as browser:

        def open_page(path, width=1200):
            page, fetched = browser.new_page(viewport={"width": width, "height": 900}), []
            page.on("request", lambda request: fetched.append(request.url))
            page.goto(path.as_uri())
            assert len(fetched) == 1
            return page

        yield open_page


@pytest.mark.usually_on("opensearch")
@pytest.mark.parametrize("way", ["proxy", "sync"])
def test_a_split_of_lexical_against_auto_counts_sales_and_empty_searches(start, way, tmp_path, open_page):
    """Every other user has a word that no document holds. Whoever finds something buys it."""
    shop, sales, empty = start("split", way=way), {"lexical": 0, "auto": 0}, 0
    for user in range(110):
        response = shop.search({"query": match("renard" if user % 2 else "fox")}, user)
        if found := ids(response):
            shop.tell(response, id=found[0])
            shop.tell(response, event="purchase", value=19.5, event_id=f"order-{user}")
            sales[response["fusion"]["profile"]] += 19.5
        empty += not found
    report = shop.report("--html", tmp_path / "report.html")
    lexical, auto = report["arms"].values()
    assert {name: arm["events"]["purchase"]["value"] for name, arm in report["arms"].items()} == sales
    assert (lexical["no_result_share"], auto["no_result_share"]) == (empty / lexical["searches"], 0)
    assert (report["winner"], report["oddities"]) == ("auto", {})

    page = open_page(tmp_path / "report.html")
    expect(page.get_by_role("heading", level=1)).to_have_text("auto beats lexical")
    expect(page.get_by_role("row", name="purchase, auto")).to_contain_text(f"{sales['auto']:,.2f}")
    plot = page.get_by_role("figure", name="Change in purchase value per key")
    expect(plot).to_contain_text("Difference from lexical")
    expect(plot.locator("circle.good")).to_have_count(1)
    expect(page.get_by_role("figure", name="Searches with no result")).to_contain_text("auto, 0.0%")


@pytest.mark.usually_on("opensearch")
def test_only_the_sampled_keys_of_auto_get_its_hits_and_they_keep_them_when_they_sort(start):
    shop, body, found = start("split", sample=0.5), {"query": match("renard")}, {}
    for user in range(12):
        response = shop.search(body, user)
        found[response.get("fusion", {}).get("profile")] = len(ids(response))
        assert ids(shop.search(body | {"sort": ["price"]}, user)) == sorted(ids(response))
    assert found == {None: 0, "lexical": 0, "auto": 5}


@pytest.mark.usually_on("opensearch")
@pytest.mark.parametrize("kind", ["split", "shadow", "interleave"])
def test_a_sort_by_score_is_measured_unless_pages_are_interleaved(start, kind):
    shop = start(kind)
    for user, sort in enumerate((["_score", {"price": "asc"}], {"_score": "desc"})):
        response = shop.search({"query": match(), "sort": sort}, user)
        assert ("search_id" in response.get("fusion", {})) == (kind != "interleave")
        assert all("sort" in hit for hit in response["hits"]["hits"]) or isinstance(sort, dict)
    if kind == "split":
        shop.records = 2
        assert sum(arm["searches"] for arm in shop.report()["arms"].values()) == 2


@pytest.mark.usually_on("opensearch")
@pytest.mark.parametrize("kind", ["split", "shadow", "interleave"])
def test_the_report_lists_queries_that_go_badly_also_from_sorted_searches(start, kind):
    shop = start(kind, log_query_text=True)
    for user in range(8):
        for sort in ({}, {"sort": ["price"]}):
            response = shop.search({"query": match("renard"), **sort}, user)
        assert kind == "split" or not ids(response)  # as the rule's profile answers it
    shop.records = 16
    report = shop.report()
    empty, by_meaning = (report["queries"][name][0] for name in ("no_result", "by_meaning_alone"))
    assert (report["sorted_searches"], empty["query"], by_meaning["query"]) == (8, "renard", "renard")
    assert sum(empty["searches"].values()) + by_meaning["searches"]["auto"] == (16 if kind == "split" else 24)
    assert ("lexical, sorted" in empty["searches"]) == (kind != "split")


@pytest.mark.usually_on("opensearch")
@pytest.mark.parametrize("way", ["proxy", "sync"])
@pytest.mark.parametrize(
    ("arms", "body", "totals"),
    [(("lexical", "auto"), {"query": match("renard")}, {0, 5}), (("shallow", "rrf"), summed("renard", k=1), {2, 5})],
    ids=["text", "hybrid"],
)
def test_a_count_in_a_split_is_the_total_that_its_key_sees(start, five, way, arms, body, totals):
    shop, seen = start("split", arms, way, profiles={"shallow": {"method": "rrf", "depth": 2}}), set()
    for user in range(6):
        total, key = shop.search(body, user)["hits"]["total"]["value"], {"X-Esfusion-Key": f"user-{user}"}
        assert shop.entry.request("POST", f"/{five}/_count", body, headers=key)["count"] == total
        seen.add(total)
    assert seen == totals


@pytest.mark.parametrize("engine", ["elasticsearch"], indirect=True)
def test_a_count_that_its_arm_rejects_is_answered_as_if_there_were_no_experiment(start, five):
    shop = start("split", ("rrf", "native"))  # this cluster has no `rrf` retriever
    for user in range(6):
        assert shop.entry.request("POST", f"/{five}/_count", rrf(), headers={"X-Esfusion-Key": f"{user}"})["count"] == 5


@pytest.mark.usually_on("elasticsearch")
@pytest.mark.parametrize("way", ["proxy", "sync"])
def test_an_interleaving_of_lexical_against_auto_names_the_baseline_if_users_prefer_it(start, engine, five, way):
    profile = {"profile": "auto", "weights": {"lexical": 0.1, "knn": 1}}
    shop, body = start("interleave", ("lexical", "mine"), way, profiles={"mine": profile}), {"query": match()}
    wanted = ids(http(engine.url, "POST", f"/{five}/_search", body))[0]
    for user in range(32):
        response = shop.search(body, user)
        shop.tell(response, id=wanted)
        shop.tell(response, id=wanted, event="purchase", value=2)
    report = shop.report()
    assert report["verdict"].startswith("lexical beats mine, with 100.0% of 32 votes")
    assert report["arms"]["lexical"]["events"] == {"purchase": {"count": 32, "value": 64, "votes": 32}}


@pytest.mark.parametrize("engine", ["elasticsearch"], indirect=True)
def test_an_arm_that_the_cluster_mostly_refuses_does_not_win(start, tmp_path, open_page):
    """This cluster has no `rrf` retriever. Where it can add up the legs itself, users prefer that."""
    shop = start("interleave", ("near", "native"), profiles={"near": {"method": "rrf", "weights": [0, 1]}})
    for user in range(100):
        shop.tell(shop.search(rrf() if user < 65 else summed(), user), id="4")  # which native ranks higher
    report = shop.report("--html", tmp_path / "report.html")
    assert report["verdict"].startswith("No winner, because native failed 65% of its searches (65 of 100, ")
    assert (report["winner"], report["oddities"]) == (None, {"searches_with_errors": 65, "clicks_after_errors": 65})
    assert report["arms"]["native"]["votes"] == 35

    page = open_page(tmp_path / "report.html")
    expect(page.get_by_role("heading", level=1)).to_contain_text("native failed 65%")
    expect(page.get_by_role("figure", name="Failed searches")).to_contain_text("native, 65.0%")
    assert page.locator("circle.good").count() == 0


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ({"query": match("broken fox")}, "No winner, because auto failed 65% of its searches (13 of 20, embedder)."),
        ({"query": match(), "terminate_after": 9}, "auto could not be applied to 65% of its searches (13 of 20, unsup"),
    ],
    ids=["degraded", "forwarded"],
)
def test_an_arm_that_gives_the_lexical_answer_in_place_of_its_own_is_told(start, body, verdict):
    shop = start("interleave")
    for user in range(20):
        assert ids(shop.search({"query": match()} if user < 7 else body, user))
    assert verdict in shop.report()["verdict"]


@pytest.mark.parametrize("engine", ["elasticsearch"], indirect=True)
@pytest.mark.parametrize("kind", ["split", "interleave"])
def test_an_arm_without_a_licence_fails_and_is_not_taken_for_a_stranger(start, tap, kind):
    error = {"type": "security_exception", "reason": "current license is non-compliant for [RRF]"}
    tap.before = lambda seen: (403, {"error": error, "status": 403}) if b'"rrf"' in seen.body else None
    shop = start(kind, ("rrf", "native"), url=tap.url)
    assert all(ids(shop.search(rrf(), user)) for user in range(6))
    assert "native failed 100% of its searches" in shop.report()["verdict"]


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
@patiently(0.3)
def test_an_interleaving_that_runs_out_of_time_is_logged(start, tap, seconds):
    shop, release = start("interleave", way="proxy", url=tap.url, timeouts={"search": seconds}), threading.Event()
    tap.before = lambda seen: None if b"knn" not in seen.body else release.wait(20) and None
    try:
        with pytest.raises(Failed, match="504"):
            shop.search({"query": match()}, 1)
    finally:
        release.set()
    assert "auto failed 100% of its searches" in shop.report()["verdict"]


@pytest.mark.usually_on("opensearch")
def test_an_engines_own_dump_of_ubi_events_gives_a_report_and_judgments(start, engine, make_index, tmp_path):
    shop = start("split")
    response = shop.search({"query": match()}, 1)
    about = {"object": {"object_id": ids(response)[1]}, "position": {"ordinal": 2}, "value": 7.5}
    event = {"query_id": response["fusion"]["search_id"], "user_query": "fox", "event_attributes": about}
    events = make_index(engine, [event | {"action_name": action} for action in ("click", "purchase")])
    for body in {}, {"_source": False, "fields": ["*"]}:
        dump = tmp_path / "ubi_events.json"
        dump.write_bytes(urllib3.request("POST", f"{engine.url}/{events}/_search?pretty", json=body).data)
        arm = shop.report(dump)["arms"][response["fusion"]["profile"]]
        assert (arm["reciprocal_rank"]["mean"], arm["events"]["purchase"]["value"]) == (0.5, 7.5)
        assert judgments_from([dump]).judgments == {"fox": {ids(response)[1]: 4}}


def test_the_page_holds_each_type_keeps_text_as_text_and_fits_a_phone(tmp_path, open_page):
    logs = [
        write_log(tmp_path / "votes", traffic("interleave", "clearly better", 300, 0)),
        write_log(tmp_path / "shadow", *(shadowed("uv", query=MARKUP) for _ in range(30))),
        write_log(tmp_path / "split", *(shoppers(arm, 99, [5] * n, 50, MARKUP) for arm, n in (("a", 20), ("b", 60)))),
    ]
    assert main(["report", *logs, "--html", str(tmp_path / "new" / "report.html")]) == 0
    page = open_page(tmp_path / "new" / "report.html", width=400)
    expect(page.get_by_role("heading", level=1)).to_have_count(3)
    expect(page.get_by_role("cell", name="0.000", exact=True)).to_have_count(1)
    expect(page.get_by_role("rowheader", name=MARKUP)).to_have_count(3)
    expect(page.get_by_role("img", name="Lead, as a share of the votes")).to_contain_text("By click")
    assert (page.locator("img").count(), page.title()) == (0, "esfusion report: trial, interleave-0")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    heights = page.locator("svg text").evaluate_all("all => all.map(text => text.getBoundingClientRect().height)")
    assert min(heights) >= 11


def test_without_a_winner_a_phone_shows_a_short_headline_and_what_a_key_is(tmp_path, open_page):
    log = write_log(tmp_path / "split", *(shoppers(arm, 99, [5] * 40, 50) for arm in "ab"))
    assert main(["report", log, "--html", str(tmp_path / "report.html")]) == 0
    page = open_page(tmp_path / "report.html", width=400)
    expect(page.locator("h1")).to_have_text("No winner")
    expect(page.locator("header")).to_contain_text("A key is the id that your application sends for one user")


def test_the_page_never_replaces_a_log(tmp_path, capsys):
    log = write_log(tmp_path / "log", shadowed("uv"))
    assert main(["report", log, "--html", log]) == 2
    assert "one of the logs" in capsys.readouterr().err
