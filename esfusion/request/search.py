"""The one value that every request syntax becomes."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from esfusion.config.models import RerankerSpec
from esfusion.request import queries
from esfusion.request.boosts import Boosts
from esfusion.request.text import Text, scored_texts
from esfusion.request.view import View
from esfusion.wire import Json, VectorOf

_KNN_NUMBERS = {"k", "num_candidates", "boost", "similarity", "min_score"}
_OF_PLAIN_KNN = _KNN_NUMBERS | {"field", "query_vector", "vector", "filter", "_name", "method_parameters"}


@dataclass(frozen=True, eq=False)
class Leg:
    """A query that the cluster runs. It is kept as written, in either engine's dialect."""

    query: Json
    # Elasticsearch's `knn` section or retriever, as {"knn": ...}: the best k of all shards, filtered first.
    section: bool = False
    filters: tuple[Any, ...] = ()  # its own and those of every ancestor
    name: str | None = None
    min_score: float | None = None
    options: Json = field(default_factory=dict)  # `sort`, `collapse` and the like
    text: Text | None = None  # what a lexical leg looks for

    @cached_property
    def is_vector(self) -> bool:
        return queries.is_vector(self.query)

    @cached_property
    def vector_fields(self) -> list[str]:
        return queries.vector_fields(self.query)

    @cached_property
    def keys(self) -> frozenset[str]:
        """Every key in its query and its filters."""
        return frozenset(key for key, _ in queries.members_in([self.query, self.filters]))

    @cached_property
    def nearest(self) -> "Nearest | None":
        return None if self.options else Nearest.of(self.query, self.filters)

    @property
    def annotates(self) -> bool:
        """Whether it adds names or inner hits to the documents that it matches."""
        return bool(self.name or "_name" in self.keys or "inner_hits" in self.keys)


class Nearest(NamedTuple):
    """A kNN search that needs nothing but a field's vectors, and so can run wherever those are."""

    field: str
    vector: Any
    k: int | None
    beam: int
    filters: Sequence[Any]
    least: float  # of a score, before the boost
    boost: float
    name: Any

    @classmethod
    def of(cls, query: Any, filters: Sequence[Any] = ()) -> "Nearest | None":
        kind, spec = queries.clause(query)
        has_one_must = len(queries.as_list(spec.get("must"))) == 1
        if kind == "bool" and has_one_must and spec.keys() <= {"must", "filter", "must_not"}:
            others = {key: value for key, value in spec.items() if key != "must"}
            return cls.of(queries.as_list(spec["must"])[0], [*filters, *[{"bool": others}] * bool(others)])
        if kind == "nested" and spec.keys() <= {"path", "query", "score_mode", "ignore_unmapped"}:
            return cls.of(spec.get("query"), filters)
        field, given = (spec["field"], spec) if queries.is_elastic(spec) else queries.clause(spec)
        vector = given.get("query_vector", given.get("vector"))
        if kind != "knn" or not given.keys() <= _OF_PLAIN_KNN or not isinstance(vector, list | VectorOf):
            return None
        numbers = {key: queries.as_number(given[key], key) for key in given.keys() & _KNN_NUMBERS}
        least = (1 + numbers["similarity"]) / 2 if "similarity" in numbers else numbers.get("min_score", 0.0)
        return cls(
            *(field, vector, int(numbers["k"]) if "k" in numbers else None, int(numbers.get("num_candidates", 0))),
            *([*filters, *queries.as_list(given.get("filter"))], least, numbers.get("boost", 1.0), given.get("_name")),
        )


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
    query_vector: list[Any] | VectorOf | None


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


@dataclass(frozen=True)
class Search:
    syntax: str  # "text" if esfusion added its kNN leg, and else as `syntax_of` names it
    root: Compound  # the legs, and how the request fuses them
    view: View
    params: Mapping[str, str]  # the URL parameters that have no place in a body
    pipeline: Any = None  # a search pipeline's name or definition
    boosts: Boosts | None = None  # around the fusion
    boosts_of_leg: bool = False  # they were written around the lexical leg, whose filters hold on it alone
    requires_every_word: bool = False  # of a text search's text
    before_clicks: Sequence[Leg] = ()  # a text search's legs without its filters on the fields of its facets
    # Each feature that older engines refuse, with the version that brought it.
    newer: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    @cached_property
    def legs(self) -> list[Leg]:
        return legs_of(self.root)

    @property
    def pinning_legs(self) -> list[Leg]:
        """The legs that find the documents of `pinned` retrievers, and take no part in fusion."""
        settings = (node.settings for node in nodes(self.root) if isinstance(node, Compound))
        return [each.leg for each in settings if isinstance(each, Pins)]

    @property
    def text(self) -> Text | None:
        """The user's words, for every step that reads them."""
        return next((leg.text for leg in self.legs if leg.text), None)

    @cached_property
    def annotates(self) -> bool:
        """Whether a leg or a boost may have names or inner hits, which must show on the hits."""
        around = queries.members_in(self.boosts.around({})) if self.boosts else ()
        has_named_node = any(node.name for node in nodes(self.root))
        is_named = has_named_node or any(key in ("_name", "inner_hits") for key, _ in around)
        return is_named or any(leg.annotates for leg in self.legs)

    @cached_property
    def names(self) -> dict[Node, str]:
        """What each node is called in `explain` and in errors: its `_name`, or else its kind, made unique."""
        names: dict[Node, str] = {}
        last_number: dict[str, int] = {}  # for each name that is taken
        for node in nodes(self.root):
            base = node.name or _kind_of(node)
            name, number = base, last_number.get(base, 1)
            while name in last_number:
                number += 1
                name = f"{base}_{number}"
            names[node] = name
            last_number[name] = 1
            last_number[base] = number
        return names


class LegTraits(NamedTuple):
    """What ranking knows of a fusion's child besides its hits."""

    kind: str  # "lexical", "knn", or a compound's kind
    id: str  # the kind and what it searches, such as "knn:embedding", which is the same wherever the leg stands
    text: Text | None = None
    is_sorted: bool = False
    vector: Sequence[float] | VectorOf | None = None  # a kNN leg's query vector, unless the cluster makes it


def traits_of(children: Sequence[Node]) -> list[LegTraits]:
    traits, seen = [], Counter[str]()
    for child in children:
        name = _id_of(child) if isinstance(child, Leg) else child.kind
        seen[name] += 1
        each = LegTraits(_kind_of(child), name if seen[name] == 1 else f"{name}#{seen[name]}")
        if isinstance(child, Leg):
            vector = queries.query_vector(child.query) if child.is_vector else None
            each = each._replace(text=child.text, is_sorted="sort" in child.options, vector=vector)
        traits.append(each)
    return traits


def _kind_of(node: Node) -> str:
    return node.kind if isinstance(node, Compound) else "knn" if node.is_vector else "lexical"


def _id_of(leg: Leg) -> str:
    """Names a leg by the fields that it searches. Configs and fitted files hold these names, so they cannot change."""
    kind, spec = queries.clause(leg.query)
    if leg.is_vector and not queries.find(leg.query, "has_child", "has_parent", "script_score"):
        return f"knn:{','.join(sorted(leg.vector_fields))}".rstrip(":")
    if not leg.is_vector and (texts := scored_texts(leg.query)):
        return f"lexical:{','.join(sorted(texts[0].fields))}".rstrip(":")
    if kind in ("term", "terms", "neural_sparse", "text_expansion", "weighted_tokens"):
        return ":".join(["lexical", kind, *(key for key in spec if key not in ("boost", "_name"))])
    return f"lexical:{kind}:{spec.get('field')}" if kind == "sparse_vector" else f"lexical:{kind}".rstrip(":")


def nodes(node: Node) -> Iterator[Node]:
    """Yields a node and all below it, in request order."""
    yield node
    for child in node.children if isinstance(node, Compound) else ():
        yield from nodes(child)


def legs_of(node: Node) -> list[Leg]:
    return [each for each in nodes(node) if isinstance(each, Leg)]


def with_legs(node: Compound, change: Callable[[Leg], Leg]) -> Compound:
    """Returns the tree with each leg changed, including those that find pinned documents."""
    children = tuple(change(child) if isinstance(child, Leg) else with_legs(child, change) for child in node.children)
    pins = node.settings
    settings = pins._replace(leg=change(pins.leg)) if isinstance(pins, Pins) else pins
    return replace(node, children=children, settings=settings)
