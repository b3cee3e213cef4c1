"""What a search must know of its indices before it starts. All that is not remembered is asked for in one batch."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from urllib.parse import unquote

from esfusion.config import Config
from esfusion.config.settings import IndexRule, TextRule
from esfusion.engines import mappings
from esfusion.engines.dialect import Engine
from esfusion.engines.identify import ENGINE, engine_of, probe_search, reached_an_index
from esfusion.engines.knn import COSINE, space_of
from esfusion.engines.memory import SHORT, UNTIL_REFRESH, Fact, Facts
from esfusion.errors import EsfusionError, Unsupported
from esfusion.request.queries import as_list, find, is_elastic, text_fields
from esfusion.request.search import Compound, Diversity, Search, nodes
from esfusion.search.pipelines import DEFAULT_PIPELINE, FoundPipeline, find_pipeline
from esfusion.vectors.index import VectorIndex
from esfusion.vectors.index import find as find_vector_index
from esfusion.vectors.recipe import MARK, OWN, SUFFIX, model_prefix, vector_index_of
from esfusion.wire import Json, Plan, Refused, Reply, Request, ask, dumps, target_of, together

_FINGERPRINT = re.compile(r"\d+:[0-9a-f]{12}:")


class Fields(NamedTuple):
    """What the right to search is enough to learn of the vector fields."""

    hidden: Sequence[str] = ()  # esfusion's own, which stay out of hits
    lacking: Mapping[str, Sequence[str]] = {}  # for each vector field, the indices in which it is none
    nested: Collection[str] = ()  # those of the objects around them that are `nested`
    indices: int = 0
    refusal: Reply | None = None

    def is_nowhere(self, name: str) -> bool:
        return 0 < self.indices == len(self.lacking[name])


@dataclass(frozen=True, slots=True)
class IndexInfo:
    """The indices that a search covers, as its caller sees them."""

    facts: Facts
    rule: IndexRule | None
    engine: Engine
    pipeline: FoundPipeline
    fields: Fields
    dense_text: frozenset[str]  # fields on which a `match` is a kNN search in disguise
    vector_indices: Mapping[str, VectorIndex]  # by the vector field that each stands for
    is_behind: bool = False  # written documents get their vectors in a vector index that the search cannot use yet
    other_model: "OtherModel | None" = None
    # Only a `similarity` or a cut-off needs the first, and only a retriever with `query` and `fields` the others.
    spaces: Mapping[str, str] = field(default_factory=dict)
    semantic_text: Sequence[str] = ()
    default_fields: Sequence[str] = ()


class OtherModel(EsfusionError):
    """A query's vector would be held against those of another model."""

    def __init__(self, rule: TextRule) -> None:
        why = f"[{rule.stored_field}] holds vectors of another model than the embedder [{rule.embedder.name}]"
        super().__init__(f"{why}. Use their model, or run `esfusion embed`")
        self.field = rule.vector_field


def only_in_vector_index(name: str) -> EsfusionError:
    problem = f"the vectors of [{name}] are in esfusion's own index, so the cluster cannot search them"
    return EsfusionError(f"{problem}. Fuse a plain kNN leg on them with another leg, under a profile such as auto")


class NothingToSearch(EsfusionError):
    def __init__(self, empty: Reply) -> None:
        super().__init__("no index that this caller may search matches", status=404, kind="index_not_found_exception")
        self.empty = empty  # the cluster's answer to any search of no index


LIKELY_ENGINE = Fact[type[Engine]]("engine that any caller saw", 86_400.0, of_target=False, is_shared=True)
_FIELDS = Fact[Fields]("vector fields", SHORT)
_VECTOR_INDEX = Fact[VectorIndex | None]("vector index", SHORT)
_ALIAS_FILTERS = Fact[list[Json]]("filter of an alias", UNTIL_REFRESH)
_DENSE_TEXT = Fact[frozenset[str]]("dense semantic_text fields", SHORT)
_MAPPING = Fact[Reply]("mapping", UNTIL_REFRESH)
_SPACE = Fact[str]("measure of distance of a vector field", SHORT)
_DEFAULT_FIELDS = Fact[list[Any] | Reply]("default fields", UNTIL_REFRESH)
_HAS_OTHER_MODELS = Fact[bool]("holds another model's vectors", UNTIL_REFRESH)


def look_up(
    facts: Facts, search: Search, config: Config, rule: IndexRule | None, embeds: TextRule | None = None
) -> Plan[IndexInfo]:
    """Returns what is known of a search's indices. Raises `Refused` if the cluster will not tell.

    `embeds` is the rule whose embedder makes the search's vectors, if any does.
    """
    engine = facts.get(ENGINE)
    if not engine and (search.syntax != "text" or search.pipeline):
        engine = yield from engine_of(facts)
    # A new caller's text search does not wait to learn the engine, and asks what the likely one, or either, needs.
    likely = type(engine) if engine else facts.get(LIKELY_ENGINE)
    has_shorthand = any(isinstance(node, Compound) and node.shorthand for node in nodes(search.root))
    dotted = [name for leg in search.legs if leg.section for name in leg.vector_fields if "." in name]
    plans: list[Plan[Any]] = [
        engine_of(facts, in_one_trip=True),
        vector_fields(facts, search.params, rule.text if rule else None, dotted),
        _pipeline(facts, search, config, rule, likely),
        _dense_text(facts, search, likely, has_shorthand, is_new_caller=not engine),
        _vector_indices(facts, search, rule),
        other_model(facts, search.params, embeds),
        _space_of_added_leg(facts, search),
    ]
    engine, fields, pipeline, dense_text, indices, other, spaces = yield from together(plans, len(plans))
    if likely is not type(engine):
        facts.put(LIKELY_ENGINE, type(engine))
        if likely:  # so the wrong things were asked
            return (yield from look_up(facts, search, config, rule, embeds))
    if fields.refusal and (dotted or indices or search.syntax == "text"):
        raise Refused(fields.refusal)
    index = IndexInfo(facts, rule, engine, pipeline, fields, dense_text, indices, other_model=other, spaces=spaces)
    if has_shorthand:
        index = yield from _with_fields_to_expand(index, search)
    if not engine.has_knn_section and any("similarity" in leg.keys for leg in search.legs):
        index = yield from _with_spaces(index, search)
    return index


def _pipeline(
    facts: Facts, search: Search, config: Config, rule: IndexRule | None, likely: type[Engine] | None
) -> Plan[FoundPipeline]:
    in_cluster = not likely or likely.has_search_pipelines
    usual = facts.get(DEFAULT_PIPELINE) if in_cluster else FoundPipeline()
    if usual and search.syntax == "text" and search.pipeline is None and not search.view.pit:
        return usual
    return (yield from find_pipeline(facts, search, config, rule, in_cluster))


def _vector_indices(facts: Facts, search: Search, rule: IndexRule | None) -> Plan[dict[str, VectorIndex]]:
    """Returns the vector index of each of the rule's fields that the search reads, if it has one."""
    if not (rule and rule.text and rule.text.fields):
        return {}
    stages = (node.settings for node in nodes(search.root) if isinstance(node, Compound))
    read = {name for leg in search.legs for name in leg.vector_fields}
    read |= {each.field for each in stages if isinstance(each, Diversity)}
    rules = [each for each in (rule.text, *rule.text.others) if each.vector_field in read]
    plans: list[Plan[Any]] = [
        facts.recall(_VECTOR_INDEX, _vector_index(facts, rule, each), each.vector_field) for each in rules
    ]
    has_one_name = rule.text.filter_fields and re.fullmatch("[^,*]+", facts.target) and not search.view.pit
    plans += [facts.recall(_ALIAS_FILTERS, mappings.alias_filters(facts.target))] if rules and has_one_name else []
    found = yield from together(plans, len(plans))
    filters = found.pop() if len(found) > len(rules) else []
    pairs = zip(rules, found, strict=True)
    return {each.vector_field: replace(index, alias_filters=filters) for each, index in pairs if index}


def _vector_index(facts: Facts, rule: IndexRule, of: TextRule) -> Plan[VectorIndex | None]:
    index = yield from find_vector_index(vector_index_of(of), rule.patterns, unquote(facts.target).split(","))
    if not index:
        return None
    return replace(index, columns={name: index.columns[name] for name in of.filter_fields if name in index.columns})


def forget_vectors(facts: Facts, rule: TextRule) -> None:
    """After a search has found none, the next looks again."""
    facts.forget(_VECTOR_INDEX, rule.vector_field)
    facts.forget(_FIELDS, ())


def known_fields(facts: Facts, more: Sequence[str] = ()) -> Fields | None:
    return facts.get(_FIELDS, tuple(more))


def vector_fields(
    facts: Facts, params: Mapping[str, str], rule: TextRule | None, dotted: Sequence[str] = ()
) -> Plan[Fields]:
    """Returns what is known of a rule's vector fields, and of these others."""
    rules = (rule, *rule.others) if rule and rule.fields else ()
    names = [each.vector_field for each in rules]
    more = [name for name in dotted if name not in names]
    if fields := known_fields(facts, more) if names or more else Fields():
        return fields
    asked = ",".join([f"*{SUFFIX}", *names, *more])
    (reply,) = yield [mappings.read(facts.target, "_field_caps", params, fields=asked, include_unmapped="true")]
    if not reply.ok:
        return Fields(refusal=reply)
    found = reply.body["fields"]
    marks = {name: kinds.get("keyword", {}).get("meta", {}).get(MARK) for name, kinds in sorted(found.items())}
    fingerprints = [name for name, mark in marks.items() if mark and rules]
    vectors = [name.removesuffix(SUFFIX) for name in fingerprints if marks[name] == [OWN]]  # and not the application's
    lacking = {name: mappings.indices_lacking(reply.body, name) for name in names}
    nested = [name for name in found if "nested" in found[name]]
    fields = Fields([*vectors, *fingerprints], lacking, nested, len(reply.body["indices"]))
    if reply.body["indices"] and all(name in found for name in more):  # or else they may be there at any moment
        facts.put(_FIELDS, fields, tuple(more))
    return fields


def _dense_text(
    facts: Facts, search: Search, likely: type[Engine] | None, has_shorthand: bool, is_new_caller: bool
) -> Plan[frozenset[str]]:
    """Returns the fields that are Elasticsearch's `semantic_text` with a dense model, if the search may have any."""
    names = text_fields([[leg.query, *leg.filters] for leg in search.legs])
    if not (names or has_shorthand) or (likely and not likely.has_semantic_text):
        return frozenset()
    if (known := facts.get(_DENSE_TEXT, names)) is not None:
        return known
    # To a caller who may not read the mapping, such a field passes for text until it refuses a `term` query.
    probes = [_search(facts, search.params, query={"term": {name: ""}}) for name in names]
    without_master = {"master_timeout": "200ms"} if likely else {"local": "true"}
    read = mappings.read(facts.target, "_mapping", search.params, **without_master)
    mapping, *replies = yield [read, *probes * is_new_caller]
    if mapping.status == 403:
        replies = replies or ((yield probes) if probes else [])
        dense = frozenset(name for name, each in zip(names, replies, strict=True) if "semantic_text" in str(each.body))
    else:  # if it failed, the search itself will say what is wrong
        mapped = mappings.mapped_fields(mapping.body if mapping.ok else {})
        models = [(name, how.get("model_settings", {})) for name, how in mapped if how.get("type") == "semantic_text"]
        dense = frozenset(name for name, model in models if model.get("task_type") != "sparse_embedding")
    facts.put(_DENSE_TEXT, dense, names)
    return dense


def _mapped(index: IndexInfo, search: Search, feature: str) -> Plan[list[tuple[str, Json]]]:
    request = mappings.read(index.facts.target, "_mapping", search.params, **index.engine.local_reads)
    reply = yield from index.facts.recall(_MAPPING, ask(request, 403))
    if not reply.ok:
        raise Unsupported(feature, "it needs the index's mapping, which this caller may not read")
    return mappings.mapped_fields(reply.body)


def _with_fields_to_expand(index: IndexInfo, search: Search) -> Plan[IndexInfo]:
    mapped = (yield from _mapped(index, search, "query with fields")) if index.engine.has_semantic_text else []
    semantic = dict.fromkeys(name for name, spec in mapped if spec.get("type") == "semantic_text")
    local = index.engine.local_reads
    setting = mappings.index_settings(index.facts.target, search.params, "index.query.default_field", local)
    defaults = yield from index.facts.recall(_DEFAULT_FIELDS, setting)
    default_fields = as_list(defaults[0]) if isinstance(defaults, list) and defaults else ["*"]
    return replace(index, semantic_text=list(semantic), default_fields=default_fields)


def _space_of_added_leg(facts: Facts, search: Search) -> Plan[dict[str, str]]:
    """Returns how the added leg's field measures distance, which is taken to be by cosine if the caller may not ask."""

    def read(name: str) -> Plan[str]:
        (reply,) = yield [mappings.read(facts.target, f"_mapping/field/{target_of(name)}", search.params)]
        mapped = (each for index in (reply.body.values() if reply.ok else ()) for each in index["mappings"].values())
        found = {space_of(spec) for each in mapped for spec in each["mapping"].values()} or {COSINE}
        return found.pop() if len(found) == 1 else ""

    if search.syntax != "text" or not (names := search.legs[-1].vector_fields):
        return {}
    return {names[0]: (yield from facts.recall(_SPACE, read(names[0]), names[0]))}


def _with_spaces(index: IndexInfo, search: Search) -> Plan[IndexInfo]:
    """Adds the space type, or measure of distance, of each OpenSearch field that a `similarity` is given for."""
    clauses = find([[leg.query, *leg.filters] for leg in search.legs], "knn")
    spaces = dict(index.spaces)
    for name in {spec["field"] for spec in clauses if is_elastic(spec) and "similarity" in spec}:
        found = {space_of(spec) for each, spec in (yield from _mapped(index, search, "knn.similarity")) if each == name}
        if len(found) > 1:
            raise Unsupported("knn.similarity", f"the indices give [{name}] different space types")
        spaces[name] = found.pop() if found else "l2"
    return replace(index, spaces=spaces)


def other_model(facts: Facts, params: Mapping[str, str], rule: TextRule | None) -> Plan[OtherModel | None]:
    """Returns an error if the rule's field, in the application's index, holds a vector of another model."""
    if not (rule and rule.fields):
        return None
    name, fields = rule.stored_field + SUFFIX, known_fields(facts)
    if fields and name not in fields.hidden:
        return None
    if (has_others := facts.get(_HAS_OTHER_MODELS, rule)) is None:
        # Only the first fingerprint, and the first after this model's. A cluster may forbid a `range` on a keyword.
        prefix, first = model_prefix(rule.embedder), {"size": 1, "sources": [{"print": {"terms": {"field": name}}}]}
        aggs = {"first": {"composite": first}, "next": {"composite": first | {"after": {"print": f"{prefix}~"}}}}
        (reply,) = yield [_search(facts, params, aggs=aggs)]
        if not reply.ok:  # and so will the search, unless the field is none of esfusion's
            return None
        answers = reply.body.get("aggregations", {}).values()
        found = [str(each["key"]["print"]) for agg in answers for each in agg["buckets"]]
        has_others = any(_FINGERPRINT.match(each) and not each.startswith(prefix) for each in found)
        facts.put(_HAS_OTHER_MODELS, has_others, rule)
    return OtherModel(rule) if has_others else None


def require_right_to_search(facts: Facts, params: Mapping[str, str]) -> Plan[None]:
    """Raises unless the cluster lets this caller search at least one of the indices."""
    options = {key: params[key] for key in (*mappings.INDEX_OPTIONS, "rest_total_hits_as_int") if key in params}
    reply = yield from ask(probe_search(facts.target, options))
    if not reached_an_index(reply):
        raise NothingToSearch(reply)


def _search(facts: Facts, params: Mapping[str, str], **body: Json) -> Request:
    """Returns a search for no hits."""
    request = mappings.read(facts.target, "_search", params)
    return replace(request, method="POST", body=dumps({"size": 0, "track_total_hits": False, **body}))
