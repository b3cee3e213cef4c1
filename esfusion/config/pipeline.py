"""An OpenSearch search pipeline, from a request, the cluster or `config.yaml`, into what fusion needs of it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from esfusion import checks
from esfusion.errors import SettingError
from esfusion.fusion.float32 import f32
from esfusion.fusion.opensearch import Bound, Processor

NEWEST = (3, 5)
STAGES = ("request_processors", "phase_results_processors", "response_processors")
_COMMON = ("tag", "description", "ignore_failure")
# These change one query or one hit at a time, so the cluster can run them on esfusion's own searches.
_ON_QUERIES = ("neural_query_enricher",)
_ON_HITS = ("rename_field", "sort", "split")


@dataclass(frozen=True, slots=True)
class Oversample:
    name: ClassVar[str] = "oversample"
    factor: float
    prefix: str  # under which it leaves the original size for `truncate_hits`


@dataclass(frozen=True, slots=True)
class Collapse:
    name: ClassVar[str] = "collapse"
    field: str
    ignore_failure: bool


@dataclass(frozen=True, slots=True)
class Truncate:
    name: ClassVar[str] = "truncate_hits"
    size: int | None  # None for the size before oversampling
    prefix: str
    ignore_failure: bool


@dataclass(frozen=True, slots=True)
class Pipeline:
    fusion: Processor | None = None
    filters: tuple[Mapping[str, Any], ...] = ()
    on_queries: list[Any] = field(default_factory=list)
    on_hits: list[Any] = field(default_factory=list)
    others: tuple[str, ...] = ()  # processors that cannot be applied around a client-side fusion
    oversampling: tuple[Oversample, ...] = ()
    trimming: tuple[Collapse | Truncate, ...] = ()  # in order

    @property
    def run_by_cluster(self) -> list[str]:
        """The names of the processors that the cluster runs on esfusion's own searches."""
        return [name for processor in (*self.on_queries, *self.on_hits) for name in processor]


def read_pipeline(
    definition: Any, version: tuple[int, int] = NEWEST, path: checks.Path = ("search_pipeline",)
) -> Pipeline:
    """Reads the definition as that version of OpenSearch would."""
    checks.mapping(definition, path, (*STAGES, "description", "version"))
    fusion = None
    filters, on_queries, on_hits, others, oversampling = [], [], [], [], []
    trimming: list[Collapse | Truncate] = []
    for kind, options, where in _processors(definition, path):
        if kind in ("normalization-processor", "score-ranker-processor") and fusion is None:
            read = _normalization if kind == "normalization-processor" else _score_ranker
            fusion = read(options, version, where)
        elif kind == "filter_query":
            filters.append(checks.mapping(options.get("query"), (*where, "query")))
        elif kind == Oversample.name:
            oversampling.append(_oversample(options, where))
        elif kind in (Collapse.name, Truncate.name):
            trimming.append(_trimming(kind, options, where))
        elif kind in _ON_QUERIES:
            on_queries.append({kind: options})
        elif kind in _ON_HITS:
            on_hits.append({kind: options})
            if kind == "rename_field":
                trimming = [_renamed(earlier, options) for earlier in trimming]
        elif kind != "hybrid_score_explanation":  # `explain` gives its explanations with or without it
            others.append(str(kind))
    return Pipeline(fusion, tuple(filters), on_queries, on_hits, tuple(others), tuple(oversampling), tuple(trimming))


def _processors(definition: Any, path: checks.Path) -> Iterator[tuple[str, Mapping[str, Any], checks.Path]]:
    """Yields each processor's type, options and path, in the order in which they run."""
    for stage in STAGES:
        for place, entry in enumerate(checks.listed(definition.get(stage) or [], (*path, stage))):
            for kind, options in checks.mapping(entry, (*path, stage, place)).items():
                where = (*path, stage, place, kind)
                yield kind, checks.mapping(options, where), where


def _oversample(options: Mapping[str, Any], path: checks.Path) -> Oversample:
    checks.mapping(options, path, ("sample_factor", "context_prefix", *_COMMON))
    factor = checks.number(_unquoted(options.get("sample_factor"), float), (*path, "sample_factor"), 1)
    return Oversample(factor, str(options.get("context_prefix") or ""))


def _trimming(kind: str, options: Mapping[str, Any], path: checks.Path) -> Collapse | Truncate:
    ignore_failure = checks.flag(options.get("ignore_failure", False), (*path, "ignore_failure"))
    if kind == Collapse.name:
        checks.mapping(options, path, ("field", *_COMMON))
        return Collapse(checks.text(options.get("field"), (*path, "field")), ignore_failure)
    checks.mapping(options, path, ("target_size", "context_prefix", *_COMMON))
    size = options.get("target_size")
    if size is not None:
        size = checks.whole(_unquoted(size, int), (*path, "target_size"), 0)
    return Truncate(size, str(options.get("context_prefix") or ""), ignore_failure)


def _unquoted(value: Any, number: type[int | float]) -> Any:
    """Returns the number in a string, since OpenSearch takes one there. Any other value stays as it is."""
    with suppress(ValueError):
        return number(value) if isinstance(value, str) else value
    return value


def _renamed(processor: Collapse | Truncate, rename: Mapping[str, Any]) -> Collapse | Truncate:
    """Follows a later `rename_field`, which the cluster has run by the time that esfusion collapses the hits."""
    if isinstance(processor, Collapse) and processor.field == rename.get("field"):
        return replace(processor, field=str(rename.get("target_field")))
    return processor


def _clause(options: Mapping[str, Any], key: str, path: checks.Path) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    clause = checks.mapping(options.get(key) or {}, (*path, key))
    return clause, checks.mapping(clause.get("parameters") or {}, (*path, key, "parameters"))


def _normalization(options: Mapping[str, Any], version: tuple[int, int], path: checks.Path) -> Processor:
    checks.mapping(options, path, ("normalization", "combination", *_COMMON))
    normalization, bounds = _clause(options, "normalization", path)
    combination, parameters = _clause(options, "combination", path)
    techniques = ("min_max", "l2", "z_score") if version >= (3, 0) else ("min_max", "l2")
    technique = normalization.get("technique", "min_max")
    checks.one_of(technique, (*path, "normalization", "technique"), techniques)
    means = ("arithmetic_mean", "geometric_mean", "harmonic_mean")[: 1 if technique == "z_score" else 3]
    mean = checks.one_of(combination.get("technique", means[0]), (*path, "combination", "technique"), means)
    where = (*path, "normalization", "parameters")
    if version < (3, 0):  # bounds are accepted and ignored
        bounds = {}
    sides = ("lower_bounds", "upper_bounds")[: 0 if technique != "min_max" else 2 if version >= (3, 2) else 1]
    checks.mapping(bounds, where, sides)
    return Processor(
        normalization=technique,
        combination=mean,
        weights=_weights(parameters, ("weights",), (*path, "combination", "parameters")),
        lower_bounds=_bounds(bounds.get("lower_bounds"), "min_score", 0.0, (*where, "lower_bounds")),
        upper_bounds=_bounds(bounds.get("upper_bounds"), "max_score", 1.0, (*where, "upper_bounds")),
    )


def _score_ranker(options: Mapping[str, Any], version: tuple[int, int], path: checks.Path) -> Processor:
    checks.mapping(options, path, ("combination", *_COMMON))
    combination, parameters = _clause(options, "combination", path)
    path = (*path, "combination")
    checks.one_of(combination.get("technique", "rrf"), (*path, "technique"), ("rrf",))
    # Before 3.1 the constant counts only inside `parameters`, and there are no weights.
    modern = version >= (3, 1)
    weights = _weights(parameters, ("weights",) if modern else ("rank_constant",), (*path, "parameters"))
    constant = (combination if modern else parameters).get("rank_constant", 60)
    if isinstance(constant, str) and constant.isdecimal():
        constant = int(constant)
    if type(constant) is not int or not 1 <= constant <= 10_000:
        raise SettingError((*path, "rank_constant"), "rank constant must be in the interval between 1 and 10000")
    return Processor("rrf", "rrf", weights, rank_constant=constant, global_ranks=version >= (3, 5))


def _weights(parameters: Mapping[str, Any], valid: tuple[str, ...], path: checks.Path) -> tuple[float, ...] | None:
    if not checks.mapping(parameters, path, valid).get("weights"):
        return None
    path = (*path, "weights")
    weights = tuple(checks.number(each, path, -1e30) for each in checks.listed(parameters["weights"], path))
    if not all(0 <= weight <= 1 for weight in weights):
        raise SettingError(path, f"all weights must be in range [0.0 ... 1.0], submitted weights: {list(weights)}")
    if abs(f32(sum(weights)) - 1) > f32(0.01):
        problem = f"sum of weights for combination must be equal to 1.0, submitted weights: {list(weights)}"
        raise SettingError(path, problem)
    return weights


def _bounds(given: Any, key: str, default: float, path: checks.Path) -> tuple[Bound, ...] | None:
    if given is None:
        return None
    bounds = []
    for place, bound in enumerate(checks.listed(given, path)):
        where = (*path, place)
        mode = str(checks.mapping(bound, where, ("mode", key)).get("mode", "apply")).lower()
        score = checks.number(bound.get(key, default), (*where, key), -10_000, 10_000)
        bounds.append(Bound(checks.one_of(mode, (*where, "mode"), ("apply", "clip", "ignore")), score))
    return tuple(bounds)
