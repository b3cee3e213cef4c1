"""Which engine a cluster runs, and whether a target can be searched, asked with the caller's own rights."""

import re
from collections.abc import Mapping

from esfusion.engines.dialect import Engine
from esfusion.engines.elasticsearch import Elasticsearch
from esfusion.engines.memory import LONG, Fact, Facts
from esfusion.engines.opensearch import OpenSearch
from esfusion.wire import Plan, Refused, Reply, Request, ask, dumps, path_to

_NO_INDEX = "esfusion-no-such-index*"  # a search of all indices would fail with any of them
_ENGINE = Fact[Engine]("engine", LONG, of_target=False, is_hint=True)


def engine_of(facts: Facts) -> Plan[Engine]:
    return facts.recall(_ENGINE, _identify(facts.target))


def engine_by_settings(settings: Mapping[str, str]) -> Engine:
    """Tells the engine by an index's flat settings, for a caller who may neither search nor ask for the version."""
    # OpenSearch sets this bit in its version numbers, to keep them apart from Elasticsearch's.
    return OpenSearch(None) if int(settings.get("index.version.created", 0)) & 2**27 else Elasticsearch(None)


def probe_search(target: str, params: Mapping[str, str]) -> Request:
    """Returns a cheap search that shows whether the caller may search the target."""
    return Request("POST", path_to(target, "_search"), params, dumps({"size": 1, "_source": False}))


def reached_an_index(probe: Reply) -> bool:
    """Tells whether a probe found an index. A pattern leaves out those that the caller may not read."""
    # OpenSearch Serverless counts no shards.
    return probe.ok and bool(probe.body["hits"]["hits"] or probe.body["_shards"]["total"])


def _identify(target: str) -> Plan[Engine]:
    reply = yield from ask(Request("GET", "/"), 403, 404, 405)
    about = reply.body.get("version") if reply.ok and isinstance(reply.body, dict) else None
    version = None
    if isinstance(about, dict) and (number := re.match(r"(\d+)\.(\d+)", str(about.get("number")))):
        version = int(number[1]), int(number[2])
        if about.get("distribution") == "opensearch":
            return OpenSearch(version)
        if about.get("build_flavor") == "serverless":  # always says 8.11, and runs the newest code
            return Elasticsearch(Elasticsearch.newest)
        if version >= (8, 0):
            return Elasticsearch(version)
    # A caller who may only search cannot read the version. Only Elasticsearch parses a `knn` section.
    probe = dumps({"size": 0, "knn": [], "query": {"match_none": {}}})
    reply = yield from ask(Request("POST", path_to(target or _NO_INDEX, "_search"), body=probe), 400, 404)
    if reply.status == 404 and reply.cause["type"] != "index_not_found_exception":
        raise Refused(reply)
    if reply.status != 400 or "[knn]" not in reply.cause["reason"]:
        return Elasticsearch(None)
    return OpenSearch((2, 19) if version == (7, 10) else None)  # until 3.0, it could be set to call itself 7.10
