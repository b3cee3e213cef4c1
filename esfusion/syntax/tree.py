"""The one value that every request syntax becomes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from esfusion.config.models import RerankerSpec
from esfusion.errors import EsfusionError
from esfusion.wire import Json

if TYPE_CHECKING:
    from esfusion.syntax.boosts import Boosts

BY_SCORE: tuple[Any, ...] = ("_score", {"_score": "desc"}, {"_score": {"order": "desc"}}, {"_score": {}})


@dataclass(frozen=True, slots=True, eq=False)
class Leg:
    """A query that the cluster runs. It is kept as written, in either engine's dialect."""

    query: Json
    # Elasticsearch's `knn` section or retriever, as {"knn": ...}: the best k of all shards, filtered first.
    section: bool = False
    filters: tuple[Any, ...] = ()  # its own and those of every ancestor
    name: str | None = None
    min_score: float | None = None
    options: Json = field(default_factory=dict)  # `sort`, `collapse` and the like
    added_for: str | None = None  # the text, if this is the kNN leg that esfusion added to a text search


class Shorthand(NamedTuple):
    """`query` and `fields` in place of children. Only the index's mapping can expand it."""

    text: str | None
    fields: list[str] | None
    normalizer: str | None
    filters: tuple[Any, ...]


class Pins(NamedTuple):
    stated: Json  # `ids` or `docs`
    leg: Leg  # finds them. It is no child, since it takes no part in fusion


class Diversity(NamedTuple):
    field: str
    size: int
    balance: float | None  # the request's `lambda`
    query_vector: list[Any] | None  # an embedder may fill it in later


class Reranking(NamedTuple):
    model: RerankerSpec
    field: str
    text: str
    may_fail: bool


@dataclass(frozen=True, slots=True, eq=False)
class Compound:
    # A retriever's type, "hybrid", or "sum" for top-level `query` and `knn`
    kind: str
    children: tuple["Node", ...]
    weights: tuple[float, ...] | None = None  # None if the request states none
    window: int | None = None  # `rank_window_size` or `pagination_depth`
    constant: int = 60
    normalizers: tuple[str, ...] = ()
    name: str | None = None
    min_score: float | None = None
    rescore: Any = None
    shorthand: Shorthand | None = None
    settings: Pins | Diversity | Reranking | None = None  # of a stage other than `rescorer`

    @property
    def is_stage(self) -> bool:
        """Whether it acts on one list, and does not fuse several."""
        return self.kind == "rescorer" or self.settings is not None

    @property
    def ends_list(self) -> bool:
        """Whether it is a stage that drops hits, so that no other match may follow its list."""
        has_threshold = isinstance(self.settings, Reranking) and self.min_score is not None
        return has_threshold or isinstance(self.settings, Diversity)


Node: TypeAlias = Leg | Compound


@dataclass(frozen=True, slots=True)
class HybridSearch:
    root: Compound
    body: Json  # the rest of the request, with what the URL says about it
    params: Mapping[str, str]  # the URL parameters that have no place in a body
    pipeline: Any = None  # a search pipeline's name or definition
    # Each feature that older engines refuse, with the version that brought it.
    newer: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    retriever: bool = False  # written as a retriever, which Elasticsearch checks more strictly
    boosts: "Boosts | None" = None  # around the fusion
    boosts_of_leg: bool = False  # they were written around the lexical leg, whose filters hold on it alone

    @property
    def added_leg(self) -> Leg | None:
        """The kNN leg that esfusion added, if this is a text search."""
        return next((leg for leg in self.root.children if isinstance(leg, Leg) and leg.added_for is not None), None)

    @property
    def start(self) -> int:
        return int(self.body.get("from", 0))

    def size(self, default: int = 10) -> int:
        return int(self.body.get("size", default))


def nodes(node: Node) -> Iterator[Node]:
    """A node and all below it, in request order."""
    yield node
    for child in node.children if isinstance(node, Compound) else ():
        yield from nodes(child)


def legs_of(node: Node) -> list[Leg]:
    return [each for each in nodes(node) if isinstance(each, Leg)]


def malformed(reason: str) -> EsfusionError:
    return EsfusionError(reason, kind="parsing_exception")


def as_list(value: Any) -> list[Any]:
    """Most places that take a list also take its only item."""
    return value if isinstance(value, list) else [] if value is None else [value]


def as_object(value: Any, name: str, keys: tuple[str, ...] | None = None) -> Json:
    if not isinstance(value, dict):
        raise malformed(f"[{name}] must be an object")
    for key in value if keys is not None else ():
        if keys is not None and key not in keys:
            raise malformed(f"[{name}] unknown field [{key}]; valid fields: {', '.join(keys)}")
    return value


def as_number(value: Any, name: str) -> float:
    """The engines also read a number from a string."""
    try:
        if not isinstance(value, bool) and abs(number := float(value)) < 3.4e38:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise malformed(f"[{name}] must be a number, found [{str(value)[:40]}]")


def as_int(value: Any, name: str) -> int:
    """The engines drop a fraction."""
    number = int(as_number(value, name))
    if abs(number) >= 2**31:
        raise malformed(f"[{name}] is out of range for an integer, found [{number}]")
    return number
