"""A cluster of one index and one shard in a list, for tests that drive a plan with `send()`.

It runs whatever searches a plan words, so the tests say what a search must return, and not how it must ask.
"""

import itertools

from msgspec import Raw

from esfusion.config.settings import read_config
from esfusion.engines.memory import Memory
from esfusion.routing import Fuser
from esfusion.wire import Background, Embed, Reply, Request, Wait, dumps, loads
from tests.clocks import Clock
from tests.scripted.queries import Shard, evaluate

INDEX = "test-scripted"
_ABOUT = {"opensearch": {"distribution": "opensearch", "number": "2.19.1"}, "elasticsearch": {"number": "8.19.0"}}
_KNOWN_KEYS = {
    *("query", "knn", "post_filter", "min_score", "from", "size", "track_total_hits", "search_pipeline"),
    *("_source", "stored_fields", "docvalue_fields", "version", "seq_no_primary_term", "sort", "track_scores"),
}


def error(status, kind="exception"):
    return Reply(status, {"error": {"type": kind, "reason": f"a scripted {kind}"}, "status": status})


class ScriptedCluster:
    def __init__(self, docs, engine="opensearch", config=None):
        self.engine, self.clock = engine, Clock()
        self.fuser = Fuser(read_config(config or {}), memory=Memory(clock=self.clock))
        self.docs, self._sequence = {}, itertools.count()
        self.trips = []  # of the last search: for each, the requests that went together
        self.before_trip = lambda number: None  # counted from 0
        self.spoil = lambda body, reply: reply  # may change the reply to each search that a plan makes
        self.replies = {}  # by a part of a request's path, or by "embedder"
        for doc in docs:
            self.write(doc)

    def write(self, doc):
        version = self.docs.get(doc["_id"], {}).get("_version", 0) + 1
        stamps = {"_version": version, "_seq_no": next(self._sequence), "_primary_term": 1}
        self.docs.pop(doc["_id"], None)  # a new version goes to the end of the shard
        self.docs[doc["_id"]] = doc | {"_index": INDEX} | stamps

    def run(self, body, params=None, endpoint="_search"):
        """Returns what becomes of a request: a `Reply`, a `Forwarded`, or None if it has no plan."""
        self.trips, replies = [], None
        plan = self.fuser.plan((INDEX, endpoint), params or {}, dumps(body), {})
        while plan:
            try:
                batch = plan.send(replies)
            except StopIteration as end:
                return end.value
            if requests := [step for step in batch if isinstance(step, Request)]:
                self.before_trip(len(self.trips))
                self.trips.append(requests)
            replies = [self._reply_to(step) for step in batch]
        return None

    def search(self, body, params=None):
        """Returns the response to a search that must be answered."""
        reply = self.run(body, params)
        assert isinstance(reply, Reply)
        assert reply.ok, reply.body
        return reply.body

    def _reply_to(self, step):
        if isinstance(step, Background | Wait):  # as a driver with no room for background work
            return Reply(202, None)
        if isinstance(step, Embed):  # every text is at the origin
            return self.replies.get("embedder", Reply(200, [Raw(b"[0,0]") for _ in step.texts]))
        for part, reply in self.replies.items():
            if part in step.path:
                return reply
        if step.is_for_vectors or step.path.startswith("/_search/pipeline/"):  # it has neither
            return Reply(404, {})
        if step.path == "/":
            return Reply(200, {"version": _ABOUT[self.engine]})
        if step.path.endswith("/_search"):
            return self._search(loads(step.body))
        if step.path.endswith("/_msearch"):
            replies = [self._search(loads(line)) for line in step.body.splitlines()[1::2]]
            return Reply(200, {"responses": [reply.body | {"status": reply.status} for reply in replies]})
        if step.path.endswith("/_field_caps"):
            return Reply(200, {"indices": [INDEX], "fields": {"vec": {"dense_vector": {}}}})
        assert "/_settings" in step.path or "/_mapping" in step.path, f"the scripted cluster has no {step.path}"
        return Reply(200, {INDEX: {"settings": {}, "mappings": {}}})

    def _search(self, body):
        body = {key: value for key, value in body.items() if key != "aggs"}  # it has no buckets
        assert body.keys() <= _KNOWN_KEYS, f"the scripted cluster has no {body.keys() - _KNOWN_KEYS}"
        if body.get("knn") == []:  # which tells the engines apart
            return Reply(200, {}) if self.engine == "elasticsearch" else error(400, "unknown key [knn]")
        shard, found = Shard(list(self.docs.values())), []
        scoring = [body["query"]] if "query" in body else []
        if "knn" in body:
            scoring.append({"knn": body["knn"]})
        query = {"bool": {"must": {"bool": {"should": scoring}}, "filter": body.get("post_filter")}}
        for doc in shard.docs:
            if (match := evaluate(query, doc, shard)) and match.score >= body.get("min_score", 0):
                found.append(_hit(doc, match, body))
        found.sort(key=lambda hit: -hit["_score"])

        hits = {"max_score": found[0]["_score"] if found else None}
        hits["hits"] = found[body.get("from", 0) :][: body.get("size", 10)]
        if (limit := body.get("track_total_hits", 10_000)) is not False:
            is_exact = limit is True or len(found) <= limit
            hits["total"] = {"value": len(found), "relation": "eq"} if is_exact else {"value": limit, "relation": "gte"}
        shards = {"total": 1, "successful": 1, "skipped": 0, "failed": 0}
        return self.spoil(body, Reply(200, {"took": 1, "timed_out": False, "_shards": shards, "hits": hits}))


def _hit(doc, match, body):
    hit = {"_index": INDEX, "_score": match.score}
    if body.get("stored_fields") != "_none_":
        hit["_id"] = doc["_id"]
        if body.get("_source") is not False:
            hit["_source"] = {key: value for key, value in doc.items() if not key.startswith("_")}
    if body.get("version"):
        hit["_version"] = doc["_version"]
    if body.get("seq_no_primary_term"):
        hit |= {"_seq_no": doc["_seq_no"], "_primary_term": doc["_primary_term"]}
    if "docvalue_fields" in body:
        hit["fields"] = {name: [doc[name]] for name in body["docvalue_fields"] if name in doc}
    if "sort" in body:  # `compat` asks for the order in the shard, by which Elasticsearch breaks ties
        by_score, by_place = map(str, body["sort"])
        assert "_score" in by_score, "the scripted cluster sorts only by score"
        assert "_doc" in by_place
        hit["sort"] = [match.score, doc["_seq_no"]]
    if match.names:
        hit["matched_queries"] = list(match.names)
    return hit
