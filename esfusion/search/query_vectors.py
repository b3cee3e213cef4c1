"""Query vectors from the rule's embedder, for legs that bring only their text."""

import hashlib
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence

from msgspec import Raw

from esfusion.config.settings import TextRule
from esfusion.engines.memory import Fact, Facts, Memory
from esfusion.errors import EsfusionError
from esfusion.search.index_info import require_right_to_search
from esfusion.wire import Embed, Plan, Refused, Reply, VectorOf, dumps, loads

# Each caller has its own, so that a quick answer tells nobody what others have searched for.
_VECTOR = Fact[Raw]("query vector", 3600.0, of_target=False)  # as JSON, which is a third of a list's size
_memory = Memory(most=1024)


class QueryVectors:
    """The vectors of one search's texts. They stay JSON, which `dumps` writes in the place of each `VectorOf`."""

    def __init__(
        self,
        rule: TextRule | None = None,
        headers: Mapping[str, str] | None = None,
        texts: Iterable[str] = (),
        only_cached: bool = False,
    ) -> None:
        self._rule, self._cache, self._texts = rule, _memory.of(headers or {}), list(dict.fromkeys(texts))
        self.made = {text: vector for text in self._texts if (vector := self._cache.get(_VECTOR, self._key(text)))}
        self._texts = list(self.made) if only_cached else self._texts
        self.failure: Reply | None = None  # of the embedder

    @property
    def pending(self) -> list[str]:
        return [text for text in self._texts if text not in self.made]

    def of(self, text: str) -> list[float] | None:
        return loads(self.made[text]) if text in self.made else None

    def numbers_of(self, given: Sequence[float] | VectorOf | None) -> Sequence[float] | None:
        """Returns a leg's vector, whether it brought that or the embedder has made it by now."""
        return self.of(given.text) if isinstance(given, VectorOf) else given

    def check_access(self, facts: Facts, params: Mapping[str, str]) -> Plan[None]:
        """Checks that the caller may search, before a vector costs money."""
        if self._rule and self.pending and not self._rule.embedder.is_local:
            yield from require_right_to_search(facts, params)

    def make(self) -> Plan[None]:
        """Asks the embedder for the pending vectors, unless it has failed before."""
        if self._rule and not self.failure and (texts := self.pending):
            replies = yield [Embed(self._rule.embedder, [text], "query") for text in texts]
            for text, reply in zip(texts, replies, strict=True):
                if reply.ok:
                    self.made[text] = reply.body[0].copy()  # a view would keep the whole reply in memory
                    self._cache.put(_VECTOR, self.made[text], self._key(text))
                else:
                    self.failure = reply

    def require(self) -> Plan[None]:
        yield from self.make()
        if self.failure:
            raise Refused(self.failure)

    def misfit_in(self, error: EsfusionError | Refused) -> "Misfit | None":
        """Returns a clearer error if the cluster refused the vectors' length."""
        if not (self._rule and self.made and isinstance(error, Refused)):
            return None
        reason, dimensions = error.reply.cause["reason"], len(loads(next(iter(self.made.values()))))
        if not re.search(rf"dimensions?:? \[?{dimensions}\b", reason):  # the word alone may be a field's name
            return None
        problem = f"makes vectors of {dimensions} dimensions, which the index's mapping does not take"
        fix = f"Use the model that made its vectors. The cluster said: {reason}"
        return Misfit(f"embedder [{self._rule.embedder.name}] {problem}. {fix}")

    def _key(self, text: str) -> Hashable:
        return self._rule and self._rule.embedder, hashlib.blake2b(dumps(text), digest_size=16).digest()


class Misfit(EsfusionError):
    """The embedder's vectors are not as long as the index's."""
