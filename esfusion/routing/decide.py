"""Decides whether a search is fused, forwarded or refused. Nothing here does I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from esfusion.config import Profile
from esfusion.engines.dialect import Engine
from esfusion.engines.knn import reads_chunks
from esfusion.engines.mappings import parents_of
from esfusion.errors import EsfusionError, Unsupported
from esfusion.ranking.traits import traits_of
from esfusion.routing.asked import Asked
from esfusion.routing.call import as_reply
from esfusion.search.pipelines import FoundPipeline
from esfusion.syntax.retrievers import fuses
from esfusion.syntax.tree import HybridSearch, legs_of
from esfusion.vectors.kept import OtherModel
from esfusion.wire import Refused

# What each kind of fusion cannot do. A retriever under `compat` also has Elasticsearch's own conflicts.
_UNSUPPORTED = {
    "own": ("terminate_after", "ext"),
    "compat retriever": ("slice", "ext"),
    "compat hybrid": ("terminate_after", "slice", "ext"),
    "compat sum": (),
}


@dataclass(frozen=True, slots=True)
class Fuse:
    profile: Profile


@dataclass(frozen=True, slots=True)
class Forward:
    reason: str  # one of `reasons.FORWARDED`
    cause: EsfusionError | Refused | None = None  # if a profile had to give way


@dataclass(frozen=True, slots=True)
class Degrade:
    """A text search whose added leg cannot run gets the cluster's own answer, marked."""

    reason: str  # one of `reasons.DEGRADED`
    cause: EsfusionError | Refused


@dataclass(frozen=True, slots=True)
class Refuse:
    error: EsfusionError | Refused


Decision: TypeAlias = Fuse | Forward | Degrade | Refuse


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
            why = f"it may be meant for the scores of the profile {profile.name}, and nothing is fused"
            return Refuse(Unsupported("min_score", why))
        return Forward(reason)
    if known.pipeline is None:
        return Fuse(profile)

    # Which profile a `hybrid` query gets, and what `compat` does with it, are both in its pipeline.
    needs_pipeline = asked.syntax == "hybrid" and (profile.mode == "compat" or not asked.names_a_profile)
    if known.pipeline.forbidden and needs_pipeline:
        return Refuse(Refused(known.pipeline.forbidden)) if asked.own_choices else Forward("refused")
    if error := _obstacle(asked, profile, known):
        return after_failure(asked, known, error)
    if asked.syntax == "text" and not asked.own_choices and _was_fitted_for_other_legs(asked, profile):
        config = asked.call.config
        return Fuse(config.profile(profile.not_fitted, config.profiles["auto"]))
    return Fuse(profile)


def after_failure(asked: Asked, known: Known, error: EsfusionError | Refused) -> Forward | Degrade | Refuse:
    """Returns what becomes of a search that could not be fused.

    A request that chose its profile gets that or the error. Any other profile must not break a search that worked.
    """
    profile = _profile(asked, known)
    if reason := _reason_to_forward(asked, profile, known):
        return Forward(reason)
    if asked.syntax == "text" and profile.is_calibrated and asked.body.get("min_score") is not None:
        return Refuse(error)  # the text's own scores are on another scale
    if asked.syntax == "text" and (reason := _reason_to_degrade(asked, known, error)):
        default = "error" if asked.insists_on_a_profile else "degrade"
        return Degrade(reason, error) if profile.stated.get("on_leg_failure", default) == "degrade" else Refuse(error)
    fusion_is_to_blame = isinstance(error, Unsupported) or (profile.mode == "own" and as_reply(error).status == 400)
    if asked.own_choices or not fusion_is_to_blame or not _cluster_can_answer(asked, known):
        return Refuse(error)
    return Forward(error.reason if isinstance(error, Unsupported) else "unsupported", error)


def _profile(asked: Asked, known: Known) -> Profile:
    if asked.syntax != "hybrid" or asked.names_a_profile:
        return asked.profile("compat" if asked.syntax in ("retriever", "rank") else "auto")
    if known.pipeline is None:  # the choices adjust a default that is not known yet
        return asked.call.config.profiles["auto"]
    return asked.profile("compat" if known.pipeline.fuses else "auto")


def _reason_to_forward(asked: Asked, profile: Profile, known: Known) -> str | None:
    if profile.mode in ("native", "lexical"):
        return "native"
    if asked.syntax is None:
        return asked.call.reason_without_legs
    if asked.syntax == "text" and profile.mode == "compat":
        return "native"
    if asked.syntax != "sum":
        return None
    if not asked.choices:
        return "no_profile"
    if profile.mode == "compat" and known.engine and known.engine.has_knn_section:
        return "native"
    if asked.body.get("min_score") is not None and not (asked.own_choices or profile.is_calibrated):
        return "raw_scores"
    return None


def _reason_to_degrade(asked: Asked, known: Known, error: EsfusionError | Refused) -> str | None:
    if known.indices_without_vectors:
        return "no_vectors"
    if isinstance(error, OtherModel):
        return "other_model"
    if asked.vectors and asked.vectors.are_to_blame:
        return "embedder"
    status = as_reply(error).status
    return "leg_failed" if status >= 500 or status == 429 else None


def _was_fitted_for_other_legs(asked: Asked, profile: Profile) -> bool:
    """Tells whether the text is in other fields than a fitted profile knows, and no threshold needs that profile."""
    ids = {leg.id for leg in traits_of(asked.search.root.children)} if profile.stored else set()
    return bool(profile.stored and ids != profile.stored.fitted.legs.keys() and "min_score" not in asked.body)


def _cluster_can_answer(asked: Asked, known: Known) -> bool:
    if asked.syntax == "sum" or (asked.syntax == "retriever" and not fuses(asked.body["retriever"])):
        return bool(known.engine and known.engine.has_knn_section)
    if asked.syntax == "hybrid":
        return bool(known.pipeline and (known.pipeline.cluster_fuses or known.pipeline.forbidden))
    return asked.syntax == "text"


def _obstacle(asked: Asked, profile: Profile, known: Known) -> EsfusionError | None:
    """Returns the first thing in the request that this profile cannot do."""
    search, rule = asked.search, asked.call.text_rule
    if search.params.get("format", "json") != "json":
        return Unsupported("format", "the response is JSON")
    if asked.syntax == "text" and rule:
        if known.indices_without_vectors:
            index = known.indices_without_vectors[0]
            return EsfusionError(f"the rule's vector_field [{rule.vector_field}] is not a vector field of [{index}]")
        if reads_chunks(legs_of(search.root)[-1].filters, parents_of(rule.vector_field)):
            return Unsupported("filter", f"beside the vectors of [{rule.vector_field}], it must be in a `nested` query")
    return _unsupported_feature(search, profile)


def _unsupported_feature(search: HybridSearch, profile: Profile) -> Unsupported | None:
    kind = search.root.kind
    fusion = "own" if profile.mode == "own" else f"compat {kind if kind in ('hybrid', 'sum') else 'retriever'}"
    for feature in _UNSUPPORTED[fusion]:
        if any(stated.get(feature) not in (None, {}, 0, "0") for stated in (search.body, search.params)):
            return Unsupported(feature)
    return None
