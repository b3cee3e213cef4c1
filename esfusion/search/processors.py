"""The search pipeline's `oversample`, `collapse` and `truncate_hits`, which act on a whole page as in OpenSearch."""

import math
from dataclasses import replace

from esfusion.config.pipeline import Collapse, Truncate
from esfusion.errors import EsfusionError
from esfusion.request.view import read_view
from esfusion.search.session import Job
from esfusion.wire import Json, dumps, loads


def oversampled(job: Job) -> Job:
    """Returns the job with the larger page that its pipeline asks for."""
    view = read_view(job.view.rest | {"size": _sizes(job)[0]}, job.search.params)
    return replace(job, search=replace(job.search, view=view), view=view)


def trimmed(job: Job, response: Json) -> Json:
    """Returns the response without the hits that the pipeline drops. The job is the one before oversampling."""
    hits = response["hits"]["hits"]
    for processor in job.pipeline.trimming:
        try:
            hits = _collapsed(hits, processor) if isinstance(processor, Collapse) else _truncated(job, hits, processor)
        except EsfusionError:
            if not processor.ignore_failure:
                raise
    return response | {"hits": response["hits"] | {"hits": hits}}


def _sizes(job: Job) -> tuple[int, dict[str, int]]:
    """Returns the size after oversampling, and the size that each `oversample` found, by its context's prefix."""
    size, originals = job.view.size, {}
    for processor in job.pipeline.oversampling:
        originals[processor.prefix] = size
        size = min(math.ceil(size * processor.factor), 2**31 - 1)
    return size, originals


def _truncated(job: Job, hits: list[Json], processor: Truncate) -> list[Json]:
    size = _sizes(job)[1].get(processor.prefix) if processor.size is None else processor.size
    if size is None:
        key = f"{processor.prefix}.original_size" if processor.prefix else "original_size"
        raise _failure(f"Must specify target_size unless an earlier processor set {key}")
    return hits[:size]


def _collapsed(hits: list[Json], processor: Collapse) -> list[Json]:
    firsts: dict[str | None, Json] = {}
    for hit in hits:
        firsts.setdefault(_group_of(hit, processor.field), hit)
    return list(firsts.values())


def _group_of(hit: Json, field: str) -> str | None:
    """Returns a hit's value as text, from its `fields` or else from a top-level key of its `_source`."""
    if values := hit.get("fields", {}).get(field):
        if len(values) > 1:
            raise _failure(f"Failed to collapse {hit.get('_id')}: doc has multiple values for field {field}")
        value = values[0]
    else:
        value = loads(dumps(hit.get("_source") or {})).get(field)  # a driver may have left the source as bytes
    return value if value is None or isinstance(value, str) else dumps(value).decode()


def _failure(reason: str) -> EsfusionError:
    return EsfusionError(reason, kind="illegal_state_exception")
