"""The verdicts of `compare` and `tune` on a real engine, from people's grades, a judge's and clicks."""

import csv
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from esfusion.experiments.log import ArmRun, click_record
from tests.reports.shop import MATCH, NAMES, SYNONYMS
from tests.unit.experiments.records import experiment, searched, write_log

pytestmark = pytest.mark.usually_on("opensearch")
ASKED = []


def likes_synonyms(query, texts):
    ASKED.append((query, texts))
    return [3 if any(synonym in text for synonym in SYNONYMS) else 0 for text in texts]


def config_with(shop, judge=None):
    return shop.config(judges={"j": judge or {"function": f"{__name__}:likes_synonyms"}})


@pytest.fixture
def chat():
    """A stand-in for a chat service. `reply` may be replaced, and returns the model's words or a status."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.requests.append(body)
            given = json.loads(body["messages"][1]["content"])
            said = server.reply(given["query"], given["document"])
            self.send_response(said if isinstance(said, int) else 200)
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": said}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.reply = [], lambda query, text: str(likes_synonyms(query, [text])[0])
        server.judge = {"url": f"http://127.0.0.1:{server.server_port}/v1/chat/completions", "model": "stand-in"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_from_a_list_of_queries_and_a_judge_to_a_verdict_with_no_grade_entered(shop, chat):
    queries, grades, page = shop.save(".txt", "\n".join(NAMES[:8])), shop.save(".csv"), shop.save(".html")
    options = {"config": config_with(shop, chat.judge)}
    first = shop.compare(queries, "--judge", "j", "--grades", grades, "--html", page, **options)
    assert (first["headline"], first["serve"]) == ("auto is better than lexical", "auto")
    assert first["profiles"]["auto"]["Judged@10"] == 1
    assert "model-labelled, by stand-in" in first["verdict"]
    assert "model-labelled" in page.read_text()
    calls = len(chat.requests)
    assert shop.said.index(f"making {calls} calls") < shop.said.index("Grading")
    assert not re.search("lexical|auto|knn|rank", str(chat.requests))
    assert len({request["messages"][0]["content"] for request in chat.requests}) == 1

    again = shop.compare(queries, "--judge", "j", "--grades", grades, **options)
    assert (again["verdict"], len(chat.requests)) == (first["verdict"], calls)
    alone = shop.compare(grades)
    assert (alone["headline"], "model-labelled, by stand-in" in alone["verdict"]) == (first["headline"], True)
    assert alone["profiles"]["auto"]["nDCG@10"] == pytest.approx(first["profiles"]["auto"]["nDCG@10"])
    printed = shop.run("tune", queries, "--judge", "j", "--grades", grades, "--out", shop.save(".yaml"), **options)
    assert ("model-labelled, by stand-in" in printed, len(chat.requests)) == (True, calls)


def test_a_stopped_run_goes_on_and_a_quota_is_sat_out(shop, chat):
    queries, grades, usual = shop.save(".txt", "\n".join(NAMES[:2])), shop.save(".jsonl"), chat.reply
    words, options = (queries, "--judge", "j", "--grades", grades), {"config": config_with(shop, chat.judge)}
    chat.reply = lambda *given: usual(*given) if len(chat.requests) <= 7 else 401
    assert "check `api_key`. The next run goes on" in shop.run("compare", *words, status=2, **options)
    kept, refusals = len(grades.read_text().splitlines()), [429] * 3
    chat.requests, chat.reply = [], lambda *given: refusals.pop() if refusals else usual(*given)
    shop.compare(*words, **options)
    assert 4 <= kept <= 7
    assert kept + len(chat.requests) - 3 == len(grades.read_text().splitlines())


def test_a_reply_that_is_no_grade_is_unjudged_and_is_not_asked_for_again(shop, chat):
    queries, usual = shop.save(".txt", "\n".join(NAMES[:2])), chat.reply
    words, options = (queries, "--judge", "j", "--grades", shop.save(".tsv")), {"config": config_with(shop, chat.judge)}
    chat.reply = lambda query, text: "I would say 2, or 3" if "old" in text else usual(query, text)
    for _ in range(2):
        chat.requests = []
        result = shop.compare(*words, **options)
        assert re.fullmatch(r"No winner: the model left \d+% of the hits unjudged", result["headline"])
    assert (result["profiles"]["lexical"]["Judged@10"] < 1, chat.requests) == (True, [])
    assert shop.compare(words[-1])["serve"] is None  # the file alone
    assert shop.compare(*words, config=config_with(shop))["profiles"]["lexical"]["Judged@10"] == 1  # another judge


def test_a_document_that_the_service_refuses_is_unjudged_and_wrong_settings_are_an_error(shop, chat):
    words, usual = (shop.save(".txt", NAMES[0]), "--judge", "j", "--grades", shop.save(".csv")), chat.reply
    chat.reply = lambda query, text: 400
    assert "check `model`" in shop.run("compare", *words, config=config_with(shop, chat.judge), status=2)
    calls = itertools.count()
    chat.reply = lambda *given: 400 if next(calls) == 8 else usual(*given)
    result = shop.compare(*words, config=config_with(shop, chat.judge))
    assert ("1 hits are unjudged" in result["verdict"], "status 400" in shop.said) == (True, True)


@pytest.mark.parametrize(("theirs", "serve"), [((0, 0, 0, 1, 1, 2), "auto"), ((1, 2, 1, 0, 0, 0), None)])
def test_people_s_grades_check_the_models(shop, theirs, serve):
    words = shop.save(".txt", "\n".join(NAMES[:8])), "--judgments", shop.judgments(grades=theirs, queries=NAMES[:3])
    rows = words[2].read_text().splitlines()
    words[2].write_text("\n".join(row.partition(",")[2] for row in rows))  # which names the queries by their text
    result = shop.compare(*words, "--judge", "j", "--grades", shop.save(".csv"), config=config_with(shop))
    assert (result["serve"], result["queries"], "Agreement on which" in result["verdict"]) == (serve, 8, True)
    assert serve or result["headline"] == "No winner: the model's grades agree poorly with people's"


def test_a_spreadsheet_of_people_s_grades_keeps_them_and_gains_what_it_lacks(shop):
    query = f"={NAMES[0]}"
    grades = shop.save(".csv", f'Our grades\n\nQuery;Doc ID;Note;Rating\n {query};0-3;"a;b";1')
    ASKED.clear()
    result = shop.compare(
        grades, "--judge", "j", "--grades", grades, config=config_with(shop), index=f"{shop.name}-new"
    )
    title, _, header, ours, *theirs = csv.reader(grades.read_text().splitlines(), delimiter=";")
    assert (title, header[:4], ours[:4]) == (
        ["Our grades"],
        ["Query", "Doc ID", "Note", "Rating"],
        [f" {query}", "0-3", "a;b", "1"],
    )
    assert {row[0] for row in theirs} == {f" {query}"}
    assert [(asked, len(texts)) for asked, texts in ASKED] == [(query, len(theirs))]
    assert f"{len(theirs)} of the {len(theirs) + 1} are model-labelled" in result["verdict"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (["--judge", "j"], "go together"),
        (["--judge", "k", "--grades", "g.csv"], "valid choices: j"),
        (["--judge", "j", "--grades", "g.qrels"], ".csv, .tsv or .jsonl"),
        (["--judge", "j", "--grades", "g.csv", "--html", "g.csv"], "would overwrite"),
        (["--judge", "j", "--grades", "queries.csv"], "judgments need a header"),
    ],
)
def test_a_wrong_use_of_the_judge_is_named_and_changes_no_file(shop, tmp_path, monkeypatch, options, problem):
    monkeypatch.chdir(tmp_path)
    (queries := tmp_path / "queries.csv").write_text(text := f"query\n{NAMES[0]}\n")
    assert problem in shop.run("compare", queries, *options, config=config_with(shop), status=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_the_result_is_split_by_matches_today_and_by_view(shop):
    # The synonym finds nothing in the old wares, and the vectors do.
    old = {"query": {"bool": {"must": MATCH, "filter": {"exists": {"field": "headline"}}}}}
    judgments = shop.judgments(f"{shop.name}-old", (1,) * 6, [*NAMES[:6], *SYNONYMS[6:16]])
    ranked, by_price = (shop.compare(judgments, template=old | more) for more in ({}, {"sort": [{"price": "asc"}]}))
    assert ranked["headline"] == "auto is better than lexical, but clearly so only on queries without matches today"
    assert [(part["wins"], part["ties"]) for part in ranked["parts"].values()] == [(0, 6), (10, 0)]
    views = (by_price["parts"][name]["mean"] for name in ("when ranked by relevance", "when sorted by price"))
    assert [*views] == pytest.approx([each["profiles"]["auto"]["difference"]["mean"] for each in (ranked, by_price)])


def test_without_judgments_the_queries_that_lose_hits_come_first(shop):
    result = shop.compare(
        shop.save(".txt", "\n".join(["aardvark", *NAMES[:3]])),
        "--profiles",
        "lexical,rrf",
        "--cutoff",
        5,
        "--define",
        'rrf={"method": "rrf", "weights": [1, 9], "floor": "none"}',
    )
    lost = [each["lost"] for each in result["most_different"]]
    assert ({each["text"] for each in result["most_different"]}, lost) == ({*NAMES[:3]}, sorted(lost)[::-1])
    assert (lost[0] > 0, "Of the 1 queries without matches today, it finds hits for 1" in result["verdict"]) == (
        True,
        True,
    )


def test_judgments_of_other_ids_are_the_headline(shop):
    result = shop.compare(shop.save(".csv", f"query,doc_id,rating\n{NAMES[0]},SKU-1,1"))
    assert (result["headline"], result["serve"]) == ("No winner: no judged document is in the index", None)


def test_where_lexical_wins_tune_says_that_its_choice_loses_and_leaves_the_rule(shop):
    (rule,) = yaml.safe_load(shop.config().read_text())["rules"]
    config, out = shop.config("mistaken", rules=[rule | {"profile": "lexical"}]), shop.save(".yaml")
    judgments = shop.judgments(f"{shop.name}-old", (1,) * 6, NAMES[:12])
    # Under a sort, the wrong wares that the vectors add get in among the right ones.
    text = {"bool": {"must": {"match": {"body": "{{query}}"}}, "filter": {"exists": {"field": "headline"}}}}
    template = {"query": text, "sort": ["price"]}
    printed = shop.run("tune", judgments, "--out", out, config=config, template=template)
    assert re.search("(auto|tuned) loses to lexical, today's search", printed), printed
    assert "is left as it is" in printed
    assert yaml.safe_load(out.read_text())["rules"][0]["profile"] == "lexical"


@pytest.mark.parametrize("command", ["compare", "tune"])
def test_clicks_on_what_lexical_showed_name_no_winner(shop, tmp_path, command):
    trial, records, out = experiment("split", ["lexical", "auto"], log_query_text=True), [], shop.save(".yaml")
    for kind, query in enumerate(NAMES[:12]):
        run = ArmRun("lexical", 1, 3, tuple((f"{shop.name}-new", f"{kind}-{n}") for n in range(3)))
        (search,) = searched(trial, "", answered="lexical", arms=[run], key="a", query=query)
        records += [search, click_record(search.search_id, f"{kind}-0")]
    printed = shop.run(command, write_log(tmp_path / "log", records), "--clicks", *["--out", out] * (command == "tune"))
    assert "No winner: clicks favour what was shown." in printed
    assert not re.search("beats|is better|Serve", printed.partition("No winner")[2])
    assert command == "compare" or "profile" not in yaml.safe_load(out.read_text())["rules"][0]
