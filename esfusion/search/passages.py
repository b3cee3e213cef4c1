"""The passages of a search's hits: for the caller as `_passages`, and for a reranker to read."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from esfusion.config.settings import TextRule
from esfusion.engines.identify import engine_of
from esfusion.engines.knn import is_elastic
from esfusion.engines.mappings import INDEX_OPTIONS
from esfusion.engines.memory import Facts
from esfusion.syntax.queries import all_of, any_of, clause, find
from esfusion.syntax.tree import HybridSearch, legs_of
from esfusion.syntax.words import words_of
from esfusion.vectors import paths
from esfusion.wire import Json, Plan, Request, dumps, path_to

_AT_ONCE = 25  # documents, each with all its vectors


class Question(NamedTuple):
    """What a search asks of passages."""

    rule: TextRule
    text: str
    vector: list[float] | None

    @classmethod
    def of(cls, rule: TextRule, search: HybridSearch) -> "Question":
        queries = [leg.query for leg in legs_of(search.root)]
        words, vector = words_of(*queries), None
        for spec in (each for query in queries for each in find(query, "knn")):
            field, settings = (spec["field"], spec) if is_elastic(spec) else clause(spec)
            given = settings.get("query_vector", settings.get("vector"))
            # One that the embedder could not make is still a placeholder.
            if (
                field == rule.vector_field
                and isinstance(given, list)
                and all(isinstance(x, int | float) for x in given)
            ):
                vector = given
        return cls(rule, words.text if words else "", vector)

    @classmethod
    def of_query(cls, rule: TextRule, query: Any) -> "Question":
        words = words_of(query)
        return cls(rule, words.text if words else "", None)

    def best_in(self, source: Any) -> list[Json]:
        from esfusion.vectors.best_passages import best_passages  # which loads NumPy

        return best_passages(self.rule, paths.as_object(source) or {}, self.text, self.vector)

    def text_for_reranker(self, source: Any) -> str:
        return "\n".join(passage["text"] for passage in self.best_in(source))


def with_passages(
    question: Question, hits: list[Json], facts: Facts, params: Mapping[str, str], pit: Any
) -> Plan[list[Json]]:
    """Returns the hits with `_passages`. They must have their `_seq_no`.

    By now an id may stand for a document that the search's filters exclude. So only the very version that was found is
    read, and a hit that has changed gets the passages of what it shows itself.
    """
    options = {
        key: params[key] for key in (*INDEX_OPTIONS, "routing", "preference", "search_pipeline") if key in params
    }
    done, source = [], (yield from engine_of(facts)).whole_source({})
    for start in range(0, len(hits), _AT_ONCE):
        part, ids = hits[start : start + _AT_ONCE], defaultdict(list)
        for hit in part:
            ids[hit.get("_index", "")].append(hit.get("_id", ""))
        query = any_of([all_of({"term": {"_index": index}}, {"ids": {"values": own}}) for index, own in ids.items()])
        body = {"query": query, "size": 2 * len(part), "seq_no_primary_term": True, "_source": source}
        body |= {"pit": pit} if pit else {}
        (reply,) = yield [
            Request("POST", path_to("" if pit else facts.target, "_search"), options, dumps(body), "exact")
        ]
        sources = {_version(each): each.get("_source") for each in (reply.body["hits"]["hits"] if reply.ok else ())}
        done += [hit | {"_passages": question.best_in(sources.get(_version(hit), hit.get("_source")))} for hit in part]
    return done


def _version(hit: Json) -> tuple[Any, ...]:
    return tuple(hit.get(key) for key in ("_index", "_id", "_seq_no", "_primary_term"))
