"""The words by which the header `X-Esfusion` says why a search was not fused in full."""

FORWARDED = {
    "native": "its profile leaves it to the cluster",
    "no_text": "it ranks by no free text in the rule's text_fields",
    "two_texts": "it ranks by two different texts, and either may be meant as a restriction",
    "has_vectors": "it has a vector clause of its own, which the cluster scores",
    "nothing_to_fuse": "it has only one leg",
    "no_profile": "no profile is chosen for its top-level query and knn",
    "raw_scores": "its min_score was written for the sum of its legs' raw scores",
    "unsupported": "it has something that this profile cannot do",
    "refused": "the cluster refused a look-up for it, and answers it in its own words",
    "endpoint": "an asynchronous search cannot be fused",
}
DEGRADED = {
    "embedder": "the embedder is down or busy, or its vectors do not fit the index",
    "no_vectors": "an index lacks the rule's vector_field",
    "other_model": "the rule's vector_field holds vectors of another model than its embedder",
    "no_cut_off": "the kNN leg's cut-off is not measured yet, so far neighbours are among the hits",
    "leg_failed": "a leg or the reranker failed",
    "partial": "a shard failed or timed out, or hits kept changing",
}
