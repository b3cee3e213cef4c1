"""Query vectors from the rule's embedder, for legs that bring only their text."""

import hashlib
import re
from collections.abc import Hashable
from typing import Any

from esfusion.config.settings import TextRule
from esfusion.engines.identify import probe_search, reached_an_index
from esfusion.engines.knn import reads_chunks
from esfusion.engines.mappings import INDEX_OPTIONS, indices_lacking, parents_of
from esfusion.engines.memory import SHORT, Fact, Memory
from esfusion.errors import EsfusionError, Unsupported
from esfusion.routing.call import Call
from esfusion.syntax.queries import clause
from esfusion.wire import Json, ModelCall, Plan, Refused, Reply, ask, dumps, loads

MAY_ASK_FOR_A_VECTOR = re.compile(rb'"(query_vector_builder|neural)"')
_MOST_TEXTS = 16  # in one search
_MARK = "esfusion:vector"
_QUERIES = ("query", "knn", "retriever", "sub_searches", "rescore")
_HAS_VECTORS = Fact[bool]("has vector field", SHORT, is_hint=True)
# Each caller has its own, so that a quick answer tells nobody what others have searched for.
_VECTOR = Fact[bytes]("query vector", 3600.0, of_target=False)  # as JSON, which is a third of a list's size
_memory = Memory(most=1024)


class Vectors:
    """One search's query vectors. Each stands in its body as a list that is filled later, so other legs can start."""

    def __init__(self, call: Call, rule: TextRule) -> None:
        self._call, self._rule = call, rule
        self._known = _memory.of(call.headers)
        self._wanted: dict[str, list[Any]] = {}
        self._cached: dict[str, bytes] = {}
        self._failure: Reply | None = None
        self._dimensions = self._places = 0

    def __bool__(self) -> bool:
        """Whether a vector is still to come."""
        return bool(self._wanted)

    def put_into(self, body: Json) -> Json:
        """A copy of the body, with a vector wherever it asks for one from the rule's model."""
        return body | {key: self._walk(body[key]) for key in _QUERIES if key in body}

    def _walk(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._walk(each) for each in value]
        if not isinstance(value, dict):
            return value
        value = {key: self._walk(each) for key, each in value.items()}
        kind, builder = clause(value.get("query_vector_builder"))
        if kind == "text_embedding" and "query_vector" not in value and self._is_ours(builder, "model_text"):
            del value["query_vector_builder"]
            value["query_vector"] = self.of(builder["model_text"])
        field, neural = clause(value.get("neural"))
        if len(value) == 1 and "query_image" not in neural and self._is_ours(neural, "query_text"):
            rest = {key: each for key, each in neural.items() if key not in ("model_id", "query_text")}
            default = {} if rest.keys() & {"min_score", "max_distance"} else {"k": 10}
            return {"knn": {field: default | rest | {"vector": self.of(neural["query_text"])}}}
        return value

    def _is_ours(self, spec: Json, text: str) -> bool:
        return spec.get("model_id") in self._rule.model_ids and isinstance(spec.get(text), str)

    def of(self, text: str) -> list[Any]:
        if text not in self._wanted and len(self._wanted) >= _MOST_TEXTS:
            raise EsfusionError(f"a search may ask for the vectors of at most {_MOST_TEXTS} texts")
        self._places += 1  # a vector takes far more room than the words that ask for it
        self._call.config.limits.check("legs", "the number of clauses that ask for a vector", self._places)
        return self._wanted.setdefault(text, [_MARK, text])

    @staticmethod
    def are_in(body: Json) -> bool:
        return _MARK.encode() in dumps(body)

    def _key(self, text: str) -> Hashable:
        return self._rule.embedder, hashlib.blake2b(dumps(text), digest_size=16).digest()

    def permit(self) -> Plan[None]:
        """Before a service or a function may cost money, the cluster must agree that this caller may search."""
        call = self._call
        self._cached = {text: vector for text in self._wanted if (vector := self._known.get(_VECTOR, self._key(text)))}
        if len(self._cached) < len(self._wanted) and not self._rule.embedder.is_local:
            options = {
                key: call.params[key] for key in (*INDEX_OPTIONS, "rest_total_hits_as_int") if key in call.params
            }
            reply = yield from ask(probe_search(call.target, options))
            if not reached_an_index(reply):
                raise NothingToSearch(reply)

    def take_cached(self) -> None:
        while self._cached:
            text, vector = self._cached.popitem()
            self._set(text, loads(vector))

    def _set(self, text: str, vector: list[float]) -> None:
        self._wanted.pop(text)[:], self._dimensions = vector, len(vector)

    def fill(self) -> Plan[Reply | None]:
        """Returns the embedder's failure, if any. It is asked only once."""
        self.take_cached()
        texts = [] if self._failure else list(self._wanted)
        replies = (yield [ModelCall(self._rule.embedder, text, [text]) for text in texts]) if texts else []
        for text, reply in zip(texts, replies, strict=True):
            if reply.ok:
                self._known.put(_VECTOR, dumps(reply.body), self._key(text))
                self._set(text, reply.body)
            else:
                self._failure = reply
        return self._failure

    def require(self) -> Plan[None]:
        if failure := (yield from self.fill()):
            raise Refused(failure)

    def explain(self, error: Exception) -> None:
        """Raises a clearer error if the cluster refused the vectors' length."""
        reason = error.reply.cause["reason"] if self._dimensions and isinstance(error, Refused) else ""
        if re.search(rf"dimensions?:? \[?{self._dimensions}\b", reason):  # the word alone may be a field's name
            raise EsfusionError(
                f"embedder [{self._rule.embedder.name}] makes vectors of {self._dimensions} dimensions, which the "
                f"index's mapping does not take. Use the model that made its vectors. The cluster said: {reason}"
            )


class NothingToSearch(EsfusionError):
    def __init__(self, empty: Reply) -> None:
        super().__init__("no index that this caller may search matches", status=404, kind="index_not_found_exception")
        self.empty = empty  # the cluster's answer to any search of no index


def embedded(call: Call, rule: TextRule, text: str) -> Plan[list[float]]:
    vectors = Vectors(call, rule)
    vector = vectors.of(text)
    yield from vectors.permit()
    yield from vectors.require()
    return vector


def require_fit(call: Call, rule: TextRule, knn: Json) -> Plan[None]:
    """Raises Unsupported unless the target can run the `knn` section that a text search gained."""
    name = rule.vector_field
    if reads_chunks(knn.get("filter"), parents_of(name)):
        raise Unsupported("filter", f"beside the vectors of [{name}], it must be inside a `nested` query")
    if call.facts.get(_HAS_VECTORS, name):
        return
    lacking, indices = yield from indices_lacking(call.target, call.params, name)
    if indices and len(lacking) == len(indices):
        raise EsfusionError(f"the rule's vector_field [{name}] is not a vector field of [{', '.join(indices[:3])}]")
    if lacking:
        raise Unsupported("vector_field", f"the index [{lacking[0]}] has no vector field [{name}]")
    if indices:
        call.facts.put(_HAS_VECTORS, True, name)
