"""Query vectors from the rule's embedder, for legs that bring only their text."""

import hashlib
import re
from collections.abc import Hashable, Mapping
from typing import Any

from esfusion.config.limits import Limits
from esfusion.config.models import EmbedderSpec
from esfusion.config.settings import TextRule
from esfusion.engines.identify import probe_search, reached_an_index
from esfusion.engines.mappings import INDEX_OPTIONS
from esfusion.engines.memory import Fact, Facts, Memory
from esfusion.errors import EsfusionError
from esfusion.syntax.queries import clause
from esfusion.vectors.kept import require_own_model
from esfusion.wire import Embed, Json, Plan, Refused, Reply, ask, dumps, loads

MAY_ASK_FOR_A_VECTOR = re.compile(rb'"(query_vector_builder|neural)"')
_MOST_TEXTS = 16  # in one search
_MARK = "esfusion:vector"
_QUERIES = ("query", "knn", "retriever", "sub_searches", "rescore")
# Each caller has its own, so that a quick answer tells nobody what others have searched for.
_VECTOR = Fact[bytes]("query vector", 3600.0, of_target=False)  # as JSON, which is a third of a list's size
_memory = Memory(most=1024)


class QueryVectors:
    """One search's query vectors. Each stands in its body as a list that is filled later, so other legs can start."""

    def __init__(self, rule: TextRule, headers: Mapping[str, str], limits: Limits) -> None:
        self._rule, self._limits, self._known = rule, limits, _memory.of(headers)
        self._wanted: dict[str, list[Any]] = {}
        self._cached: dict[str, bytes] = {}
        self._failure: Reply | None = None
        self._dimensions = self._places = 0
        self._were_refused = False

    @property
    def are_to_blame(self) -> bool:
        """Whether the embedder failed, or the cluster refused what it made."""
        return self._failure is not None or self._were_refused

    @property
    def embedder(self) -> EmbedderSpec:
        return self._rule.embedder

    def are_pending(self) -> bool:
        """Tells whether the embedder has yet to make a vector, after filling in those that were cached."""
        while self._cached:
            text, vector = self._cached.popitem()
            self._set(text, loads(vector))
        return bool(self._wanted)

    def put_into(self, body: Json) -> Json:
        """Returns a copy of the body, with a vector wherever it asks for one from the rule's model."""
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
        """Returns the list that will hold this text's vector."""
        if text not in self._wanted and len(self._wanted) >= _MOST_TEXTS:
            raise EsfusionError(f"a search may ask for the vectors of at most {_MOST_TEXTS} texts")
        self._places += 1  # a vector takes far more room than the words that ask for it
        self._limits.check("legs", "the number of clauses that ask for a vector", self._places)
        return self._wanted.setdefault(text, [_MARK, text])

    @staticmethod
    def are_in(body: Json) -> bool:
        return _MARK.encode() in dumps(body)

    def _key(self, text: str) -> Hashable:
        return self._rule.embedder, hashlib.blake2b(dumps(text), digest_size=16).digest()

    def _look_in_cache(self) -> None:
        self._cached = {text: vector for text in self._wanted if (vector := self._known.get(_VECTOR, self._key(text)))}

    def fill_from_cache(self) -> None:
        """Fills in the vectors that this caller has had made before, and leaves the others as placeholders."""
        self._look_in_cache()
        self.are_pending()

    def permit(self, facts: Facts, params: Mapping[str, str]) -> Plan[None]:
        """Checks that the index holds this model's vectors, and that the caller may search before it costs money."""
        if self._wanted and self._rule.fields:
            yield from require_own_model(facts, params, self._rule)
        self._look_in_cache()
        if len(self._cached) < len(self._wanted) and not self._rule.embedder.is_local:
            options = {key: params[key] for key in (*INDEX_OPTIONS, "rest_total_hits_as_int") if key in params}
            reply = yield from ask(probe_search(facts.target, options))
            if not reached_an_index(reply):
                raise NothingToSearch(reply)

    def _set(self, text: str, vector: list[float]) -> None:
        self._wanted.pop(text)[:], self._dimensions = vector, len(vector)

    def fill(self) -> Plan[Reply | None]:
        """Asks the embedder, but only once. Returns its failure, if any."""
        texts = list(self._wanted) if self.are_pending() and not self._failure else []
        replies = (yield [Embed(self._rule.embedder, [text], "query") for text in texts]) if texts else []
        for text, reply in zip(texts, replies, strict=True):
            if reply.ok:
                self._known.put(_VECTOR, bytes(reply.body[0]), self._key(text))
                self._set(text, loads(reply.body[0]))
            else:
                self._failure = reply
        return self._failure

    def require(self) -> Plan[None]:
        if failure := (yield from self.fill()):
            raise Refused(failure)

    def clarify(self, error: EsfusionError | Refused) -> EsfusionError | None:
        """Returns a clearer error if the cluster refused the vectors' length."""
        reason = error.reply.cause["reason"] if self._dimensions and isinstance(error, Refused) else ""
        if not re.search(rf"dimensions?:? \[?{self._dimensions}\b", reason):  # the word alone may be a field's name
            return None
        self._were_refused = True
        return EsfusionError(
            f"embedder [{self._rule.embedder.name}] makes vectors of {self._dimensions} dimensions, which the "
            f"index's mapping does not take. Use the model that made its vectors. The cluster said: {reason}"
        )


class NothingToSearch(EsfusionError):
    def __init__(self, empty: Reply) -> None:
        super().__init__("no index that this caller may search matches", status=404, kind="index_not_found_exception")
        self.empty = empty  # the cluster's answer to any search of no index
