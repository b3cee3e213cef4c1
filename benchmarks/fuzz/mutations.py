"""Seeded changes to a document's structure, and to its bytes."""

import copy
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

TEXTS = (
    *("", " ", "*", "**", ".", "a.", ".a", "a..b", "-", ",", "^", "text^", "text^-1", "text^1e39", "[", "{", "\\", "%"),
    *("0", "-1", "1.5", "1e3", "1e999", "NaN", "Infinity", "true", "null", "²", "٣", "1_0", "9" * 5000, "x" * 2000),
    *("\0", "a\nb", "\u2028", "\ufeff", "\u202e", "İß", "🦊", "e\u0301", '"', "_id", "_score", "_none_", "_all"),
)
# Nothing lies between 10,001 and 2**31, because an engine sets aside memory by some of the numbers that it is given.
NUMBERS = (
    *(0, 1, -1, 2, 3, 99, 201, 10_000, 10_001, -60, -(2**31), 2**31, 2**63, 2**64, 10**30, 10**400),
    *(0.0, -0.0, 0.5, -0.5, 1e-9, 1e-30, 1e-45, 1e-300, 5e-324, 1e19, 1e30, -1e30, 3e38, 1e39, 1e308, -1e308),
)
_OTHERS: tuple[Any, ...] = (None, None, True, False, [], {}, [[]], [{}], [None], [0], [""], {"": {}}, {"a": None})
_EXTREMES = (0.0, 1e-45, 1e-30, 1e-9, 1e19, 1e30, 1e30, 3e38, 3e38, 5e-324, -1e30)
_AGAIN, _HALF = "AGAINKEY", "HALFAPAIR"
_TOKEN = re.compile(r"""["']?TOKEN(\d+)X["']?""")


class Dice(random.Random):
    def sometimes(self, chance: float) -> bool:
        return self.random() < chance

    def one(self, *options: Any) -> Any:
        return copy.deepcopy(self.choice(options))

    def some(self, chance: float, **options: Any) -> dict[str, Any]:
        """Each of these settings with that chance. A function gives a value, and a tuple a choice of them."""
        return {
            key: value() if callable(value) else self.one(*value) if isinstance(value, tuple) else value
            for key, value in options.items()
            if self.sometimes(chance)
        }


@dataclass(frozen=True)
class Format:
    tokens: Sequence[str]  # values as text, which no library would write
    noise: Sequence[bytes]  # to put anywhere
    keys: Sequence[str]

    def mutate(self, dice: Dice, document: Any) -> Any:
        """Makes one change, in place unless it is to the whole. `written` finishes it."""
        holder = [document]
        places = list(_places(holder))
        # By name first, so that a rare setting is changed as often as one that each leg has.
        name = dice.choice(sorted({str(key) for _, key in places}))
        parent, key = dice.choice([place for place in places if str(place[1]) == name])
        old, change = parent[key], dice.random()
        if change < 0.75 or parent is holder:
            other, other_key = dice.choice(places)
            parent[key] = self._instead(dice, old, other[other_key])
        elif change < 0.85:
            del parent[key]
        elif isinstance(parent, list):
            parent.extend(copy.deepcopy(old) for _ in range(dice.one(1, 1, 2, 7)))
        elif change < 0.88:
            parent[key + _AGAIN] = copy.deepcopy(old)
        elif change < 0.94:
            parent[dice.one(dice.choice(self.keys), dice.choice(TEXTS), self._token(dice))] = parent.pop(key)
        else:
            parent[dice.choice(self.keys)] = self._instead(dice, copy.deepcopy(old), old)
        return holder[0]

    def stretch(self, dice: Dice, document: Any) -> None:
        """Gives some values extreme ones of their own type, which gets past most checks and into the arithmetic."""
        places = list(_places(document))
        numbers = [(parent, key) for parent, key in places if type(parent[key]) in (int, float)]
        texts = [(parent, key) for parent, key in places if isinstance(parent[key], str)]
        scaling = [(parent, key) for parent, key in numbers if type(parent[key]) is float and isinstance(key, str)]
        for parent, key in dice.sample(scaling, min(len(scaling), dice.randint(0, 3))):
            parent[key] = dice.choice(_EXTREMES)
        for parent, key in dice.sample(numbers, min(len(numbers), dice.one(0, 1, 1))):
            parent[key] = dice.choice(_EXTREMES if type(parent[key]) is float else (0, 0, 1, 2, 200, 10_000))
        for parent, key in dice.sample(texts, min(len(texts), dice.one(0, 0, 1))):
            parent[key] = dice.one(dice.choice(TEXTS), f"{parent[key]} {dice.choice(TEXTS)}", parent[key] + _HALF)

    def _instead(self, dice: Dice, old: Any, other: Any) -> Any:
        if isinstance(old, int | float | str) and not isinstance(old, bool) and dice.sometimes(0.45):
            return dice.choice(TEXTS if isinstance(old, str) else NUMBERS)
        way = dice.choice(("text", "number", "empty", "empty", "token", "swap", "wrap", "unwrap"))
        if way == "wrap":
            return dice.one([old], [old, old], {dice.choice(self.keys): old}, {"bool": {"must": old}})
        if way == "unwrap" and old and isinstance(old, dict | list):
            return dice.choice(list(old.values()) if isinstance(old, dict) else old)
        pools = {"text": TEXTS, "number": NUMBERS, "token": [self._token(dice)], "swap": [other]}
        return dice.one(*pools.get(way, _OTHERS))

    def _token(self, dice: Dice) -> str:
        return f"TOKEN{dice.randrange(len(self.tokens))}X"

    def written(self, text: str) -> str:
        """Puts in the tokens and repeated keys that `mutate` could only mark."""
        return _TOKEN.sub(lambda match: self.tokens[int(match[1])], text.replace(_AGAIN, "").replace(_HALF, r"\ud83e"))

    def damage(self, dice: Dice, data: bytes) -> bytes:
        at = dice.randrange(len(data) + 1)
        if dice.sometimes(0.5):  # between two tokens, where more of them leave it readable
            at = dice.choice([0, len(data), *(match.end() for match in re.finditer(rb"[:,{\[] ?|\n", data))])
        before, after, noise, span = data[:at], data[at:], dice.choice(self.noise), dice.randint(1, 12)
        return dice.choice(
            [
                before,
                before + after[1:],
                before + after[span:],
                before + after[:span] + after,
                before + bytes(byte ^ dice.one(0x20, 0x80) for byte in after[:1]) + after[1:],
                before + noise + after[1:],
                *[before + noise + after] * 4,
            ]
        )


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])
