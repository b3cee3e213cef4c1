"""Finds what share of documents has a fresh vector, for `doctor` and the metrics."""

from dataclasses import dataclass

from esfusion.config.settings import TextRule
from esfusion.engines.dialect import Engine
from esfusion.vectors.layout import Layout, describe, path_in
from esfusion.vectors.recipe import Recipe, has_text, model_prefix
from esfusion.wire import Json, Plan, Request, ask, dumps

SAMPLE = 500  # documents, since only its text tells whether a document's fingerprint is fresh
_SAMPLE_OF_LONG_TEXTS = 100


@dataclass(frozen=True)
class Freshness:
    """The state of one vector field."""

    rule: TextRule
    documents: int
    stamped: int  # of them, with a fingerprint
    of_other_models: int  # judged by the sample
    sampled: int  # with text
    fresh: int  # of the sampled
    is_exact: bool  # the sample was all of them

    @property
    def share(self) -> float:
        return self.fresh / self.sampled if self.sampled else 1.0


def survey(engine: Engine, name: str, rule: TextRule) -> Plan[list[Freshness]]:
    """Returns the state of each of a rule's vector fields that esfusion keeps, or is meant to, behind a name."""
    layouts = {
        index: Layout.of(engine, index, each, rule) for index, each in (yield from describe(engine, name)).items()
    }
    found = []
    for place, each in enumerate((rule, *rule.others)):
        recipes = {index: layout.recipes[place] for index, layout in layouts.items()}
        is_kept = any(layout.keeps(recipes[index]) for index, layout in layouts.items())
        if recipes and (is_kept or rule.embed_writes or rule.others or each.passages):
            found.append((yield from _survey_field(name, recipes)))
    return found


def _survey_field(name: str, recipes: dict[str, Recipe]) -> Plan[Freshness]:
    one = next(iter(recipes.values()))
    body = {
        "size": _SAMPLE_OF_LONG_TEXTS if one.rule.passages else SAMPLE,
        "query": {"function_score": {"random_score": {}, "boost_mode": "replace"}},
        "_source": sorted({one.fingerprint_field, *(path for recipe in recipes.values() for path in recipe.paths)}),
        "track_total_hits": True,
        "aggs": {"stamped": {"filter": {"exists": {"field": one.fingerprint_field}}}},
    }
    response: Json = (yield from ask(Request("POST", path_in(name, "_search"), body=dumps(body)))).body
    hits, total = response["hits"]["hits"], response["hits"]["total"]["value"]
    sampled = fresh = other = 0
    for hit in hits:
        recipe, source = recipes.get(hit["_index"], one), hit.get("_source", {})
        fingerprint = recipe.stored(source)[1]
        other += bool(fingerprint and not str(fingerprint).startswith(model_prefix(one.rule.embedder)))
        if has_text(texts := recipe.texts(source)):
            sampled += 1
            fresh += fingerprint == recipe.fingerprint(texts)
    stamped = response.get("aggregations", {}).get("stamped", {}).get("doc_count", 0)
    return Freshness(one.rule, total, stamped, other * total // max(1, len(hits)), sampled, fresh, len(hits) == total)
