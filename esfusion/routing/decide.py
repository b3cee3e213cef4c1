"""Decides whether a search is fused, forwarded or refused. Nothing here does I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from esfusion.config import Profile
from esfusion.engines.dialect import Engine
from esfusion.engines.knn import reads_chunks
from esfusion.engines.mappings import parents_of
from esfusion.errors import EsfusionError, Unsupported
from esfusion.routing.asked import Asked
from esfusion.routing.call import as_reply
from esfusion.search.pipelines import FoundPipeline
from esfusion.syntax.retrievers import fuses
from esfusion.syntax.tree import BY_SCORE, HybridSearch, as_list, legs_of
from esfusion.wire import Refused

# What each kind of fusion cannot do. A retriever under `compat` also has Elasticsearch's own conflicts.
_UNSUPPORTED = {
    "own": ("scroll", "search_after", "terminate_after", "slice", "ext"),
    "compat retriever": ("slice", "ext"),
    "compat hybrid": ("terminate_after", "slice", "ext"),
    "compat sum": (),
}
# With these, a search that did not ask for fusion means something that fusion would change.
_OWN_ORDER = ("min_score", "sort", "search_after", "scroll", "rescore")


@dataclass(frozen=True, slots=True)
class Fuse:
    profile: Profile


@dataclass(frozen=True, slots=True)
class Forward:
    reason: str  # one word
    warning: str | None = None  # for the log, if a profile had to give way


@dataclass(frozen=True, slots=True)
class Refuse:
    error: EsfusionError | Refused


Decision: TypeAlias = Fuse | Forward | Refuse


@dataclass(frozen=True, slots=True)
class Known:
    """What has been looked up for a decision. A search that is forwarded without it costs no look-up."""

    engine: Engine | None = None
    pipeline: FoundPipeline | None = None
    indices_without_vectors: Sequence[str] = ()


def decide(asked: Asked, known: Known) -> Decision:
    """Returns what becomes of a search. `Fuse` is final only once the engine and the pipeline are known."""
    profile = _profile(asked, known)
    if reason := _reason_to_forward(asked, profile, known):
        if asked.own_choices and profile.mode == "own" and asked.body.get("min_score") is not None:
            why = f"it is for the scores of the profile {profile.name}, and nothing is fused"
            return Refuse(Unsupported("min_score", why))
        return Forward(reason)
    if known.pipeline is None:
        return Fuse(profile)

    # Which profile a `hybrid` query gets, and what `compat` does with it, are both in its pipeline.
    needs_pipeline = asked.syntax == "hybrid" and (profile.mode == "compat" or not asked.names_a_profile)
    if known.pipeline.forbidden and needs_pipeline:
        return Refuse(Refused(known.pipeline.forbidden)) if asked.own_choices else Forward("pipeline_forbidden")
    if error := _obstacle(asked, profile, known):
        return after_failure(asked, known, error)
    return Fuse(profile)


def after_failure(asked: Asked, known: Known, error: EsfusionError | Refused) -> Forward | Refuse:
    """Returns what becomes of a search that could not be fused.

    A request that chose its profile gets that or the error. Any other profile must not break a search that worked.
    """
    profile = _profile(asked, known)
    if reason := _reason_to_forward(asked, profile, known):
        return Forward(reason)
    fusion_is_to_blame = isinstance(error, Unsupported) or (profile.mode == "own" and as_reply(error).status == 400)
    if asked.own_choices or not fusion_is_to_blame or not _cluster_can_answer(asked, known):
        return Refuse(error)
    return Forward("unsupported", f"the profile {profile.name} could not fuse: {error_summary(error)}")


def error_summary(error: EsfusionError | Refused) -> str:
    """Returns what may be logged of an error. Most messages can quote the search, so only their type is."""
    if isinstance(error, Unsupported):
        return f"[{error.feature}]"
    return str(error) if hasattr(error, "setting") else str(as_reply(error).cause["type"])


def _profile(asked: Asked, known: Known) -> Profile:
    if asked.syntax != "hybrid" or asked.names_a_profile:
        return asked.profile("compat" if asked.syntax in ("retriever", "rank") else "auto")
    if known.pipeline is None:  # the choices adjust a default that is not known yet
        return asked.call.config.profiles["auto"]
    return asked.profile("compat" if known.pipeline.fuses else "auto")


def _reason_to_forward(asked: Asked, profile: Profile, known: Known) -> str | None:
    if profile.mode == "native":
        return "native"
    if asked.syntax is None:
        return "nothing_to_fuse"
    if asked.syntax == "text" and profile.mode == "compat":
        return "native"
    if asked.syntax == "sum" and not asked.choices:
        return "no_profile"
    if asked.syntax == "sum" and profile.mode == "compat" and known.engine and known.engine.has_knn_section:
        return "native"
    if asked.syntax in ("sum", "text") and not asked.own_choices and _has_own_order(asked, profile):
        return "own_order"
    return None


def _has_own_order(asked: Asked, profile: Profile) -> bool:
    stated = asked.body | dict(asked.call.params)
    present = {key for key in _OWN_ORDER if stated.get(key) not in (None, [])}
    if asked.syntax == "sum":
        return bool(present)
    if all(key in BY_SCORE for key in as_list(stated.get("sort"))) and "pit" not in stated:
        present.discard("sort")
    # A calibrated profile's `min_score` was not written for the text's own scores.
    return not profile.probability and bool(present or stated.get("size") in (0, "0"))


def _cluster_can_answer(asked: Asked, known: Known) -> bool:
    if asked.syntax == "sum" or (asked.syntax == "retriever" and not fuses(asked.body["retriever"])):
        return bool(known.engine and known.engine.has_knn_section)
    if asked.syntax == "hybrid":
        return bool(known.pipeline and (known.pipeline.cluster_fuses or known.pipeline.forbidden))
    return asked.syntax == "text"


def _obstacle(asked: Asked, profile: Profile, known: Known) -> Unsupported | None:
    """Returns the first thing in the request that this profile cannot do."""
    search, rule = asked.search, asked.call.text_rule
    if search.params.get("format", "json") != "json":
        return Unsupported("format", "the response is JSON")
    if asked.syntax == "text" and rule:
        if known.indices_without_vectors:
            index = known.indices_without_vectors[0]
            return Unsupported("vector_field", f"the index [{index}] has no vector field [{rule.vector_field}]")
        if reads_chunks(legs_of(search.root)[-1].filters, parents_of(rule.vector_field)):
            return Unsupported("filter", f"beside the vectors of [{rule.vector_field}], it must be in a `nested` query")
    return _unsupported_feature(search, profile)


def _unsupported_feature(search: HybridSearch, profile: Profile) -> Unsupported | None:
    kind = search.root.kind
    fusion = "own" if profile.mode == "own" else f"compat {kind if kind in ('hybrid', 'sum') else 'retriever'}"
    for feature in _UNSUPPORTED[fusion]:
        if feature in search.body or feature in search.params:
            return Unsupported(feature)
    if fusion == "own" and any(key not in BY_SCORE for key in as_list(search.body.get("sort"))):
        return Unsupported("sort", "hits are in the order of their fused score")
    if fusion == "own" and kind != "hybrid" and "rescore" in search.body:
        return Unsupported("rescore", "put the fusion inside a `rescorer` retriever")
    return None
