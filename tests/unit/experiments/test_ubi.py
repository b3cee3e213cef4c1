"""Clicks and events in the User Behavior Insights format, for `report` and for `tune`."""

import csv
import gzip
import io
import json
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from esfusion.cli import main
from esfusion.errors import EsfusionError
from esfusion.relevance.inputs.activity import judgments_from
from tests.unit.experiments.records import split, write_log

NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)


def at(minutes):
    return (NOON + timedelta(minutes=minutes)).isoformat()


def search(arm, key, minutes=0, **more):
    return msgspec.structs.replace(split(arm, key, **more)[0], time=at(minutes))


def event(action, id=None, minutes=1, ordinal=None, value=None, **top):
    attributes = {"object": {"object_id": id}, "position": {"ordinal": ordinal}, "value": value}
    return {"action_name": action, "timestamp": at(minutes), "event_attributes": attributes, **top}


def lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def hit(document):
    return {"_index": "ubi_events", "_id": "e", "_source": document}


def response(documents, total=None):
    return {"took": 1, "hits": {"total": {"value": total or len(documents)}, "hits": list(map(hit, documents))}}


def flat(document, prefix=""):
    cells = {}
    for name, value in document.items():
        cells |= flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return cells


def table(documents, prefix="", missing=""):
    rows, text = [flat(each, prefix) for each in documents], io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)), missing)
    writer.writeheader()
    writer.writerows({name: cell for name, cell in row.items() if cell is not None} for row in rows)
    return text.getvalue()


FORMS = {
    "lines.jsonl": lambda each: lines(each).encode(),
    "rotated.log.1.gz": lambda each: gzip.compress(lines(each).encode()),
    "windows.txt": lambda each: lines(each).replace("\n", "\r\n").encode("utf-16"),
    "list.json": lambda each: json.dumps(each, indent=2).encode("utf-8-sig"),
    "hits.json": lambda each: lines(map(hit, each)).encode(),
    "response.json": lambda each: json.dumps(response(each), indent=2).encode(),
    "scroll.json": lambda each: "".join(json.dumps(response(page)) for page in (each[:1], each[1:], [])).encode(),
    "bulk.ndjson": lambda each: lines(line for one in each for line in ({"index": {"_index": "u"}}, one)).encode(),
    "flattened.jsonl": lambda each: lines(map(flat, each)).encode(),
    "table.csv": lambda each: table(each).encode(),
    "titled.csv": lambda each: table(each).replace("action_name", "Action Name").encode(),
    "dashboard.csv": lambda each: table(each, "_source.", "-").encode("utf-8-sig"),
}


@pytest.fixture
def report(tmp_path, capsys):
    def report(searches, events, *arguments, form="lines.jsonl"):
        (tmp_path / "log").touch()
        (tmp_path / form).write_bytes(FORMS[form](events) if isinstance(events, list) else events)
        status = main(["report", write_log(tmp_path / "log", searches), str(tmp_path / form), "--json", *arguments])
        printed = capsys.readouterr()
        if status:
            return printed.err
        found = json.loads(printed.out)
        return found["experiments"][0] | {"notes": found["notes"]}

    return report


def ranks(report):
    return [arm["reciprocal_rank"]["mean"] for arm in report["arms"].values()]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_export_gives_the_same_report(report, form):
    first, second = search("a", "one", page=["007", "8"]), search("b", "two", page=["007", "8"])
    bought = event("purchase", "007", value=59.5, query_id=second.search_id)
    events = [
        event("impression", "007", query_id=first.search_id),
        event("click_through", 8, query_id=first.search_id),
        event("click", "007", query_id="of-the-tracker", client_id="two"),
        bought,
        bought,
        event("purchase", minutes=9000, value="0.5", user_id="two"),
    ]
    found = report([first, second], events, form=form)
    assert (ranks(found), found["notes"], found["oddities"]) == ([0.5, 1], [], {"duplicate_records": 1})
    assert {name: (each["count"], each["value"]) for name, each in found["arms"]["b"]["events"].items()} == {
        "purchase": (2, 60)
    }


def test_an_event_with_only_its_user_follows_the_latest_search_that_showed_its_hit(report):
    searches = [search("a", "one", 0, page="xy"), search("a", "one", 2, page="z"), search("a", "one", 9, page="y")]
    in_milliseconds = {"timestamp": int((NOON + timedelta(minutes=3)).timestamp() * 1000)}
    events = [
        event("item_click", "y", session_id="one") | in_milliseconds,
        event("click", "z", minutes=60, session_id="one"),  # too long after
        event("purchase", minutes=-1, value=5, session_id="one"),  # before the user was in the experiment
        event("purchase", value=5, session_id="one") | {"timestamp": "Jan 2, 2027 @ 12:01:00.000"},  # in which zone?
        event("click", "x", session_id="stranger"),
    ]
    found = report([*searches, search("b", "two")], events)
    assert (ranks(found), found["arms"]["a"]["events"]) == ([0.5 / 3, 0], {})
    assert found["notes"][0].startswith("UBI events that followed no search in these logs, left out: 4 of 5.")


def test_the_engines_own_id_and_the_field_of_the_value(report):
    one = search("a", "one")
    about = {"object": {"object_id": "SKU-1", "internal_id": "y", "object_detail": {"price": 12.5}}}
    events = [event(action, query_id=one.search_id) | {"event_attributes": about} for action in ("click", "purchase")]
    found = report([one, search("b", "two")], events)
    assert ranks(found) == [0.5, 0]
    assert "Name the field that has it with --value-field" in found["notes"][0]
    found = report([], events, "--value-field", "event_attributes.object.object_detail.price")
    assert found["arms"]["a"]["events"]["purchase"]["value"] == 12.5


def test_what_is_wrong_with_an_export_is_told(report):
    click = event("click", "x", client_id="one")
    assert "give the experiment's log as well" in report([], [click])
    cut_short = json.dumps(response([click], total=5000)).encode()
    assert "holds only 1 of the 5,000 hits" in report([search("a", "one")], cut_short)["notes"][0]
    assert "lines.jsonl, line 2: not JSON" in report([], lines([click, click]).encode()[:-9])
    assert "line 2: event_attributes.value is '1.299,50'" in report([], [click, event("purchase", value="1.299,50")])
    assert "Values of filter in" in report([], [event("filter", value="red", client_id="one")])["notes"][0]


APPEAL = {"top": (0, 1, 2), "dull": (), "best": (0, 3, 4)}  # the searches, of five, in which each is clicked


@pytest.mark.parametrize("form", ["hits.json", "table.csv"])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("page", ["listed", "impressions", "unknown"])
def test_ubi_alone_gives_judgments_corrected_for_position(tmp_path, form, first, page):
    listed = {"query_response_hit_ids": list(APPEAL)} if page == "listed" else {}
    queries = [{"query_id": f"q{n}", "user_query": "red  fox", **listed} for n in range(5)]
    events = [
        event(action, id, ordinal=ordinal, query_id=f"q{n}")
        for ordinal, (id, clicked) in enumerate(APPEAL.items(), start=first)
        for action, searches in (("click", clicked), ("impression", range(5 * (page == "impressions"))))
        for n in searches
    ]
    for name, documents in ("queries", queries), ("events", events):
        (tmp_path / f"{name}-{form}").write_bytes(FORMS[form](documents))
    found = judgments_from(list(tmp_path.iterdir()))
    # Three clicks in 5 + 0.5 looks, against three in 5/3 + 0.5.
    assert found.judgments == {"red fox": {"top": 2, "best": 4} | ({} if page == "unknown" else {"dull": 0})}
    assert found.notes == []


def test_ubi_gives_its_clicks_and_text_to_an_experiments_search(tmp_path):
    one, export = search("a", "one"), tmp_path / "events.jsonl"
    write_log(tmp_path / "log", [one])
    paths = [tmp_path / "log", export]
    export.write_text(lines([event("click", "y", query_id=one.search_id)]))
    with pytest.raises(EsfusionError, match="no query text; set log_query_text, or add an export of ubi_queries"):
        judgments_from(paths)
    export.write_text(lines([event("click", "y", query_id=one.search_id, user_query="fox")]))
    assert judgments_from(paths).judgments == {"fox": {"x": 0, "y": 4, "z": 0}}


@pytest.mark.parametrize("ids", [("top", "best"), ("1001", "1003")])
@pytest.mark.parametrize("others", [["0", "17", "4"], ["SKU-1", "SKU-2", "SKU-3"]])
def test_hit_lists_that_do_not_hold_what_was_clicked_are_ignored(tmp_path, ids, others):
    def read(listed):
        queries = [{"query_id": f"q{n}", "user_query": "fox", "query_response_hit_ids": listed} for n in range(9)]
        clicks = [event("click", ids[1], ordinal=3, query_id=f"q{n}") for n in range(6)]
        (tmp_path / "ubi.jsonl").write_text(
            lines([*queries, *clicks, event("click", ids[0], ordinal=1, query_id="q8")])
        )
        return judgments_from([tmp_path / "ubi.jsonl"])

    found = read(others)
    assert found.judgments == read([]).judgments == {"fox": {ids[0]: 0, ids[1]: 4}}
    [note] = found.notes
    assert f"9 hit lists are ignored, since they hold ids such as {others[0]!r}" in note
    assert "object_id_field" in note
    assert read([ids[0], "5", ids[1]]).notes == []


def test_good_hit_lists_are_kept_beside_those_of_lucenes_numbers(tmp_path):
    pages = [["a", "b"], ["a", "b"], ["a", "b"], [3, 8], [3, 8]]
    queries = [{"query_id": f"q{n}", "user_query": "fox", "query_response_hit_ids": p} for n, p in enumerate(pages)]
    clicks = [event("click", "b", ordinal=2, query_id=f"q{n}") for n in range(4)]
    (tmp_path / "ubi.jsonl").write_text(lines(queries + clicks))
    found = judgments_from([tmp_path / "ubi.jsonl"])
    assert found.judgments == {"fox": {"a": 0, "b": 4}}
    assert found.notes[0].startswith("2 hit lists are ignored")
