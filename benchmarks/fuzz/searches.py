"""Search requests in every syntax that is fused: valid ones, and mutations of them."""

import gzip
import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from benchmarks.fuzz import settings
from benchmarks.fuzz.mutations import TEXTS, Dice, Format
from esfusion.wire import JSON, NDJSON, Json

WORDS = ("red", "fox", "quick", "brown", "dog", "lazy", "river", "stone", "cloud", "tiger", "E4012", "north")
COLOURS = ("red", "blue", "green")
# These stand for what differs between runs, so that a case does not.
PREFIX, PIT = "PREFIX", "POINTINTIME"
SHARDS = {"one": 1, "three": 3}
# The aliases of each index. The config gives each its own rule or experiment.
ALIASES = ("ruled", "text", "split", "shadow", "interleave")

_KEYS = (
    *("query", "knn", "retriever", "retrievers", "rank", "rrf", "linear", "hybrid", "queries", "filter", "fusion"),
    *("field", "k", "size", "from", "sort", "_name", "boost", "min_score", "inner_hits", "collapse", "aggs", "pit"),
    *("rescore", "search_pipeline", "sub_searches", "_source", "fields", "weight", "weights", "profile", "explain"),
    *("nested", "bool", "must", "should", "similarity", "num_candidates", "post_filter", "index", "stored_fields"),
)
_JSON = Format(
    tokens=(
        *("NaN", "Infinity", "-Infinity", "1e999", "-1e999", "1e-999", "9" * 5000, "0." + "1" * 900, "01", "+1"),
        *(r'"\ud83e"', r'"fox \udd8a"', r'"\ud83e red"', r'{"\ud83e": {}}', r'"\u0066ox"', r'"\x"'),
        *("[" * depth + "]" * depth for depth in (150, 250, 900, 5000)),
        *('{"a":' * depth + "1" + "}" * depth for depth in (150, 900)),
        *('{"bool":{"must":' * depth + '{"match":{"text":"fox"}}' + "}}" * depth for depth in (12, 110)),
        *('{"rrf":{"retrievers":[' * depth + '{"standard":{}}' + "]}}" * depth for depth in (8, 60)),
    ),
    noise=(
        *(b"/* a comment */", b"// a comment\n", b"/*", b"\xef\xbb\xbf", b"\xff\xfe", b"\xed\xa0\xbe", b"\xc3", b"\0"),
        *(b" ", b"\n", b"\r\n", b"\t", b",", b":", b'"', b"\\", b"{", b"}", b"[", b"]", b"-", b"{}", b"\\ud83e"),
    ),
    keys=_KEYS,
)
_PARAMS: dict[str, Any] = {
    "size": ("0", "3"),
    "from": ("0", "2"),
    "_source": ("false", "true", "text,colour"),
    "_source_excludes": "vec",
    "stored_fields": ("_none_", "*"),
    "docvalue_fields": "price",
    "explain": "true",
    "version": "true",
    "track_total_hits": ("true", "false", "7"),
    "timeout": "20s",
    "sort": ("_score", "_score:desc"),
    "q": ("fox", "colour:red"),
    "preference": ("_local", "_shards:0", "someone"),
    "routing": ("a", "a,b"),
    "search_type": ("dfs_query_then_fetch", "query_then_fetch"),
    "request_cache": "false",
    "allow_partial_search_results": "false",
    "ignore_unavailable": "true",
    "expand_wildcards": "open",
    "include_named_queries_score": "true",
    "batched_reduce_size": "2",
    "search_pipeline": ("_none", "mean"),
}
_LEFT_ALONE = ("typed_keys", "error_trace")  # an engine that is forwarded an odd one hangs up, or never answers
_UNUSUAL = ("source", "format", "scroll", "index", "suggest_field")
_FOR_ANY: dict[str, Any] = {
    "filter_path": ("hits.hits._id,hits.hits._score", "-**._source", "**.to*l,took"),
    "pretty": ("", "true"),
    "typed_keys": "true",
    "rest_total_hits_as_int": "true",
    "human": "true",
    "error_trace": "true",
}


@dataclass(frozen=True)
class Case:
    kind: str
    mutation: str  # "valid" for none
    engine: str
    configured: bool
    path: str  # with its query string
    headers: dict[str, bytes]
    body: bytes


class _Maker:
    def __init__(self, dice: Dice, opensearch: bool, configured: bool, embeds: bool) -> None:
        self.dice, self.opensearch, self.configured, self.embeds = dice, opensearch, configured, embeds

    def words(self) -> str:
        return " ".join(self.dice.sample(WORDS, self.dice.one(1, 1, 2, 3, 6)))

    def vector(self) -> list[float]:
        return [round(self.dice.uniform(-1, 1), 2) for _ in range(2)]

    def filter(self) -> Any:
        return self.dice.one(
            {"term": {"colour": self.dice.choice(COLOURS)}},
            {"terms": {"colour": ["red", "blue"], "_name": "bright"}},
            {"range": {"price": {"gte": self.dice.randrange(110)}}},
            {"bool": {"must_not": {"ids": {"values": ["d1", "d2"]}}}},
            {"nested": {"path": "parts", "query": {"match": {"parts.text": "fox dog"}}}},
        )

    def lexical(self) -> Any:
        dice, words = self.dice, self.words()
        match = {"match": {"text": dice.one(words, {"query": words, **dice.some(0.4, boost=2.0, _name="words")})}}
        chunks = {"path": "parts", "query": {"match": {"parts.text": words}}, **dice.some(0.5, inner_hits={"size": 1})}
        return dice.one(
            *[match] * 4,
            {"multi_match": {"query": words, "fields": ["text^2", "col*"], "type": "most_fields"}},
            {dice.one("query_string", "simple_query_string"): {"query": words, "fields": ["text"]}},
            {"bool": {"must": [match], **dice.some(0.5, filter=self.filter, must_not=self.filter, should=self.filter)}},
            {"bool": {"should": [match, self.filter()], "minimum_should_match": 1}},
            {"dis_max": {"queries": [match, {"match_phrase": {"text": words}}]}},
            {"function_score": {"query": match, "field_value_factor": {"field": "price", "factor": 1.0, "missing": 1}}},
            {"boosting": {"positive": match, "negative": self.filter(), "negative_boost": 0.5}},
            {"constant_score": {"filter": self.filter(), "boost": 1.5}},
            {"nested": chunks},
        )

    def knn(self, section: bool) -> Json:
        dice = self.dice
        spec = {"field": dice.one(*["vec"] * 5, "parts.vec"), "k": dice.one(2, 5, 20), "num_candidates": 30}
        if self.embeds and dice.sometimes(0.4):
            spec["query_vector_builder"] = {"text_embedding": {"model_id": "circle", "model_text": self.words()}}
        else:
            spec["query_vector"] = self.vector()
        spec |= dice.some(0.12, filter=self.filter, similarity=0.9, _name="near", rescore_vector={"oversample": 2})
        return spec | dice.some(
            0.15 * section, boost=0.5, **{"inner_hits": {"size": 1}} if "." in spec["field"] else {}
        )

    def knn_query(self) -> Any:
        dice = self.dice
        spec = {"k": dice.one(2, 5, 20)} | dice.some(
            0.15, filter=self.filter, method_parameters={"ef_search": 30}, boost=2.0
        )
        if self.embeds and dice.sometimes(0.4):
            return {"neural": {"vec": spec | {"query_text": self.words(), "model_id": "circle"}}}
        spec["vector"] = self.vector()
        return dice.one(
            *[{"knn": {"vec": spec}}] * 4,
            {"knn": {"field": "vec", "query_vector": self.vector(), "k": 5, "num_candidates": 20}},
            {"bool": {"must": {"knn": {"vec": spec}}, "filter": self.filter()}},
            {"nested": {"path": "parts", "query": {"knn": {"parts.vec": spec}}, **dice.some(0.5, inner_hits={})}},
            {"knn": {"vec": {"vector": self.vector(), "min_score": 0.8} if self.opensearch else spec}},
        )

    def rescore(self) -> Json:
        return {"window_size": 30, "query": {"rescore_query": self.filter(), "query_weight": 0.7}}

    def retriever(self, legs: int, levels: int) -> Json:
        dice, kind = self.dice, self.dice.one("rrf", "linear")
        spec = dice.some(0.12, filter=self.filter, min_score=0.02, _name="both") | {"rank_window_size": 12}
        standard = {"query": self.lexical()} | dice.some(
            0.08,
            filter=self.filter,
            min_score=0.3,
            _name="leg",
            sort=[{"price": "desc"}],
            collapse={"field": "product"},
        )
        children = [{"standard": standard}, {"knn": self.knn(False)}]
        for _ in range(legs - 2):
            rescorer = {"rescorer": {"retriever": {"standard": {"query": self.lexical()}}, "rescore": self.rescore()}}
            children.append(self.retriever(dice.one(2, 3), levels - 1) if levels and dice.sometimes(0.7) else rescorer)
        normalizer = {"normalizer": ("none", "minmax", "l2_norm")} if kind == "linear" else {}
        weighted = [{"retriever": child, **dice.some(0.7, weight=(0.5, 2.0), **normalizer)} for child in children]
        spec["retrievers"] = weighted if normalizer or dice.sometimes(0.15) else children
        if dice.sometimes(0.06):
            del spec["retrievers"]
            spec |= {"query": self.words(), "fields": ["text^2", "colour"], **dice.some(1, **normalizer)}
        return {kind: spec | dice.some(0.4 * (kind == "rrf"), rank_constant=(1, 20))}

    def search(self, kind: str) -> Json:
        dice, legs = self.dice, 2 if kind == "text" else self.dice.one(2, 2, 3)
        body: Json
        if kind == "retriever":
            body = {"retriever": self.retriever(legs, levels=2)}
            if dice.sometimes(0.12):
                body = {"retriever": {"rescorer": body | {"rescore": self.rescore() | {"window_size": 12}}}}
        elif kind == "hybrid":
            queries = [self.lexical(), self.knn_query(), dice.choice([self.lexical, self.knn_query])()][:legs]
            spec = {"queries": queries} | dice.some(0.8, pagination_depth=(5, 20)) | dice.some(0.1, filter=self.filter)
            query = dice.one(*[{"hybrid": spec}] * 6, {"bool": {"must": [{"hybrid": spec}], "filter": self.filter()}})
            body = {"query": query} | dice.some(0.7, search_pipeline=lambda: settings.pipeline(dice, legs))
            body |= dice.some(0.12, rescore=self.rescore)
        else:
            body = {"query": self.lexical()}
            if kind != "text":
                body["knn"] = self.knn(True) if legs == 2 else [self.knn(True), self.knn(True)]
            if kind == "rank":
                body["rank"] = {"rrf": dice.some(0.5, rank_constant=20, rank_window_size=15)}
                body |= {"sub_searches": [{"query": body.pop("query")}]} if dice.sometimes(0.2) else {}
        if dice.sometimes(0.8 if kind == "sum" else 0.45):
            body["fusion"] = self.name() if dice.sometimes(0.2) else settings.profile(dice, legs, self.configured)
        return body | self.features()

    def name(self) -> Any:
        return self.dice.one("auto", "rrf", "combsum", "combmnz", "compat", *["careful", "gentle"] * self.configured)

    def features(self) -> Json:
        dice = self.dice
        best = {"terms": {"field": "colour", "size": 3}, "aggs": {"best": {"top_hits": {"size": 1}}}}
        common = dice.some(0.3, size=(0, 1, 5, 10)) | dice.some(0.15, **{"from": (1, 4, 40)})
        common |= dice.some(
            0.1,
            aggs=({"colours": {"terms": {"field": "colour"}}, "mean": {"avg": {"field": "price"}}}, {"colours": best}),
            post_filter=self.filter,
            collapse=({"field": "product"}, {"field": "price", "inner_hits": {"name": "others", "size": 2}}),
            highlight={"fields": {"text": {}}, "pre_tags": ["<b>"], "post_tags": ["</b>"]},
            _source=(False, ["text", "price"], "colour", {"includes": ["t*", "parts.text"], "excludes": ["vec"]}),
            track_total_hits=(True, False, 7),
        )
        rare = dice.some(0.006, search_after=[1.0], terminate_after=5, slice={"id": 0, "max": 2}, ext={})
        return (common | rare) | dice.some(
            0.035,
            sort=("_score", [{"_score": {"order": "desc"}}], ["_score"], [{"price": "asc"}]),
            min_score=(0.01, 0.4),
            explain=True,
            profile=True,
            version=True,
            seq_no_primary_term=True,
            fields=["colour", {"field": "pri*"}],
            docvalue_fields=["price", {"field": "product"}],
            stored_fields=("_none_", ["*"]),
            indices_boost=[{f"{PREFIX}-one*": 2}],
            suggest={"spelling": {"text": "foxx", "term": {"field": "text"}}},
            timeout="20s",
            stats=["fuzz"],
            **{} if self.opensearch else {"runtime_mappings": {"cost": {"type": "long"}}},
        )


def _dumped(dice: Dice, value: Any) -> bytes:
    return _JSON.written(json.dumps(value, ensure_ascii=dice.sometimes(0.5))).encode()


def _conflicts(stated: Json) -> bool:
    """Whether it has features that do not go together, for which OpenSearch itself gives a 500."""
    keys = stated.keys()
    hidden = stated.get("stored_fields") == "_none_" and keys & {"_source", "_source_excludes", "fields"}
    return bool(hidden or keys & {"slice", "search_after"} or keys >= {"collapse", "rescore"})


def search_case(seed: int, number: int) -> Case:
    dice = Dice(f"search {seed} {number}")
    engine, configured = dice.one("opensearch", "elasticsearch"), dice.sometimes(0.65)
    kind = dice.one(*["retriever", "hybrid", "sum"] * 3, "rank", "msearch", *["text"] * configured)
    alias = dice.one("", "", "", "text", *ALIASES) if kind != "text" else dice.one("text", "text", *ALIASES[1:])
    index = f"{PREFIX}-{dice.choice(list(SHARDS))}{alias and '-'}{alias}"
    index = dice.one(*[index] * 12, f"{PREFIX}-one,{PREFIX}-three", f"{PREFIX}-thre*e")
    pit = {"id": f"{PIT}{dice.choice(list(SHARDS))}", "keep_alive": "2h"}
    index = "" if kind != "msearch" and dice.sometimes(0.04) else index
    maker = _Maker(dice, engine == "opensearch", configured, configured and index.endswith(ALIASES[1:]))
    params = dice.some(0.03, fusion=maker.name, **_FOR_ANY)
    params |= dice.some(0.02, fusion=lambda: json.dumps(settings.profile(dice, 2, configured)))
    headers = dice.some(0.06, **{"x-esfusion-profile": maker.name}) | dice.some(0.7, **{"x-esfusion-key": maker.words})
    if kind == "msearch":
        lines = []
        for _ in range(dice.randint(1, 3)):
            header = dice.some(0.25, index=(index, [index]), fusion=maker.name, preference="someone", routing="a")
            header |= dice.some(0.1, search_type="dfs_query_then_fetch", requestCache=False, ignore_unavailable=True)
            lines += [header, maker.search(dice.one("retriever", "hybrid", "sum", "rank", "text"))]
    else:
        lines = [maker.search(kind)]
        params |= dice.some(0.012, **_PARAMS)
        lines[0] |= {} if index else {"pit": pit}

    mutation = dice.one(*["valid"] * 2, *["values"] * 5, *["structure"] * 9, "bytes", "bytes", "url", "url")
    if mutation == "valid" and any(_conflicts(line | params) for line in lines):
        mutation = "conflict"
    if mutation == "values":
        _JSON.stretch(dice, lines)
    for _ in range(dice.one(1, 1, 1, 2, 3) if mutation == "structure" else 0):
        at = dice.randrange(len(lines))
        lines[at] = _JSON.mutate(dice, lines[at])
    body = b"".join(_dumped(dice, line) + b"\n" for line in lines)
    if mutation == "url":
        odd = dice.one(*TEXTS, "\udc80", '{"method": "\\ud83e"}', '{"a":' * 2000, "2147483647", "yaml")
        if dice.sometimes(0.15):
            headers[dice.one("x-esfusion-profile", "x-esfusion-key")] = odd.replace("\0", "").replace("\n", "").strip()
        else:
            names = [*params, *_PARAMS, *_FOR_ANY, *["fusion"] * 4, *_UNUSUAL]
            params[dice.choice([name for name in names if name not in _LEFT_ALONE])] = odd
    if mutation == "bytes":
        body = _JSON.damage(dice, body)
    headers["content-type"] = NDJSON if kind == "msearch" else JSON
    if mutation == "bytes" and dice.sometimes(0.15):
        headers["content-encoding"], body = "gzip", gzip.compress(body, mtime=0)
        body = _JSON.damage(dice, body) if dice.sometimes(0.7) else body
    path = f"{index and '/'}{index}/{'_msearch' if kind == 'msearch' else '_search'}"
    path += f"?{urlencode(params, errors='surrogateescape')}" if params else ""
    sent = {name: value.encode(errors="surrogateescape") for name, value in headers.items()}
    return Case(kind, mutation, engine, configured, path, sent, body)
