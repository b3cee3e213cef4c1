"""Team-draft interleaving (Radlinski, Kurup and Joachims, CIKM 2008)."""

import random
from collections.abc import Hashable, Iterable
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


def interleave(first: Iterable[Key], second: Iterable[Key], seed: int) -> list[tuple[Key, int | None]]:
    """Returns every hit of two rankings once, each with its team: 0 for `first`, 1 for `second`, None for neither.

    In each round a coin decides who picks first, and both take their best hit that is still free. A hit credits a team
    only if the other was as likely to fill its place. So the rankings' common prefix credits neither, nor does what is
    left when one runs out.

    The first n hits and their teams depend only on the seed and on the first n of each ranking, so pages join up.
    """
    # Best last, since a dict gives up its last key and any named key cheaply.
    free = [dict.fromkeys(reversed(dict.fromkeys(ranking))) for ranking in (first, second)]
    order: list[tuple[Key, int | None]] = []

    def pick(team: int, credited: bool) -> None:
        hit, _ = free[team].popitem()
        free[1 - team].pop(hit, None)
        order.append((hit, team if credited else None))

    def agree() -> bool:
        return next(reversed(free[0])) == next(reversed(free[1]))

    while all(free) and agree():
        pick(0, credited=False)
    coin = random.Random(seed).random
    while all(free):
        opener = 1 if coin() < 0.5 else 0
        one_may_run_out = agree() and min(map(len, free)) == 1
        pick(opener, credited=True)
        if not one_may_run_out:
            pick(1 - opener, credited=True)
    return order + [(hit, None) for rest in free for hit in reversed(rest)]
