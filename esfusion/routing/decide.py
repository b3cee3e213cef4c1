"""Decides whether a search is fused, left to the cluster or refused. Nothing here does I/O."""

from esfusion.config import Profile
from esfusion.config.settings import TextRule
from esfusion.engines.identify import ENGINE
from esfusion.engines.knn import reads_chunks
from esfusion.engines.mappings import parents_of
from esfusion.errors import EsfusionError, Unsupported
from esfusion.request.parse import Parsed
from esfusion.request.search import Search, traits_of
from esfusion.routing.call import Call, Outcome, as_reply
from esfusion.search.index_info import IndexInfo, OtherModel
from esfusion.search.query_vectors import Misfit
from esfusion.search.session import RerankerFailed
from esfusion.vectors.index import NoVectors
from esfusion.wire import Refused

# The words by which the header `X-Esfusion` says why a search was not fused in full.
FORWARDED = {
    "native": "its profile leaves it to the cluster",
    "no_text": "it ranks by no free text in the rule's text_fields",
    "two_texts": "it ranks by two different texts, and either may be meant as a restriction",
    "has_vectors": "it has a vector clause of its own, which the cluster scores",
    "nothing_to_fuse": "it has only one leg",
    "no_profile": "no profile is chosen for its top-level query and knn",
    "raw_scores": "its min_score is for the sum of its legs' raw scores, or for a text that requires every word",
    "unsupported": "it has something that this profile cannot do",
    "refused": "the cluster refused a look-up for it, and answers it in its own words",
    "endpoint": "an asynchronous search cannot be fused",
}
DEGRADED = {
    "embedder": "the embedder is down or busy, or its vectors do not fit the index",
    "no_vectors": "there is no vector index that the caller may read, and an index lacks the rule's vector_field",
    "missing_vectors": "most of its lexical hits have no vector yet",
    "narrow_filter": "its filter leaves too few of the nearest documents, so the kNN leg may have missed some",
    "other_model": "the rule's vector_field holds vectors of another model than its embedder",
    "leg_failed": "a leg or the reranker failed",
    "partial": "a shard failed or timed out, or hits kept changing",
}
# What each kind of fusion cannot do. A retriever under `compat` also has Elasticsearch's own conflicts.
_UNSUPPORTED = {
    "own": ("terminate_after", "ext"),
    "retriever": ("slice", "ext", "ubi"),
    "hybrid": ("terminate_after", "slice", "ext", "ubi"),
    "sum": (),
}


def forward_at_once(call: Call, request: Parsed) -> Outcome | None:
    """Says why a search is the cluster's to answer, if that is plain without any look-up."""
    profile = chosen_profile(call, request, None)
    reason = _reason_to_forward(call, request, profile)
    if reason and request.choices.own and profile.mode == "own" and request.has_min_score:
        why = f"it may be meant for the scores of the profile {profile.name}, and nothing is fused"
        raise Unsupported("min_score", why)
    return Outcome("forwarded", reason) if reason else None


def decide(call: Call, request: Parsed, search: Search, index: IndexInfo) -> Profile | Outcome:
    """Returns the profile that fuses a search, or why the cluster answers it. Raises what stands in the way."""
    profile = chosen_profile(call, request, index)
    if reason := _reason_to_forward(call, request, profile):
        return Outcome("forwarded", reason)
    # Which profile a `hybrid` query gets, and what `compat` does with it, are both in its pipeline.
    needs_pipeline = search.syntax == "hybrid" and (profile.mode == "compat" or not request.choices.name_a_profile)
    if needs_pipeline and index.pipeline.forbidden:
        if request.choices.own:
            raise Refused(index.pipeline.forbidden)
        return Outcome("forwarded", "refused")
    _require_support(search, profile, index, request.rule)
    if search.syntax == "text" and not request.choices.own and _was_fitted_for_other_legs(search, profile):
        return call.config.profile(profile.not_fitted, call.config.profiles["auto"])
    return profile


def _require_support(search: Search, profile: Profile, index: IndexInfo, rule: TextRule | None) -> None:
    if "format" in search.view.features:
        raise Unsupported("format", "the response is JSON")
    if rule and rule.fields and rule.vector_field not in index.vector_indices and search.syntax == "text":
        if lacking := index.fields.lacking[rule.vector_field]:
            where = f"[{rule.vector_field}] of [{lacking[0]}], nor in a vector index that this caller may read"
            raise NoVectors(f"there are no vectors in {where}. Run `esfusion embed`")
        if "." in rule.vector_field and reads_chunks(search.legs[-1].filters, parents_of(rule.vector_field)):
            raise Unsupported("filter", f"beside the vectors of [{rule.vector_field}], it must be in a `nested` query")
    for feature in _UNSUPPORTED.get("own" if profile.mode == "own" else search.syntax, _UNSUPPORTED["retriever"]):
        if feature in search.view.features:
            raise Unsupported("ext" if feature == "ubi" else feature)


def after_failure(
    call: Call, request: Parsed, index: IndexInfo | None, error: EsfusionError | Refused, embedder_failed: bool
) -> Outcome:
    """Says how the cluster answers a search that could not be fused, or raises the error if it may not.

    A request that chose its profile gets that or the error. Any other profile must not break a search that worked.
    """
    profile = chosen_profile(call, request, index)
    if reason := _reason_to_forward(call, request, profile):
        return Outcome("forwarded", reason)
    if request.syntax == "text":
        if profile.has_own_scale and request.has_min_score:  # the text's own scores are on another scale
            raise error
        if not index and isinstance(error, Refused):  # the cluster refuses the search in its own words
            return Outcome("forwarded", "refused")
        if reason := _reason_to_degrade(error, embedder_failed):
            if profile.stated.get("on_leg_failure", "error" if request.choices.insist else "degrade") == "error":
                raise error
            return Outcome("degraded", reason, error)
    fusion_is_to_blame = isinstance(error, Unsupported) or (profile.mode == "own" and as_reply(error).status == 400)
    if request.choices.own or not fusion_is_to_blame or not _cluster_can_answer(call, request, index):
        raise error
    return Outcome("forwarded", error.reason if isinstance(error, Unsupported) else "unsupported", error)


def chosen_profile(call: Call, request: Parsed, index: IndexInfo | None) -> Profile:
    if request.syntax != "hybrid" or request.choices.name_a_profile:
        return request.choices.profile(call.config, "compat" if request.syntax in ("retriever", "rank") else "auto")
    if not index:  # the choices adjust a default that is not known yet
        return call.config.profiles["auto"]
    return request.choices.profile(call.config, "compat" if index.pipeline.fuses else "auto")


def _reason_to_forward(call: Call, request: Parsed, profile: Profile) -> str | None:
    if profile.mode in ("native", "lexical") or (request.syntax == "text" and profile.mode == "compat"):
        return "native"
    if request.search and request.search.requires_every_word and request.has_min_score:
        # Another order would lift other matches over the threshold.
        return None if profile.loosens or profile.has_own_scale else "raw_scores"
    if request.syntax != "sum":
        return None if request.syntax else call.reason_without_legs
    if not (request.choices.standing or request.choices.own):
        return "no_profile"
    if profile.mode == "compat" and _adds_up_knn(call):
        return "native"
    return "raw_scores" if request.has_min_score and not (request.choices.own or profile.has_own_scale) else None


def _reason_to_degrade(error: EsfusionError | Refused, embedder_failed: bool) -> str | None:
    if isinstance(error, NoVectors | OtherModel):
        return "no_vectors" if isinstance(error, NoVectors) else "other_model"
    if embedder_failed or isinstance(error, Misfit):
        return "embedder"
    status = as_reply(error).status
    return "leg_failed" if (status >= 500 or status == 429) and not isinstance(error, RerankerFailed) else None


def _was_fitted_for_other_legs(search: Search, profile: Profile) -> bool:
    """Tells whether the text is in other fields than a fitted profile knows, and no threshold needs that profile."""
    if not profile.stored or search.view.min_score is not None:
        return False
    return {leg.id for leg in traits_of(search.root.children)} != profile.stored.fitted.legs.keys()


def _adds_up_knn(call: Call) -> bool:
    """Tells whether the cluster is known to take a top-level `knn`."""
    engine = call.facts.get(ENGINE)
    return bool(engine and engine.has_knn_section)


def _cluster_can_answer(call: Call, request: Parsed, index: IndexInfo | None) -> bool:
    if request.syntax == "hybrid":
        return bool(index and (index.pipeline.cluster_fuses or index.pipeline.forbidden))
    return request.syntax == "text" or (not request.has_fusing_retriever and _adds_up_knn(call))
