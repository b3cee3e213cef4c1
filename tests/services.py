"""Stand-ins for services and versions that cannot run here, each written from that service's source or docs.

A service is a tap's `before`. It changes each search on its way to a real engine, and the answer on its way back.
"""

import base64
import gzip
import json
import struct
from fnmatch import fnmatchcase

from tests.entries import Failed, http

SOURCE_PARAMS = ("_source", "_source_includes", "_source_excludes", "_source_exclude_vectors")


def bad_request(reason):
    cause = {"type": "illegal_argument_exception", "reason": reason}
    return Failed(400, {"error": {"root_cause": [cause], **cause}, "status": 400})


def all_shards_failed(reason):
    cause = {"type": "query_shard_exception", "reason": f"failed to create query: {reason}"}
    failure = {"shard": 0, "reason": cause | {"caused_by": {"type": "illegal_argument_exception", "reason": reason}}}
    error = {"type": "search_phase_execution_exception", "reason": "all shards failed", "phase": "query"}
    return Failed(400, {"error": {"root_cause": [cause], **error, "failed_shards": [failure]}, "status": 400})


def replaced(value, change):
    """A copy in which `change` has replaced objects at any depth, innermost first."""
    if isinstance(value, list):
        return [replaced(each, change) for each in value]
    if isinstance(value, dict):
        return change({key: replaced(each, change) for key, each in value.items()})
    return value


def source_filter(body):
    """A body's `_source` as an object, or None if the search wants no source."""
    source = body.get("_source", "stored_fields" not in body)
    if isinstance(source, bool):
        return {} if source else None
    return source if isinstance(source, dict) else {"includes": listed(source)}


def listed(value):
    return value if isinstance(value, list) else [value]


def hits_of(response):
    return response.get("hits", {}).get("hits", [])


class Service:
    """The engine as it is. `refused` holds the errors that the service gave in the engine's place."""

    def __init__(self, engine):
        self.engine, self.refused = engine, []

    def version(self):
        """Returns the `version` of `GET /`, or None to leave that to the engine."""

    def check(self, path, options):
        """May refuse a whole request for its URL parameters, or for a header line of `_msearch`."""

    def read_url(self, params, body):
        """Moves what it knows of a `_search`'s URL into the body."""

    def rewrite(self, body):
        """Returns the search to run, or refuses it."""
        return body

    def edit(self, body, response):
        """Edits the answer to a search."""

    def describe(self, endpoint, answer):
        """Edits the answer to `_mapping` or `_field_caps`."""

    def __call__(self, seen):
        data = gzip.decompress(seen.body) if seen.headers.get("content-encoding") == "gzip" else seen.body
        endpoint = seen.path.rpartition("/")[2]
        try:
            if endpoint == "_search":
                return 200, self._search(seen.path, dict(seen.params), json.loads(data or b"{}"))
            if endpoint == "_msearch":
                return 200, self._msearch(seen.path, seen.params, [json.loads(line) for line in data.splitlines()])
            if endpoint in ("_mapping", "_field_caps"):
                answer = http(self.engine.url, seen.method, seen.path, data or None, seen.params)
                self.describe(endpoint, answer)
                return 200, answer
            if seen.path == "/" and (version := self.version()):
                return 200, {"version": version}
        except Failed as failure:
            return failure.status, failure.body
        return None

    def _noting(self, step, *arguments):
        try:
            return step(*arguments)
        except Failed as failure:
            self.refused.append(failure.body)
            raise

    def _search(self, path, params, body):
        self._noting(self.check, path, params)
        self.read_url(params, body)
        response = http(self.engine.url, "POST", path, self._noting(self.rewrite, body), params)
        self.edit(body, response)
        return response

    def _msearch(self, path, params, lines):
        for options in (params, *lines[::2]):
            self._noting(self.check, path, options)
        responses = []
        for header, body in zip(lines[::2], lines[1::2], strict=True):
            try:
                sent = self._noting(self.rewrite, body)
            except Failed as failure:
                responses.append(failure.body)
                continue
            (response,) = http(self.engine.url, "POST", path, [header, sent], params)["responses"]
            if "error" not in response:
                self.edit(body, response)
            responses.append(response)
        return {"took": 1, "responses": responses}


class OpenSearchServerless(Service):
    """Has no root endpoint, and counts no shards."""

    def version(self):
        raise Failed(404, {})

    def edit(self, body, response):
        response["_shards"] = {"total": 0, "successful": 0, "skipped": 0, "failed": 0}


class ElasticsearchServerless(Service):
    """Always says that it is 8.11.0."""

    def version(self):
        return {"number": "8.11.0", "build_flavor": "serverless", "build_hash": "00000000"}


class NoPreference(ElasticsearchServerless):
    """Refuses `preference`. Elastic documents no such error, so its words are a guess."""

    def check(self, path, options):
        if "preference" in options:
            raise bad_request(
                f"Parameter validation failed for [{path}]: The http parameter [preference] "
                f"(with value [{options['preference']}]) is not permitted when running in serverless mode"
            )


class CompatibilityMode(Service):
    """OpenSearch with `compatibility.override_main_response_version`."""

    def version(self):
        return {"number": "7.10.2", "lucene_version": "9.12.1"}


class SemanticText(Service):
    """`meaning` is a dense `semantic_text` field. Its vectors are in `vec`, and any text is at the origin."""

    def describe(self, endpoint, answer):
        for index in answer.values() if endpoint == "_mapping" else ():  # `_field_caps` calls it text
            model = {"task_type": "text_embedding", "dimensions": 2, "similarity": "l2_norm"}
            index["mappings"]["properties"]["meaning"] = {"type": "semantic_text", "model_settings": model}

    def rewrite(self, body):
        k = max(int(body.get("size", 10)), 10)

        def change(query):
            if query.get("semantic", {}).get("field") == "meaning" or "meaning" in query.get("match", {}):
                return {"knn": {"field": "vec", "query_vector": [0, 0], "k": k, "num_candidates": max(k, 300)}}
            return query

        return replaced(body, change)


class SparseSemanticField(Service):
    """`meaning` is a `semantic` field with a sparse model, whose tokens are its words."""

    DENSE_ONLY = ("filter", "k", "max_distance", "min_score", "expand_nested_docs", "method_parameters", "rescore")
    EMBEDDING = "meaning_semantic_info.embedding"  # the index maps it as a float

    def describe(self, endpoint, answer):
        if endpoint == "_mapping":
            for index in answer.values():
                fields = index["mappings"]["properties"]
                fields["meaning"] = {"type": "semantic", "model_id": "sparse", "raw_field_type": "text"}
                fields["meaning_semantic_info"]["properties"]["embedding"] = {"type": "rank_features"}
        elif self.EMBEDDING in answer["fields"]:
            abilities = {"type": "rank_features", "searchable": False, "aggregatable": False}
            answer["fields"][self.EMBEDDING] = {"rank_features": abilities}

    def rewrite(self, body):
        def change(query):
            if not (settings := query.get("neural", {}).get("meaning")):
                return query
            if dense := [key for key in self.DENSE_ONLY if key in settings]:
                raise bad_request(
                    "Failed to build the NeuralQueryBuilder: Target field is a semantic field using a sparse model. "
                    f"[{', '.join(dense)}] are not supported since they are for the dense model."
                )
            common = {key: settings[key] for key in ("boost", "_name") if key in settings}
            return {"match": {"meaning": {"query": settings["query_text"], **common}}}

        return replaced(body, change)


class DocumentSecurity(Service):
    """OpenSearch's document-level security: each role's query that a document matches adds 1 to its score.

    With a `boost` of 0 it hides the same documents and leaves the scores alone.
    """

    def __init__(self, engine, roles, boost=1):
        super().__init__(engine)
        self.allowed = [{"constant_score": {"filter": role, "boost": boost}} for role in roles]

    def rewrite(self, body):
        query = body.get("query", {"match_all": {}})
        return body | {"query": {"bool": {"must": query, "should": self.allowed, "minimum_should_match": 1}}}


class Nmslib(Service):
    """`vec` uses an engine that takes no filter."""

    def rewrite(self, body):
        def check(query):
            if "filter" in (query.get("knn") or {}).get("vec", {}):
                raise all_shards_failed("Engine [NMSLIB] does not support filters")
            return query

        return replaced(body, check)


class FaissIvf(Service):
    """`vec` uses a method that takes no `ef_search`."""

    def rewrite(self, body):
        def check(settings):
            if "ef_search" in settings.get("method_parameters", {}):
                raise all_shards_failed(
                    "Parameters not valid for [FAISS]:[ivf]:[k] combination: "
                    "[Validation Failed: 1: Unknown parameter 'ef_search' found;]"
                )
            return settings

        return replaced(body, check)


class Elasticsearch92(Service):
    """Leaves vectors out of `_source` unless asked, and takes `_source_exclude_vectors` in a `_search`'s URL."""

    def version(self):
        return {"number": "9.2.0", "build_flavor": "default"}

    def read_url(self, params, body):
        given = {key: params.pop(key) for key in SOURCE_PARAMS if key in params}
        if not given:
            return
        source = {
            key: given[f"_source_{key}"].split(",") for key in ("includes", "excludes") if f"_source_{key}" in given
        }
        if given.get("_source", "true") not in ("true", "false"):
            source.setdefault("includes", given["_source"].split(","))
        if "_source_exclude_vectors" in given:
            source["exclude_vectors"] = given["_source_exclude_vectors"] != "false"
        body["_source"] = False if given.get("_source") == "false" else source

    def rewrite(self, body):
        source = source_filter(body)
        return body if source is None else body | {"_source": {"exclude_vectors": True} | source}


def encoded(vector, byte_order):
    return base64.b64encode(struct.pack(f"{byte_order}{len(vector)}f", *vector)).decode()


def encode_sources(response, byte_order):
    for hit in hits_of(response):
        if "vec" in hit.get("_source", {}):
            hit["_source"]["vec"] = encoded(hit["_source"]["vec"], byte_order)


class ElasticsearchBase64(Service):
    """9.3, on an index that keeps `vec` in `_source` as it was sent: Base64 of big-endian floats."""

    def version(self):
        return {"number": "9.3.0", "build_flavor": "default"}

    def edit(self, body, response):
        encode_sources(response, ">")


class OpenSearch37(Service):
    """Gives `vec` in `docvalue_fields`: as Base64 of little-endian floats, unless the format is `array`."""

    def __init__(self, engine, docs):
        super().__init__(engine)
        self.vectors = [doc["vec"] for doc in docs]  # by sequence number, on one shard

    def version(self):
        return {"number": "3.7.0", "distribution": "opensearch"}

    @staticmethod
    def _asked(body):
        return [each if isinstance(each, dict) else {"field": each} for each in body.get("docvalue_fields", [])]

    def rewrite(self, body):
        others = [each for each in self._asked(body) if each["field"] != "vec"]
        return body if others == self._asked(body) else body | {"docvalue_fields": others, "seq_no_primary_term": True}

    def edit(self, body, response):
        for asked in self._asked(body):
            for hit in hits_of(response) if asked["field"] == "vec" else ():
                vector = self.vectors[hit["_seq_no"]]
                value = vector if asked.get("format") == "array" else encoded(vector, "<")
                hit.setdefault("fields", {})["vec"] = [value]


class DefaultExcludes(OpenSearch37):
    """The k-NN plugin's `knn_default_excludes`: `vec` is left out unless `_source` is plainly true or includes it."""

    def rewrite(self, body):
        body, source = super().rewrite(body), source_filter(body)
        if source is None or ("_source" in body and not any(source.values())):
            return body
        if any(fnmatchcase("vec", pattern) for pattern in listed(source.get("includes", []))):
            return body
        return body | {"_source": source | {"excludes": [*listed(source.get("excludes", [])), "vec"]}}


class OpenSearchBase64(OpenSearch37):
    """3.9, on an index that keeps `vec` in `_source` as it was sent: Base64 of little-endian floats."""

    def version(self):
        return {"number": "3.9.0", "distribution": "opensearch"}

    def edit(self, body, response):
        super().edit(body, response)
        encode_sources(response, "<")
