"""Elasticsearch's checks of a parsed retriever, in its order and its words."""

from collections.abc import Iterator

from esfusion.errors import EsfusionError
from esfusion.request.queries import as_list
from esfusion.request.search import Compound, Diversity, Leg, Node, Search, legs_of
from esfusion.request.view import BY_SCORE

_CONFLICTS = ("query", "knn", "search_after", "terminate_after", "sort", "rescore")


def invalid(*failures: str) -> EsfusionError:
    listed = "".join(f"{number}: {failure};" for number, failure in enumerate(failures, start=1))
    return EsfusionError(f"Validation Failed: {listed}", kind="action_request_validation_exception")


def validate(search: Search, version: tuple[int, int] | None) -> None:
    """With a version, all that it would check. Without one, only what no profile can make sense of."""
    if version:
        _check_knn(search, version)
    failures = list(_failures(search.root, search, strict=version is not None))
    keys = _CONFLICTS if version else _CONFLICTS[:2]
    if conflicts := [key for key in keys if key in search.view.rest]:
        failures.append(f"cannot specify [retriever] and [{', '.join(conflicts)}]")
    if failures:
        raise invalid(*failures)


def check_version(search: Search, engine: str, version: tuple[int, int]) -> None:
    for feature, since in search.newer.items():
        if version < since or (since == (8, 19) and version == (9, 0)):  # 8.19 came out with 9.1
            raise EsfusionError(
                f"[{feature}] is not supported by {engine} {version[0]}.{version[1]}, which compat copies; "
                f'set fusion.compat_version to "{since[0]}.{since[1]}" or later to use it'
            )


def _check_knn(search: Search, version: tuple[int, int]) -> None:
    required = () if search.syntax != "retriever" else ("k", "num_candidates") if version < (9, 5) else ("k",)
    for spec in (leg.query["knn"] for leg in legs_of(search.root) if leg.section):
        if missing := [key for key in required if key not in spec]:
            raise EsfusionError(f"Required [{', '.join(missing)}]")
        if spec["k"] < 1:
            raise EsfusionError("[k] must be greater than 0")
        if spec.get("num_candidates", 10_000) < spec["k"]:
            raise EsfusionError("[num_candidates] cannot be less than [k]")
        if spec.get("num_candidates", 0) > 10_000:
            raise EsfusionError("[num_candidates] cannot exceed [10000]")


def _window(node: Compound) -> str:
    return f"[{'window_size' if node.kind == 'rescorer' else 'rank_window_size'}: {node.window}]"


def _failures(node: Compound, search: Search, strict: bool) -> Iterator[str]:
    kind, window = node.kind, node.window or 0
    if isinstance(node.settings, Diversity):
        yield from _diversity_failures(node.settings, window)
        strict = False  # these checks take the place of the usual ones
    if strict and kind == "pinned" and not _is_by_score(node.children[0]):
        yield "[pinned] retriever only supports sorting by score"
    if strict and search.view.stated_size is not None and search.view.size > window:
        yield f"[{kind}] requires {_window(node)} be greater than or equal to [size: {search.view.size}]"
    if strict and search.view.scroll is not None:
        yield f"cannot specify [{kind}] and [scroll]"
    if window < 0:
        yield f"[rank_window_size] parameter cannot be negative, found [{window}]"
    for child in node.children:
        if isinstance(child, Compound):
            yield from _failures(child, search, strict)
            if strict and kind != "pinned" and window > (child.window or 0):
                sub = f"its sub retriever's {child.kind} {_window(child)}"
                yield f"[{kind}] requires {_window(node)} to be smaller than or equal to {sub}"
    yield from _shorthand_failures(node)


def _is_by_score(node: Node) -> bool:
    return not isinstance(node, Leg) or all(key in BY_SCORE for key in as_list(node.options.get("sort")))


def _diversity_failures(settings: Diversity, window: int) -> Iterator[str]:
    mmr = "[diversify] MMR result diversification"
    if settings.size < 1:
        yield f"{mmr} [size] of {settings.size} must be greater than zero"
    if settings.size > window:
        yield f"{mmr} [size] of {settings.size} cannot be greater than the [rank_window_size] of {window}"
    if settings.balance is None or not 0 <= settings.balance <= 1:
        given = "null" if settings.balance is None else settings.balance
        yield f"{mmr} must have a [lambda] between 0.0 and 1.0. The value provided was {given}"


def _shorthand_failures(node: Compound) -> Iterator[str]:
    kind = node.kind
    text, fields, normalizer, _ = node.shorthand or (None, None, None, None)
    if text is None and fields is not None:
        yield f"[{kind}] [query] must be provided when [fields] is specified"
    if text == "":
        yield f"[{kind}] [query] cannot be empty"
    if fields == []:
        yield f"[{kind}] [fields] cannot be empty"
    if node.shorthand and node.children:
        yield f"[{kind}] cannot combine [retrievers] and [query]"
    if not node.shorthand and not node.children:
        yield f"[{kind}] must provide [retrievers] or [query]"
    if kind == "linear" and text is not None and not normalizer:
        yield "[linear] [normalizer] must be provided when [query] is specified"
