"""The checks of one index, alias or pattern, and of each profile that applies to it."""

import fnmatch
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from esfusion.config import Config, Profile
from esfusion.config.settings import TextRule
from esfusion.doctor.cluster import Checkup, Found
from esfusion.doctor.findings import Notes
from esfusion.doctor.host import QUERY, check_names
from esfusion.doctor.searches import check_traffic
from esfusion.doctor.vectors import VectorCheck, check_examples, check_freshness
from esfusion.engines import mappings
from esfusion.engines.identify import probe_search, reached_an_index
from esfusion.engines.mappings import TEXT_TYPES, VECTOR_TYPES, read
from esfusion.engines.source import texts_in, vectors_at
from esfusion.errors import SettingError
from esfusion.fusion.rule import leg_rules
from esfusion.request.parse import read_search
from esfusion.request.queries import fields_in
from esfusion.request.search import traits_of
from esfusion.routing import Fuser
from esfusion.routing.plans import reply_of, served
from esfusion.vectors.index import VectorIndex, find
from esfusion.vectors.recipe import vector_index_of
from esfusion.vectors.survey import Freshness, survey
from esfusion.wire import Json, Plan, Refused, Reply, Request, ask, dumps, path_to, target_of

_DEFAULT_WINDOW = 10_000
_ID_TYPES = ("keyword", "constant_keyword", "long", "unsigned_long", "integer", "short", "byte", "double", "float")
_MAY_NOT_READ = "Check as one who may read its mapping and settings"


def targets_of(config: Config, indices: Sequence[str], notes: Notes) -> dict[str, list[str]]:
    """Returns each pattern to check, with the names of the profiles that may answer its searches."""
    targets: dict[str, list[str]] = {}
    for rule in config.rules:
        for pattern in rule.patterns:
            if config.rule_for([pattern]) is rule:
                targets[pattern] = [rule.profile or "auto"]
    for index in indices:
        covering = config.rule_for(index.split(","))
        targets.setdefault(index, [(covering and covering.profile) or "auto"])
    for experiment in config.experiments.values():
        for pattern in experiment.patterns:
            targets[pattern] = list(dict.fromkeys([*targets.get(pattern, ()), *experiment.arms]))
    if not targets:
        notes.on("indices").warn("none was checked, since the config names none", "Add --index NAME")
    return targets


@dataclass(frozen=True)
class _Mapping:
    """The fields of the indices that a pattern matches."""

    indices: list[str]
    types: dict[str, set[str]]
    unindexed: set[str]

    def of_type(self, types: Sequence[str]) -> list[str]:
        names = (name for name, kinds in self.types.items() if kinds & set(types))
        return [name for name in names if not name.startswith("_") and name not in self.unindexed]

    def require(self, notes: Notes, setting: str, name: str, types: Sequence[str]) -> bool:
        """Tells whether the field that a setting names has one of these types, and reports it if not."""
        if (found := self.types.get(name)) and found <= set(types):
            return True
        problem = f"is of type {' and '.join(sorted(found))}" if found else "is no field"
        notes.fail(f"{name}, from `{setting}`, {problem}", self.suggestion(types))
        return False

    def suggestion(self, types: Sequence[str]) -> str:
        fitting = _some(self.of_type(types))
        return f"Name one that fits: {fitting}" if fitting else f"Map one as {' or '.join(types[:2])}"


def _read_mapping(target: str) -> Plan[_Mapping]:
    caps = (yield from ask(read(target, "_field_caps", {}, fields="*"))).body
    unindexed = {  # OpenSearch calls every vector field unsearchable
        name
        for name, kinds in caps["fields"].items()
        if "knn_vector" not in kinds and not all(each["searchable"] for each in kinds.values())
    }
    return _Mapping(caps["indices"], {name: set(kinds) for name, kinds in sorted(caps["fields"].items())}, unindexed)


@dataclass(frozen=True)
class _Index:
    """What the checks of an index have learnt, for the checks of its profiles."""

    target: str  # without the indices that lack the vector field
    mapping: _Mapping
    texts: list[str]
    sample: Json  # one document's source
    window: int


class IndexCheck:
    def __init__(self, checkup: Checkup, found: Found, pattern: str) -> None:
        self.notes = checkup.notes.on(f"index {pattern}")
        self._checkup, self._found, self._answers = checkup, found, checkup.answers
        self._pattern, self._text_rule = pattern, checkup.config.text_rule_for(pattern)

    def run(self, profile_names: Sequence[str]) -> Plan[None]:
        if not (yield from self._exists()):
            return
        profiles = [self._checkup.config.profiles[name] for name in profile_names]
        mapping = yield from _read_mapping(target_of(self._pattern))
        self._check_rule_overlap(mapping.indices)
        if (counts := self._checkup.traffic.get(self._pattern)) is not None:
            listed = self._text_rule.fields if self._text_rule else ()
            covered = yield from mappings.fields_covered_by(listed, target_of(self._pattern), {})
            by_words = {name for name, kinds in mapping.types.items() if kinds <= set(TEXT_TYPES)}
            check_traffic(counts, self._text_rule, by_words - {*listed, *covered}, self.notes)
        surveyed = yield from self._survey()
        own = next((each for each in surveyed if each.rule is self._text_rule), None)
        if not (fields := self._check_fields(mapping, own.index if own else None)):
            return
        vectors, texts = fields
        fitted = [name for each in profiles for name in _fitted_fields(each, "knn") if name in vectors]
        field = (fitted or vectors)[0]

        for each in surveyed:
            check_freshness(self.notes, each, "fail" if each is own else "warn")
        if own and own.index:
            target, vector = target_of(self._pattern), self._embedders_vector()
            sample = yield from _sample_of(target)
            if vector and own.examples:
                check_examples(self.notes, own)
            yield from self._check_alias(own.rule)
        else:
            target = yield from self._indices_with(field)
            sample = yield from _sample_of(target)
            vector = yield from self._query_vector(target, field, sample)
            nested = [name for name in mappings.parents_of(field) if "nested" in mapping.types.get(name, ())]
            check = VectorCheck(self.notes, target, field, nested, self._found.engine)
            count = (own.fresh if own.share >= 0.9 else 0) if own else (yield from check.check_presence())
            if self._text_rule and vector and count:
                yield from check.check_model(self._text_rule, self._text_rule.embed_fields or texts, count)
        window = yield from self._result_window(target)

        index = _Index(target, mapping, texts, sample, window)
        for profile in profiles:
            yield from self._check_profile(index, profile, field, vector)

    def _exists(self) -> Plan[bool]:
        reply = yield from ask(probe_search(target_of(self._pattern), {}), 403, 404)
        if reached_an_index(reply):
            return True
        if reply.status == 403:
            self._checkup.may_not_search(self.notes, "it")
        elif reply.ok and self._checkup.is_secured:  # a pattern leaves out what the caller may not read
            fix = "Correct the name, or check with more rights"
            self.notes.warn("matches no index that this caller may search", fix)
        else:
            self.notes.fail("matches no index", "Correct the name, or create the index")
        return False

    def _check_rule_overlap(self, indices: Sequence[str]) -> None:
        """Checks the indices that no rule names, since two patterns can overlap without either covering the other."""
        if self._text_rule and self._text_rule.fields:
            config = self._checkup.config
            checked = {pattern for rule in config.rules for pattern in rule.patterns}
            check_names(config, [name for name in indices if name not in checked], self._checkup.notes)

    def _check_fields(self, mapping: _Mapping, index: VectorIndex | None) -> tuple[list[str], list[str]] | None:
        """Returns the vector fields and the text fields to search, or None if no vector field will do."""
        rule = self._text_rule
        vectors = [rule.vector_field] if rule else mapping.of_type(VECTOR_TYPES)
        if not vectors:
            fix = "Map a dense_vector or knn_vector field, as `esfusion load` does"
            self.notes.fail("has no indexed vector field", fix)
            return None
        texts = self._check_text_fields(mapping, rule.fields) if rule and rule.fields else mapping.of_type(TEXT_TYPES)
        for name in rule.embed_fields if rule else ():
            mapping.require(self.notes, "embed_fields", name, (*TEXT_TYPES, "keyword"))
        if rule and rule.fields and not index and rule.vector_field not in mapping.types:
            fields = _some(mapping.of_type(VECTOR_TYPES))
            fix = "Run `esfusion embed`" + (f", or name its own vectors as `vector_field`: {fields}" if fields else "")
            problem = f"has no vectors in {rule.vector_field}, and no vector index that this caller may read"
            self.notes.fail(problem, fix)
            return None
        if rule and not index and not mapping.require(self.notes, "vector_field", vectors[0], VECTOR_TYPES):
            return None
        place = index.name if index else _some(vectors)
        matches = f"{len(mapping.indices)} indices" if len(mapping.indices) > 1 else "one index"
        self.notes.ok(f"{matches}, with vectors in {place} and text in {_some(texts) or 'no field'}")
        return vectors, texts

    def _check_text_fields(self, mapping: _Mapping, names: Sequence[str]) -> list[str]:
        keywords = [name for name in names if mapping.types.get(name) == {"keyword"}]
        for name in keywords:
            problem = f"{name}, from `text_fields`, is a keyword, so only its whole value matches"
            self.notes.warn(problem, "Map it as text to match its words")
        others = [name for name in names if name not in keywords]
        return [name for name in others if mapping.require(self.notes, "text_fields", name, TEXT_TYPES)]

    def _indices_with(self, field: str) -> Plan[str]:
        """Returns a target for the pattern's indices that have this vector field."""
        request = read(target_of(self._pattern), "_field_caps", {}, fields=field, include_unmapped="true")
        capabilities = (yield from ask(request)).body
        if not (lacking := mappings.indices_lacking(capabilities, field)):
            return target_of(self._pattern)
        problem = f"{field} is missing from {_some(lacking)}, where no kNN leg can run"
        self.notes.warn(problem, "Narrow the pattern, or map the field")
        return target_of(",".join([name for name in capabilities["indices"] if name not in lacking][:10]))

    def _query_vector(self, target: str, field: str, sample: Json) -> Plan[list[Any] | None]:
        """Returns a vector to search with: the embedder's if it fits, or without one any of the right length."""
        reply = yield from ask(read(target, f"_mapping/field/{target_of(field)}", {}), 403)
        indices = reply.body.values() if reply.ok else ()
        mapped = [each["mappings"].get(field, {}).get("mapping", {}) for each in indices]
        specs = [spec for each in mapped for spec in each.values()]
        sizes = sorted({int(size) for spec in specs if (size := spec.get("dims", spec.get("dimension")))})
        unknown = "its mapping does not say" if reply.ok else "this caller may not read"
        unknown += f" how many dimensions {field} has"
        fix = "Index a document with a vector" if reply.ok else _MAY_NOT_READ
        if not self._text_rule:
            stored = next(iter(vectors_at(sample, field)), None)
            if not (stored or sizes):
                self.notes.warn(f"no search was tried, since {unknown}", fix)
            return stored or ([1, *[0] * (sizes[0] - 1)] if sizes else None)
        embedder = self._text_rule.embedder
        if not (vector := self._embedders_vector()):
            return None
        if not sizes:
            self.notes.warn(unknown, fix)
        elif sizes == [len(vector)]:
            self.notes.ok(f"{field} has the {len(vector)} dimensions of the embedder {embedder.name}")
        else:
            problem = f"{field} has {' or '.join(map(str, sizes))} dimensions, and the embedder {embedder.name} makes"
            self.notes.fail(f"{problem} {len(vector)}", "Use the model that made the index's vectors")
            return None
        return vector

    def _embedders_vector(self) -> list[Any] | None:
        assert self._text_rule
        if not (vector := self._answers.get(embedder := self._text_rule.embedder)):
            self.notes.warn(f"no search was tried, since the embedder {embedder.name} failed", "Fix that first")
        return vector

    def _survey(self) -> Plan[list[Freshness]]:
        rule = self._checkup.config.rule_for(self._pattern.split(","))
        try:
            return (yield from survey(self._found.engine, self._pattern, rule)) if rule and rule.adds_a_leg else []
        except Refused as refusal:
            if refusal.reply.status != 403:
                raise
        assert rule
        assert rule.text
        self.notes.warn("this caller may not read its mapping, so its vectors' freshness is not known", _MAY_NOT_READ)
        index = yield from find(vector_index_of(rule.text), rule.patterns, self._pattern.split(","))
        return [Freshness(rule.text, index, 0, 0, is_exact=False)] if index else []

    def _check_alias(self, rule: TextRule) -> Plan[None]:
        fields = fields_in((yield from mappings.alias_filters(target_of(self._pattern))))
        if unlisted := sorted(fields - set(rule.filter_fields)):
            problem = "its filter is applied after the kNN search, which on a large index is slow and can miss hits"
            self.notes.warn(problem, f"Add {', '.join(unlisted)} to the rule's `filter_fields`")

    def _result_window(self, target: str) -> Plan[int]:
        local = self._found.engine.local_reads
        windows = yield from mappings.index_settings(target, {}, "index.max_result_window", local)
        if isinstance(windows, Reply):
            self.notes.warn("this caller may not read its max_result_window", _MAY_NOT_READ)
        return min(map(int, windows), default=_DEFAULT_WINDOW) if isinstance(windows, list) else _DEFAULT_WINDOW

    def _check_profile(self, index: _Index, profile: Profile, field: str, vector: list[Any] | None) -> Plan[None]:
        notes = self.notes.on(f"profile {profile.name} on {self._pattern}")
        rule = self._text_rule and self._text_rule.with_vectors(profile.vector_field)
        if rule and rule is not self._text_rule:
            field, vector = rule.vector_field, self._answers.get(rule.embedder)
        can_dedup = not profile.dedup_by or index.mapping.require(notes, "dedup_by", profile.dedup_by, _ID_TYPES)
        problems = dict(_mismatches(index, profile, rule))
        for problem, fix in problems.items():
            notes.fail(problem, fix)
        if can_dedup and not problems and vector:
            yield from self._search(notes, index, profile, {"field": field, "query_vector": vector, "k": 10})

    def _search(self, notes: Notes, index: _Index, profile: Profile, knn: Json) -> Plan[None]:
        texts = _fitted_fields(profile, "lexical") or index.texts
        words = " ".join(" ".join(texts_in(index.sample, texts)).split()[:5])[:200] or QUERY
        body: Json = {"query": {"multi_match": {"query": words, "fields": texts[:50]}}, "knn": knn, "_source": False}
        search, engine = read_search("sum", body, {}), self._found.engine
        try:
            legs = traits_of(search.root.children)
            leg_rules(profile.rule, [leg.kind for leg in legs], (), None, [leg.id for leg in legs])
            if profile.stored:
                profile.stored.require_legs([leg.id for leg in legs])
        except SettingError as error:
            problem = f"does not suit a search with one text leg and one kNN leg: {error}"
            if self._text_rule and self._text_rule.fields:
                return notes.fail(problem, "The rule's text searches have just those, so change the profile")
            return notes.warn(problem, "Try it with a search of your own")
        if profile.rerank and profile.rerank.model not in self._answers:
            return notes.warn(f"not tried, since the reranker {profile.rerank.model.name} failed", "Fix that first")
        if profile.mode == "lexical":
            return None  # it sends the application's own request, which is not known here
        if profile.mode == "native" and not engine.has_knn_section and not self._found.fuses:
            return None  # the check of the cluster has reported that it cannot fuse

        if profile.mode == "native" or (profile.mode == "compat" and engine.has_knn_section):  # the cluster's to answer
            if knn["field"] not in index.mapping.types:
                return None  # it has no kNN leg to run
            native = dumps(engine.native_body(search, False))
            (reply,) = yield [Request("POST", path_to(index.target, "_search"), body=native)]
        else:
            call = Fuser(self._checkup.config).call(unquote(index.target))
            reply = yield from reply_of(served(call, body, profile.name))
        return self._judge(notes, reply)

    def _judge(self, notes: Notes, reply: Reply) -> None:
        if reply.status == 403:
            return self._checkup.may_not_search(notes, "in this way")
        if not reply.ok:
            problem = f"a search gets {reply.status}: {reply.cause['reason'][:300]}"
            return notes.fail(problem, "Change the profile or the index")
        response = reply.body
        causes = [each["reason"] for each in response["_shards"].get("failures", ())]
        causes += response.get("fusion", {}).get("errors", {}).values()
        if causes or response["_shards"]["failed"] or response["timed_out"]:
            cause = str(causes[0].get("reason"))[:300] if causes else "a shard did not answer"
            fix = "Check the mapping and the cluster's health"
            return notes.fail(f"a search is answered only in part: {cause}", fix)
        if not (count := len(response["hits"]["hits"])):
            return notes.warn("a search works, but finds nothing", "Load documents, or check the profile's `floor`")
        return notes.ok(f"a fused search returns {count} {'hit' if count == 1 else 'hits'}")


def _sample_of(target: str) -> Plan[Json]:
    hits = (yield from ask(Request("POST", path_to(target, "_search"), body=dumps({"size": 1})))).body["hits"]["hits"]
    return hits[0].get("_source", {}) if hits else {}


def _mismatches(index: _Index, profile: Profile, rule: TextRule | None) -> Iterator[tuple[str, str]]:
    """Yields each thing that the profile needs and the index or its rule lacks, with the fix."""
    types = index.mapping.types
    for name in profile.rerank.fields if profile.rerank else ():
        # A reranker reads the source, which may hold more than the mapping.
        if not (fnmatch.filter(types, name) or texts_in(index.sample, [name])):
            yield f"{name}, from `rerank.fields`, is no field", index.mapping.suggestion(TEXT_TYPES)
    if profile.stored:
        fitted, vectors = profile.stored.fitted, _fitted_fields(profile, "knn")
        names = [*_fitted_fields(profile, "lexical"), *vectors, *(fitted.trees.fields if fitted.trees else ())]
        fitted_for = f"was fitted for {' and '.join(fitted.legs)}"
        refit = "Run `esfusion tune` or `calibrate` on this index"
        known = [*types, rule.vector_field] if rule else list(types)
        if absent := [name for name in names if not fnmatch.filter(known, name)]:
            yield f"{fitted_for}, but there is no {_some(absent)}", refit
        elif rule and rule.vector_field not in vectors:
            yield f"{fitted_for}, but the rule's vectors are in {rule.vector_field}", refit
        elif rule and rule.fields and not rule.has_legs(fitted.legs):
            problem = f"hybrid search is off for a search of the rule's text_fields, {_some(rule.fields)}"
            fix = "Fit it again with this config as --config, or list the fitted fields in the rule"
            yield f"{fitted_for}, so {problem}", fix
    if (profile.mode == "own" or "depth" in profile.stated) and profile.depth > index.window:
        problem = f"its depth of {profile.depth:,} is above the index's max_result_window of {index.window:,}"
        yield problem, "Lower `depth`, or raise that setting"


def _fitted_fields(profile: Profile, kind: str) -> list[str]:
    """Returns the fields in the ids of a fitted profile's legs, such as "lexical:text,title"."""
    ids = [leg.partition("#")[0].split(":") for leg in profile.stored.fitted.legs] if profile.stored else []
    return [name for parts in ids if parts[0] == kind and len(parts) == 2 for name in parts[1].split(",")]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
