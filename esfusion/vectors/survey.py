"""Finds what share of documents has a fresh vector, for `doctor` and the metrics."""

from dataclasses import dataclass

from esfusion.config.settings import TextRule
from esfusion.engines.dialect import Engine
from esfusion.vectors.layout import Layout, describe, path_in
from esfusion.vectors.recipe import Recipe, has_text, of_other_models
from esfusion.wire import Json, Plan, Request, ask, dumps

SAMPLE = 500  # documents, since only its text tells whether a document's fingerprint is fresh
_SAMPLE_OF_LONG_TEXTS = 100


@dataclass(frozen=True)
class Freshness:
    """The state of one vector field."""

    rule: TextRule
    documents: int
    stamped: int  # of them, with a fingerprint
    of_other_models: int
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
    counts = {"stamped": {"exists": {"field": one.fingerprint_field}}, "other": of_other_models(one.rule)}
    body = {
        "size": _SAMPLE_OF_LONG_TEXTS if one.rule.passages else SAMPLE,
        "query": {"function_score": {"random_score": {}, "boost_mode": "replace"}},
        "_source": sorted({one.fingerprint_field, *(path for recipe in recipes.values() for path in recipe.paths)}),
        "track_total_hits": True,
        "aggs": {key: {"filter": query} for key, query in counts.items()},
    }
    response: Json = (yield from ask(Request("POST", path_in(name, "_search"), body=dumps(body)))).body
    hits, total = response["hits"]["hits"], response["hits"]["total"]["value"]
    sampled = fresh = 0
    for hit in hits:
        recipe, source = recipes.get(hit["_index"], one), hit.get("_source", {})
        if has_text(texts := recipe.texts(source)):
            sampled += 1
            if recipe.stored(source)[1] == recipe.fingerprint(texts):
                fresh += 1
    stamped, other = (response.get("aggregations", {}).get(key, {}).get("doc_count", 0) for key in counts)
    return Freshness(one.rule, total, stamped, other, sampled, fresh, len(hits) == total)
