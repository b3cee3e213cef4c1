"""How judgments name a document: by its id, or by its index and its id."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_BETWEEN = "\0"  # which no index has in its name


def name_of(index: str | None, id_: str) -> str:
    return f"{index}{_BETWEEN}{id_}" if index else id_


def index_and_id(name: str) -> tuple[str | None, str]:
    index, found, id_ = name.partition(_BETWEEN)
    return (index, id_) if found else (None, name)


def readable(name: str) -> str:
    return name.replace(_BETWEEN, "/", 1)


def judged_names(ranking: Iterable[Sequence[Any]], grades: Mapping[str, float]) -> list[str]:
    """Returns the names under which to look up a ranking's grades. Each hit starts with its index and its id.

    A grade that names no index goes to the first hit with its id, so that it counts only once.
    """
    names: dict[str, None] = {}
    for index, id_ in dict.fromkeys((hit[0], hit[1]) for hit in ranking):
        full = name_of(index, id_)
        names[full if full in grades or id_ in names else id_] = None
    return list(names)


def given_grade(hit: Sequence[Any], grades: Mapping[str, float]) -> float | None:
    """Returns the grade of a hit that starts with its index and its id, if it has one."""
    return grades.get(name_of(hit[0], hit[1]), grades.get(hit[1]))


def grade_of(hit: Sequence[Any], grades: Mapping[str, float]) -> float:
    return given_grade(hit, grades) or 0
