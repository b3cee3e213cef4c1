"""A profile: a named way to fuse."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from esfusion import checks
from esfusion.config.models import RerankerSpec, read_reranker
from esfusion.config.stored import Stored
from esfusion.errors import SettingError, choices
from esfusion.fusion.adaptive import QueryClass, read_classes
from esfusion.fusion.fitted import Probability
from esfusion.fusion.lists import RERANK_TOP
from esfusion.fusion.rule import RULE_SETTINGS, Normalizer, Rule, read_rule

MAX_DEPTH = 10_000  # the engines' own limit on a kNN search's k

MAX_HEAD = 200  # the most documents that a stage may fetch whole
_BEST, _WEIGHED_DEPTH = 20, 50  # the hits of each leg that `auto` weighs, and those that it fuses
_MOST_FIELDS = 100  # each is looked for in each of those
_MOST_GROUP_FIELDS, _MOST_PASSAGES = 10, 100

SETTINGS = (
    "profile",
    *RULE_SETTINGS,
    "depth",
    "vector_field",
    "loosen",
    "dedup_by",
    "max_per",
    "complete",
    "refine",
    "weigh",
    "rerank",
    "passages",
    "classes",
    "fitted",
    "fitted_on",
    "probability",
    "on_leg_failure",
    "explain",
    "compat_version",
)
# compat takes its method from the request, and native and lexical leave everything to the cluster.
_ALLOWED = {
    "compat": ("k", "weights", "depth", "on_leg_failure", "explain", "compat_version"),
    "native": (),
    "lexical": (),
    "own": tuple(setting for setting in SETTINGS if setting not in ("profile", "compat_version")),
}
_ON_HITS = ("dedup_by", "max_per", "rerank", "passages")
_NOT_FITTED = ("vector_field", "loosen", "floor", *_ON_HITS, "on_leg_failure", "explain")


Rerankers = Mapping[str, RerankerSpec]
_NONE: Rerankers = {}


@dataclass(frozen=True, slots=True)
class Rerank:
    model: RerankerSpec
    top: int
    fields: tuple[str, ...]  # if empty, those of the lexical leg
    query: str | None  # if None, the lexical leg's text


@dataclass(frozen=True, slots=True)
class Profile:
    name: str
    mode: str  # "compat", "native", "lexical", or "own" for esfusion's own rules
    stated: Mapping[str, Any]  # the settings as given, which another profile can start from
    rule: Rule
    depth: int
    vector_field: str | None  # which of its rule's vectors a text search uses
    loosens: bool  # the added leg may find documents that lack words which the text requires
    dedup_by: str | None
    max_per: Mapping[str, int]  # the most hits for each value of a field, with the one that `dedup_by` leaves
    complete: bool
    refine: int
    weighs: bool  # refining sets each leg's weight for the query
    rerank: Rerank | None
    passages: int  # how many of the best passages of all hits the response lists
    degrade: bool
    explain: bool
    compat_version: tuple[int, int] | None
    classes: Mapping[str, QueryClass] | None
    stored: Stored | None
    fitted_on: str | None
    probability: Probability | None
    # Its scores are calibrated or a reranker's. They mean the same for every query, so a `min_score` is for them.
    has_own_scale: bool

    def for_own_legs(self) -> "Profile":
        """Returns the profile for a request that brings its kNN legs, and so says by their `k` how many it wants.

        Weighing then goes no deeper than the hits that it reads, unless `depth` is stated.
        """
        return replace(self, depth=max(self.refine, _BEST)) if self.weighs and "depth" not in self.stated else self

    @property
    def not_fitted(self) -> dict[str, Any]:
        """Those of its stated settings that neither `tune` nor `calibrate` chooses."""
        return {key: self.stated[key] for key in _NOT_FITTED if key in self.stated}

    @property
    def weights_in_order(self) -> tuple[float, ...] | None:
        return self.rule.weights if isinstance(self.rule.weights, tuple) else None


def _build(
    name: str, mode: str, stated: Mapping[str, Any], path: checks.Path = (), rerankers: Rerankers = _NONE
) -> Profile:
    for key in stated:
        if key not in _ALLOWED[mode]:
            valid = ", ".join(_ALLOWED[mode]) or "none"
            raise SettingError((*path, key), f"does not apply to the profile {name}; valid settings: {valid}")
    on_failure = stated.get("on_leg_failure", "error")
    if mode == "compat" and "k" in stated:
        checks.whole(stated["k"], (*path, "k"), 1, 10_000)
    rule = read_rule(stated, path)
    complete = checks.flag(stated.get("complete", False), (*path, "complete"))
    if complete and not rule.reads_scores:
        raise SettingError((*path, "complete"), "rrf reads no scores; choose a method that does, such as combsum")
    if mode == "compat" and isinstance(rule.weights, Mapping):
        raise SettingError((*path, "weights"), "must be a list under compat")
    stored = _stored(stated, rule, path)
    refine = checks.whole(stated.get("refine", 0), (*path, "refine"), 0, MAX_HEAD)
    weigh = checks.flag(stated.get("weigh", False), (*path, "weigh"))
    vector_field, dedup_by, rerank = stated.get("vector_field"), stated.get("dedup_by"), stated.get("rerank")
    normalizers = {each.name for each in (rule.normalize if isinstance(rule.normalize, list) else [rule.normalize])}
    return Profile(
        name=name,
        mode=mode,
        stated=stated,
        rule=rule,
        depth=checks.whole(stated.get("depth", _WEIGHED_DEPTH if weigh else 100), (*path, "depth"), 1, MAX_DEPTH),
        vector_field=None if vector_field is None else checks.text(vector_field, (*path, "vector_field")),
        loosens=checks.flag(stated.get("loosen", False), (*path, "loosen")),
        dedup_by=None if dedup_by is None else checks.text(dedup_by, (*path, "dedup_by")),
        max_per=_max_per(stated.get("max_per", {}), (*path, "max_per")) | ({dedup_by: 1} if dedup_by else {}),
        complete=complete,
        refine=refine,
        weighs=weigh and bool(refine) and _sums_shares(rule),
        rerank=None if rerank is None else _rerank(rerank, rerankers, (*path, "rerank")),
        passages=checks.whole(stated.get("passages", 0), (*path, "passages"), 0, _MOST_PASSAGES),
        classes=read_classes(stated.get("classes", False), (*path, "classes")),
        stored=stored,
        fitted_on=checks.text(stated["fitted_on"], (*path, "fitted_on")) if "fitted_on" in stated else None,
        probability=stored.fitted.probability if stored and stated.get("probability") else None,
        has_own_scale=bool(stated.get("probability") or rerank or normalizers & {"calibrated", "quantile"}),
        degrade=checks.one_of(on_failure, (*path, "on_leg_failure"), ("error", "degrade")) == "degrade",
        explain=checks.flag(stated.get("explain", False), (*path, "explain")),
        compat_version=_version(stated.get("compat_version"), (*path, "compat_version")),
    )


def _sums_shares(rule: Rule) -> bool:
    """Tells whether a rule is the one that weighing was fitted to. A profile that sets another turns weighing off."""
    return rule.method == "combsum" and rule.normalize == Normalizer("excess")


def _max_per(given: Any, path: checks.Path) -> dict[str, int]:
    if len(checks.mapping(given, path)) > _MOST_GROUP_FIELDS:
        raise SettingError(path, f"may name at most {_MOST_GROUP_FIELDS} fields")
    return {checks.text(name, path): checks.whole(most, (*path, name), 1) for name, most in given.items()}


def _stored(stated: Mapping[str, Any], rule: Rule, path: checks.Path) -> Stored | None:
    stored = stated.get("fitted")
    if stored is not None and not isinstance(stored, Stored):
        raise SettingError((*path, "fitted"), "names a file, which only a profile in the config may do")
    if rule.method == "learned" and not (stored and stored.fitted.trees and stated.get("refine")):
        problem = "learned needs the `fitted` and `refine` of a profile that esfusion tune wrote"
        raise SettingError((*path, "method"), problem)
    wants_probability = checks.flag(stated.get("probability", False), (*path, "probability"))
    if wants_probability and not (stored and stored.fitted.probability):
        raise SettingError((*path, "probability"), "needs a profile that esfusion calibrate wrote from judgments")
    return stored


def _rerank(given: Any, rerankers: Rerankers, path: checks.Path) -> Rerank:
    settings = given if isinstance(given, Mapping) else {"with": given}
    model = checks.mapping(settings, path, ("with", "top", "fields", "query")).get("with")
    # JSON has no functions, so a request can only name a reranker that the config has.
    if callable(model):
        spec = read_reranker({"function": model}, path)
    elif rerankers:
        spec = rerankers[checks.one_of(model, (*path, "with"), rerankers)]
    else:
        raise SettingError(path, "must name one of the config's `rerankers`, but there are none")
    where, query = (*path, "fields"), settings.get("query")
    fields = checks.listed(settings.get("fields", []), where)
    if len(fields) > _MOST_FIELDS:
        raise SettingError(where, f"may name at most {_MOST_FIELDS} fields, not {len(fields):,}")
    top = checks.whole(settings.get("top", RERANK_TOP), (*path, "top"), 1, MAX_HEAD)
    names = tuple(checks.text(name, where) for name in fields)
    return Rerank(spec, top, names, None if query is None else checks.text(query, (*path, "query")))


def _version(value: Any, path: checks.Path) -> tuple[int, int] | None:
    if value is None:
        return None
    match = re.fullmatch(r"(\d{1,2})\.(\d{1,2})(\.\d+)?", value) if isinstance(value, str) else None
    if not match:
        # As a number, 3.10 would be 3.1.
        raise SettingError(path, f'must be a version in quotes, such as "2.19", not {checks.shown(value)}')
    return int(match[1]), int(match[2])


BUILT_IN = {
    "auto": _build("auto", "own", {"method": "combsum", "normalize": "excess", "refine": _BEST, "weigh": True}),
    **{method: _build(method, "own", {"method": method}) for method in ("rrf", "combsum", "combmnz")},
    "compat": _build("compat", "compat", {}),
    "native": _build("native", "native", {}),
    "lexical": _build("lexical", "lexical", {}),
}

# The settings under which a text search gets what its kNN leg alone would give.
KNN_ALONE = {"method": "combsum", "normalize": "none", "weights": {"lexical": 0, "knn": 1}, "floor": "none"}


def read_profile(
    choice: Any, known: Mapping[str, Profile], otherwise: Profile, path: checks.Path, rerankers: Rerankers = _NONE
) -> Profile:
    """A profile from its name, or from an object of settings.

    The object starts from its `profile`, else from the textbook if it has a `method`, else from `otherwise`.
    """
    if isinstance(choice, str):
        if choice not in known:
            raise SettingError(path, f"unknown profile {checks.shown(choice)}; {choices(choice, known)}")
        return known[choice]
    if not isinstance(choice, Mapping):
        raise SettingError(path, f"must be a profile's name or an object of settings, not {checks.shown(choice)}")
    stated = dict(checks.mapping(choice, path, SETTINGS))
    if "profile" in stated:
        where = (*path, "profile")
        base = read_profile(checks.text(stated.pop("profile"), where), known, otherwise, where)
    elif "method" in stated:
        return _build(str(stated["method"]), "own", stated, path, rerankers)
    else:
        base = otherwise
    rescoring = stated.keys() & {*RULE_SETTINGS, "complete", "refine", "weigh", "classes"}
    if base.rule.floor in ("auto", None) and stated.get("floor") in ("auto", "none"):
        rescoring.discard("floor")  # a found floor only leaves hits out
    if base.probability and stated.get("probability", True) and rescoring:
        problem = "was fitted to this profile's own scores; set it to false, or calibrate the new settings"
        raise SettingError((*path, "probability"), problem)
    return _build(base.name, base.mode, {**base.stated, **stated}, path, rerankers)
