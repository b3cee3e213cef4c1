"""The checks of one index, alias or pattern, and of each profile that applies to it."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from esfusion.config import Config, Profile
from esfusion.config.models import ModelSpec
from esfusion.corpus.fields import TEXT_TYPES, VECTOR_TYPES
from esfusion.doctor.cluster import Checkup, Found
from esfusion.doctor.cutoff import check_cutoff
from esfusion.doctor.findings import Notes
from esfusion.doctor.host import QUERY
from esfusion.doctor.rules import check_names
from esfusion.doctor.vectors import VectorCheck
from esfusion.engines.identify import probe_search, reached_an_index
from esfusion.engines.mappings import index_settings, indices_lacking, read
from esfusion.engines.source import texts_in, values_at
from esfusion.errors import SettingError
from esfusion.fusion.rule import leg_rules
from esfusion.ranking.traits import traits_of
from esfusion.routing import Fuser
from esfusion.routing.plans import reply_of, served
from esfusion.syntax import read_search
from esfusion.wire import Json, Plan, Reply, Request, ask, dumps, path_to, target_of

_DEFAULT_WINDOW = 10_000
_TEXTS = (*TEXT_TYPES, "search_as_you_type")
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


class IndexCheck:
    def __init__(self, checkup: Checkup, found: Found, pattern: str, answers: Mapping[ModelSpec, list[float]]) -> None:
        self.notes = checkup.notes.on(f"index {pattern}")
        self._checkup, self._found, self._answers = checkup, found, answers
        self._pattern, self._target = pattern, target_of(pattern)
        rule = checkup.config.rule_for(pattern.split(","))
        self._text_rule = rule.text if rule else None
        self._types: dict[str, set[str]] = {}
        self._unindexed: set[str] = set()
        self._sample: Json = {}  # one document's source

    def run(self, profiles: Sequence[str]) -> Plan[None]:
        if not (yield from self._exists()):
            return
        caps = (yield from ask(read(self._target, "_field_caps", {}, fields="*"))).body
        self._types = {name: set(kinds) for name, kinds in sorted(caps["fields"].items())}
        self._unindexed = {  # OpenSearch says this of every vector field
            name
            for name, kinds in caps["fields"].items()
            if "knn_vector" not in kinds and not all(each["searchable"] for each in kinds.values())
        }
        count, rule = len(caps["indices"]), self._text_rule
        if rule and rule.fields:  # patterns can overlap without either covering the other
            config = self._checkup.config
            named = {pattern for each in config.rules for pattern in each.patterns}  # these have been checked
            check_names(config, [name for name in caps["indices"] if name not in named], self._checkup.notes)
        vectors = [rule.vector_field] if rule else self._of_type(VECTOR_TYPES)
        texts = list(rule.fields) if rule and rule.fields else self._of_type(_TEXTS)
        if not vectors:
            self.notes.fail(
                "has no indexed vector field", "Map a dense_vector or knn_vector field, as `esfusion load` does"
            )
            return
        if rule:
            for name in [each for each in rule.fields if self._types.get(each) == {"keyword"}]:
                problem = f"{name}, from `text_fields`, is a keyword, so only its whole value matches"
                self.notes.warn(problem, "Map it as text to match its words")
                texts.remove(name)
            texts = [name for name in texts if not rule.fields or self._has(self.notes, "text_fields", name, _TEXTS)]
            if not self._has(self.notes, "vector_field", rule.vector_field, VECTOR_TYPES):
                return
        matches = f"{count} indices" if count > 1 else "one index"
        self.notes.ok(f"{matches}, with vectors in {_some(vectors)} and text in {_some(texts) or 'no field'}")
        chosen = [self._checkup.config.profiles[name] for name in profiles]
        fitted = [name for each in chosen for name in _fitted_fields(each, "knn") if name in vectors]
        field = (fitted or vectors)[0]
        yield from self._narrow_to(field)
        vector = yield from self._query_vector(field)
        yield from self._check_vectors(field, texts, embeds=bool(rule and vector))
        windows = yield from index_settings(self._target, {}, "index.max_result_window", self._found.engine.local_reads)
        if isinstance(windows, Reply):
            self.notes.warn("this caller may not read its max_result_window", _MAY_NOT_READ)
        window = min(map(int, windows), default=_DEFAULT_WINDOW) if isinstance(windows, list) else _DEFAULT_WINDOW
        for profile in chosen:
            notes = self.notes.on(f"profile {profile.name} on {self._pattern}")
            knn = {"field": field, "query_vector": vector, "k": 10}
            if rule and (other := rule.with_vectors(profile.vector_field)) is not rule:
                knn |= {"field": other.vector_field, "query_vector": self._answers.get(other.embedder)}
            if self._fits(notes, profile, str(knn["field"]), window) and knn["query_vector"]:
                yield from self._search(notes, profile, _fitted_fields(profile, "lexical") or texts, knn)

    def _exists(self) -> Plan[bool]:
        reply = yield from ask(probe_search(self._target, {}), 403, 404)
        if reached_an_index(reply):
            return True
        if reply.status == 403:
            self._checkup.may_not_search(self.notes, "it")
        elif reply.ok and self._checkup.is_secured:  # a pattern leaves out what the caller may not read
            self.notes.warn(
                "matches no index that this caller may search", "Correct the name, or check with more rights"
            )
        else:
            self.notes.fail("matches no index", "Correct the name, or create the index")
        return False

    def _of_type(self, types: Sequence[str]) -> list[str]:
        names = (name for name, kinds in self._types.items() if kinds & set(types))
        return [name for name in names if not name.startswith("_") and name not in self._unindexed]

    def _has(self, notes: Notes, setting: str, name: str, types: Sequence[str]) -> bool:
        if (found := self._types.get(name)) and found <= set(types):
            return True
        problem = f"is of type {' and '.join(sorted(found))}" if found else "is no field"
        can_be_added = setting == "vector_field" and not found
        fix = self._name_one(types) + (". `esfusion embed` can also add it" if can_be_added else "")
        notes.fail(f"{name}, from `{setting}`, {problem}", fix)
        return False

    def _name_one(self, types: Sequence[str]) -> str:
        fitting = _some(self._of_type(types))
        return f"Name one that fits: {fitting}" if fitting else f"Map one as {' or '.join(types[:2])}"

    def _narrow_to(self, field: str) -> Plan[None]:
        """Goes on with the indices that have this vector field."""
        lacking, indices = yield from indices_lacking(self._target, {}, field)
        if lacking:
            problem = f"{field} is missing from {_some(lacking)}, where no kNN leg can run"
            self.notes.warn(problem, "Narrow the pattern, or map the field")
            self._target = target_of(",".join([name for name in indices if name not in lacking][:10]))

    def _check_vectors(self, field: str, texts: list[str], embeds: bool) -> Plan[None]:
        nested = [name for name, kinds in self._types.items() if "nested" in kinds and field.startswith(f"{name}.")]
        check = VectorCheck(self.notes, self._target, field, nested, self._found.engine)
        if self._text_rule and self._text_rule.fields:
            kept = yield from check.check_freshness(self._text_rule)
            if kept:
                if embeds and kept.share >= 0.9 and kept.stamped:  # a service can change its model under one name
                    yield from check.check_model(self._text_rule, texts, kept.stamped)
                return
        count = yield from check.check_presence()
        if count and embeds and self._text_rule:
            yield from check.check_model(self._text_rule, texts, count)

    def _query_vector(self, field: str) -> Plan[list[Any] | None]:
        """Returns a vector to search with: the embedder's if it fits, or without one any of the right length."""
        sample = Request("POST", path_to(self._target, "_search"), body=dumps({"size": 1}))
        hits = (yield from ask(sample)).body["hits"]["hits"]
        self._sample = hits[0].get("_source", {}) if hits else {}
        reply = yield from ask(read(self._target, f"_mapping/field/{target_of(field)}", {}), 403)
        mapped = (
            [each["mappings"].get(field, {}).get("mapping", {}) for each in reply.body.values()] if reply.ok else []
        )
        specs = [spec for each in mapped for spec in each.values()]
        sizes = sorted({int(size) for spec in specs if (size := spec.get("dims", spec.get("dimension")))})
        unknown = "its mapping does not say" if reply.ok else "this caller may not read"
        unknown += f" how many dimensions {field} has"
        fix = "Index a document with a vector" if reply.ok else _MAY_NOT_READ
        if not self._text_rule:
            stored = next((each for each in values_at(self._sample, field) if isinstance(each, list)), None)
            if not (stored or sizes):
                self.notes.warn(f"no search was tried, since {unknown}", fix)
            return stored or ([1, *[0] * (sizes[0] - 1)] if sizes else None)
        embedder = self._text_rule.embedder
        if not (vector := self._answers.get(embedder)):
            self.notes.warn(f"no search was tried, since the embedder {embedder.name} failed", "Fix that first")
        elif not sizes:
            self.notes.warn(unknown, fix)
        elif sizes == [len(vector)]:
            self.notes.ok(f"{field} has the {len(vector)} dimensions of the embedder {embedder.name}")
        else:
            problem = f"{field} has {' or '.join(map(str, sizes))} dimensions, and the embedder {embedder.name} makes"
            self.notes.fail(f"{problem} {len(vector)}", "Use the model that made the index's vectors")
            return None
        return vector

    def _fits(self, notes: Notes, profile: Profile, vector_field: str, window: int) -> bool:
        """Tells whether the index has all that the profile names."""
        fits = not profile.dedup_by or self._has(notes, "dedup_by", profile.dedup_by, _ID_TYPES)
        problems = {}
        if profile.rerank:
            for name in profile.rerank.fields:  # a reranker reads the source, which may hold more than the mapping
                if not (fnmatch.filter(self._types, name) or texts_in(self._sample, [name])):
                    problems[f"{name}, from `rerank.fields`, is no field"] = self._name_one(_TEXTS)
        if profile.stored:
            rule = self._text_rule and self._text_rule.with_vectors(profile.vector_field)
            trees, vectors = profile.stored.fitted.trees, _fitted_fields(profile, "knn")
            names = [*_fitted_fields(profile, "lexical"), *vectors, *(trees.fields if trees else ())]
            absent = [name for name in names if not fnmatch.filter(self._types, name)]
            if absent or (rule and vector_field not in vectors):
                lack = f"there is no {_some(absent)}" if absent else f"the rule's vectors are in {vector_field}"
                problem = f"was fitted for {' and '.join(profile.stored.fitted.legs)}, but {lack}"
                problems[problem] = "Run `esfusion tune` or `calibrate` on this index"
            elif rule and rule.fields and not rule.has_legs(profile.stored.fitted.legs):
                problem = f"was fitted for {' and '.join(profile.stored.fitted.legs)}, so hybrid search is off for "
                problem += f"a search of the rule's text_fields, {_some(rule.fields)}"
                problems[problem] = "Fit it again with this config as --config, or list the fitted fields in the rule"
        if (profile.mode == "own" or "depth" in profile.stated) and profile.depth > window:
            problem = f"its depth of {profile.depth:,} is above the index's max_result_window of {window:,}"
            problems[problem] = "Lower `depth`, or raise that setting"
        for problem, fix in problems.items():
            notes.fail(problem, fix)
        return fits and not problems

    def _search(self, notes: Notes, profile: Profile, texts: list[str], knn: Json) -> Plan[None]:
        words = " ".join(" ".join(texts_in(self._sample, texts)).split()[:5])[:200] or QUERY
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
            return None  # which has been said

        if profile.mode == "native" or (profile.mode == "compat" and engine.has_knn_section):  # the cluster's to answer
            native = dumps(engine.native_body(search, False))
            (reply,) = yield [Request("POST", path_to(self._target, "_search"), body=native)]
        else:
            call = Fuser(self._checkup.config).call(unquote(self._target))
            reply = yield from reply_of(served(call, body, profile.name))
            if reply.ok and profile.mode == "own" and self._text_rule and self._text_rule.fields and texts:
                yield from check_cutoff(notes, call, profile.name, texts, words)
        return self._judge(notes, reply)

    def _judge(self, notes: Notes, reply: Reply) -> None:
        if reply.status == 403:
            return self._checkup.may_not_search(notes, "in this way")
        if not reply.ok:
            return notes.fail(
                f"a search gets {reply.status}: {reply.cause['reason'][:300]}", "Change the profile or the index"
            )
        response = reply.body
        causes = [each["reason"] for each in response["_shards"].get("failures", ())]
        causes += response.get("fusion", {}).get("errors", {}).values()
        if causes or response["_shards"]["failed"] or response["timed_out"]:
            cause = str(causes[0].get("reason"))[:300] if causes else "a shard did not answer"
            return notes.fail(
                f"a search is answered only in part: {cause}", "Check the mapping and the cluster's health"
            )
        if not (count := len(response["hits"]["hits"])):
            return notes.warn("a search works, but finds nothing", "Load documents, or check the profile's `floor`")
        return notes.ok(f"a fused search returns {count} {'hit' if count == 1 else 'hits'}")


def _fitted_fields(profile: Profile, kind: str) -> list[str]:
    """Returns the fields in the ids of a fitted profile's legs, such as "lexical:text,title"."""
    ids = [leg.partition("#")[0].split(":") for leg in profile.stored.fitted.legs] if profile.stored else []
    return [name for parts in ids if parts[0] == kind and len(parts) == 2 for name in parts[1].split(",")]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
