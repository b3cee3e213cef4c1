"""A fusion rule, as read from settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from esfusion import checks
from esfusion.errors import SettingError
from esfusion.fusion.combine import COMBINERS, Weights
from esfusion.fusion.normalize import NORMALIZERS, OPTIONS

T = TypeVar("T")
# A leg's least score, or None for no least. "auto" finds it from the index for a leg that esfusion adds.
Floor: TypeAlias = float | Literal["auto"] | None

RULE_SETTINGS = ("method", "normalize", "k", "weights", "ties", "stable_ties", "floor", "min_hits", "retriever")


class Normalizer(NamedTuple):
    name: str
    options: Mapping[str, Any] = {}


@dataclass(frozen=True, slots=True)
class Rule:
    """A setting that can differ by leg is one value for all of them, or a list."""

    method: str = "rrf"
    normalize: Normalizer | list[Normalizer] = Normalizer("minmax")  # noqa: RUF009
    k: float = 60
    weights: tuple[float, ...] | Mapping[str, float] | None = None  # in order, or by a leg's kind or name
    shared_ranks: bool = False
    stable_ties: bool = False
    floor: Floor | list[Floor] | Mapping[str, Floor] = "auto"
    min_hits: int | list[int] = 1
    retriever: int = 0  # under `cascade`, the leg that retrieves

    @property
    def reads_scores(self) -> bool:
        return self.method != "rrf"


class LegRule(NamedTuple):
    """What a rule says of one leg."""

    weight: float
    normalizer: Normalizer
    floor: float | None
    min_hits: int
    finds_floor: bool = False  # for each query, if esfusion added this leg


def read_rule(settings: Mapping[str, Any], path: checks.Path = ()) -> Rule:
    """The rule in these settings, checked. Keys that are not a rule's are left to the caller."""

    def by_leg(key: str, default: Any, read: Callable[[Any, checks.Path], T]) -> T | list[T]:
        value = settings.get(key, default)
        if isinstance(value, list | tuple):
            return [read(each, (*path, key, place)) for place, each in enumerate(value)]
        return read(value, (*path, key))

    weights = settings.get("weights")
    if isinstance(weights, Mapping):
        weights = {str(leg): checks.number(weight, (*path, "weights", leg)) for leg, weight in weights.items()}
    elif weights is not None:
        where = (*path, "weights")
        weights = tuple(checks.number(weight, where) for weight in checks.listed(weights, where))
    floor: Any = settings.get("floor")
    if isinstance(floor, Mapping):
        floor = {str(leg): _floor(each, (*path, "floor", leg)) for leg, each in floor.items()}
    else:
        floor = "auto" if floor is None else by_leg("floor", None, _floor)
    return Rule(
        method=checks.one_of(settings.get("method", "rrf"), (*path, "method"), COMBINERS),
        normalize=by_leg("normalize", "minmax", _normalizer),
        k=checks.number(settings.get("k", 60), (*path, "k")),
        weights=weights,
        shared_ranks=checks.one_of(settings.get("ties", "distinct"), (*path, "ties"), ("distinct", "shared"))
        == "shared",
        stable_ties=checks.flag(settings.get("stable_ties", False), (*path, "stable_ties")),
        floor=floor,
        min_hits=by_leg("min_hits", 1, lambda value, at: checks.whole(value, at, 0)),
        retriever=checks.whole(settings.get("retriever", 0), (*path, "retriever"), 0),
    )


def _floor(given: Any, path: checks.Path) -> Floor:
    if given is None or given == "none":
        return None
    if given == "auto":
        return "auto"
    if isinstance(given, str | bool):
        raise SettingError(path, f"must be a number, auto or none, not {checks.shown(given)}")
    return checks.number(given, path, -1e30)


def _normalizer(given: Any, path: checks.Path) -> Normalizer:
    if not isinstance(given, Mapping):
        return Normalizer(checks.one_of(given, path, NORMALIZERS))
    name = checks.one_of(given.get("name"), (*path, "name"), NORMALIZERS)
    if name == "quantile":
        checks.mapping(given, path, ("name", "target", "quantiles"))
        target = checks.one_of(given.get("target", "uniform"), (*path, "target"), ("uniform", "gaussian"))
        stated: dict[str, Any] = {"target": target}
        if "quantiles" in given:
            where = (*path, "quantiles")
            listed = checks.listed(given["quantiles"], where)
            stated["quantiles"] = sorted(checks.number(each, where, -1e30) for each in listed)
            if len(stated["quantiles"]) < 2:
                raise SettingError(where, "needs at least two")
        return Normalizer(name, stated)
    least = OPTIONS.get(name, {})
    checks.mapping(given, path, ("name", *least))
    options = {key: checks.number(given[key], (*path, key), least[key]) for key in least if key in given}
    if options.get("upper", float("inf")) <= options.get("lower", float("-inf")):
        raise SettingError((*path, "upper"), "must be above `lower`")
    return Normalizer(name, options)


def one_for_each(given: Sequence[T], what: str, names: Sequence[str], path: checks.Path) -> Sequence[T]:
    if len(given) != len(names):
        many, one = ("weights", "weight") if what == "weights" else ("values", "value")
        problem = f"got {len(given)} {many} for {len(names)} legs ({', '.join(names)})"
        raise SettingError((*path, what), f"{problem}; give one {one} per leg")
    return given


def _keys_of_legs(by_leg: Mapping[str, Any], names: Sequence[str], ids: Sequence[str]) -> list[str | None]:
    """Returns each leg's key in a setting: its id, else its name, else its kind."""
    keys = ((leg, name, leg.partition(":")[0]) for leg, name in zip(ids, names, strict=True))
    return [next((key for key in each if key in by_leg), None) for each in keys]


def _floors_in_order(
    floors: Mapping[str, Floor], names: Sequence[str], ids: Sequence[str], path: checks.Path
) -> list[Floor]:
    keys = _keys_of_legs(floors, names, ids)
    if unknown := [key for key in floors if key not in keys]:
        raise SettingError(path, f"is for {' and '.join(unknown)}, but the legs are {' and '.join(ids)}")
    return ["auto" if key is None else floors[key] for key in keys]


def _in_order(weights: Mapping[str, float], names: Sequence[str], ids: Sequence[str], path: checks.Path) -> list[float]:
    keys = _keys_of_legs(weights, names, ids)
    if set(keys) != weights.keys():
        raise SettingError(path, f"are for {' and '.join(weights)}, but the legs are {' and '.join(ids)}")
    return [weights[str(key)] for key in keys]


def leg_rules(
    rule: Rule, names: Sequence[str], path: checks.Path, stated_weights: Weights | None = None, ids: Sequence[str] = ()
) -> list[LegRule]:
    """The rule for each of these legs. The rule's weights replace those that a request stated."""
    weights = stated_weights if rule.weights is None else rule.weights
    if isinstance(weights, Mapping):
        weights = _in_order(weights, names, ids or names, (*path, "weights"))
    cascade = rule.method == "cascade"
    if cascade and rule.retriever >= len(names):
        raise SettingError((*path, "retriever"), f"there are only {len(names)} legs, counted from 0")
    if weights is None:  # in a cascade, the other legs decide the order
        weights = [float(not cascade or place != rule.retriever) for place in range(len(names))]

    def spread(what: str, value: Any) -> Sequence[Any]:
        return one_for_each(value, what, names, path) if isinstance(value, list) else [value] * len(names)

    normalizers = spread("normalize", rule.normalize if rule.reads_scores else Normalizer("rank"))
    floors: Sequence[Floor]
    if isinstance(rule.floor, Mapping):
        floors = _floors_in_order(rule.floor, names, ids or names, (*path, "floor"))
    else:
        floors = spread("floor", rule.floor)
    stated_floors = [None if floor == "auto" else floor for floor in floors]
    columns = normalizers, stated_floors, spread("min_hits", rule.min_hits), [floor == "auto" for floor in floors]
    return [LegRule(*row) for row in zip(one_for_each(weights, "weights", names, path), *columns, strict=True)]
