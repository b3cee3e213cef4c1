"""The documents that the page shows, and the keys by which it knows them."""

from collections.abc import Iterable

from esfusion.engines.titles import title_and_text
from esfusion.proxy.playground.setting import Setting
from esfusion.wire import Json, Plan, Request, ask, dumps, path_to

_MOST_CHARACTERS = 1500  # of a document's text


def key_of(hit: Json) -> str:
    return dumps([hit["_index"], hit["_id"]]).decode()


def documents(setting: Setting, hits: Iterable[Json]) -> Plan[Json]:
    """Returns each hit's index, id, title and text, by its key."""
    shown, rule = {key_of(hit): hit for hit in hits}, setting.rule
    each = [
        {"bool": {"filter": [{"term": {"_index": hit["_index"]}}, {"ids": {"values": [hit["_id"]]}}]}}
        for hit in shown.values()
    ]
    vectors = [kept.stored_field for kept in (rule, *rule.others)]
    body = {"query": {"bool": {"should": each}}, "size": len(each), "_source": {"excludes": vectors}}
    reply = yield from ask(Request("POST", path_to(setting.call.target, "_search"), body=dumps(body)))
    sources = {key_of(hit): hit.get("_source", {}) for hit in reply.body["hits"]["hits"]}
    found = {}
    for key, hit in shown.items():
        title, text = title_and_text(sources.get(key, {}), rule.fields)
        found[key] = {"index": hit["_index"], "id": hit["_id"], "title": _cut(title), "text": _cut(text)}
    return found


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"
