"""An experiment on live traffic: its settings, and who takes part in which arm."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from esfusion import checks
from esfusion.errors import SettingError
from esfusion.wildcards import covered

TYPES = ("shadow", "split", "interleave")
SETTINGS = ("type", "index", "arms", "shares", "sample", "key_header", "log", "log_query_text")
NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"  # it travels in search ids, and so in headers and URLs
_CREDENTIALS = ("authorization", "proxy-authorization", "cookie")


@dataclass(frozen=True, slots=True)
class Experiment:
    name: str
    type: str
    patterns: tuple[str, ...]
    arms: tuple[str, ...]  # profile names, the control first
    shares: tuple[float, ...]  # a split's, adding up to 1; otherwise empty
    sample: float
    key_header: str  # in lower case
    log: Path
    log_query_text: bool

    def covers(self, indices: Sequence[str]) -> bool:
        return covered(indices, self.patterns)

    def in_sample(self, unit: str) -> bool:
        """Tells whether a key, or a search that has none, takes part. Raising `sample` keeps those who did."""
        return self._draw("sample", unit) < self.sample

    def arm_for(self, key: str) -> str:
        """Returns the profile that a split serves to this key."""
        return self.arms[bisect_right(list(accumulate(self.shares[:-1])), self._draw("arm", key))]

    def seed_for(self, key: str | None, search: str) -> int:
        """Returns the seed of an interleaving.

        `search` stands for the request, and is the same on each of its pages.
        """
        return int.from_bytes(_digest(self.name, "seed", f"{key or ''}\n{search}")[:4])

    def key_hash(self, key: str) -> str:
        return hash_key(self.name, key)

    def _draw(self, purpose: str, unit: str) -> float:
        return int.from_bytes(_digest(self.name, purpose, unit)[:6]) / 2**48


def hash_key(experiment: str, key: str) -> str:
    """Returns what the log holds in place of the key. It differs between experiments."""
    return _digest(experiment, "key", key)[:12].hex()


def _digest(experiment: str, purpose: str, unit: str) -> bytes:
    # Any change here moves the users of running experiments to other arms.
    return hashlib.sha256(f"{experiment}\n{purpose}\n{unit}".encode(errors="surrogatepass")).digest()


def read_experiment(name: Any, settings: Any, profiles: Collection[str], path: checks.Path) -> Experiment:
    """Reads one entry of `experiments:`. `path` leads to it, as in ("experiments", name)."""
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        problem = "a name must be text of up to 64 letters, digits, '_', '.' or '-' that starts with a letter or digit"
        raise SettingError(path, problem)
    given = {key: value for key, value in checks.mapping(settings, path, SETTINGS).items() if value is not None}
    if missing := [key for key in ("type", "index", "arms", "log") if key not in given]:
        raise SettingError(path, f"needs {', '.join(f'`{key}`' for key in missing)}")
    kind = checks.one_of(given["type"], (*path, "type"), TYPES)
    arms = _arms(given["arms"], kind, profiles, (*path, "arms"))
    if "shares" in given and kind != "split":
        raise SettingError((*path, "shares"), "applies only to a split; `sample` sets how much traffic takes part")
    return Experiment(
        name=name,
        type=kind,
        patterns=index_patterns(given["index"], (*path, "index")),
        arms=arms,
        shares=_shares(given.get("shares", [1] * len(arms)), arms, (*path, "shares")) if kind == "split" else (),
        sample=checks.number(given.get("sample", 1), (*path, "sample"), 0, 1),
        key_header=_key_header(given.get("key_header", "X-Esfusion-Key"), (*path, "key_header")),
        log=Path(checks.text(given["log"], (*path, "log"))),
        log_query_text=checks.flag(given.get("log_query_text", False), (*path, "log_query_text")),
    )


def index_patterns(given: Any, path: checks.Path) -> tuple[str, ...]:
    """Reads a pattern, several with commas between them, or a list of those."""
    patterns = given if isinstance(given, list) and given else [given]
    return tuple(part.strip() for each in patterns for part in checks.text(each, path).split(","))


def _arms(given: Any, kind: str, profiles: Collection[str], path: checks.Path) -> tuple[str, ...]:
    arms = tuple(checks.one_of(arm, (*path, place), profiles) for place, arm in enumerate(checks.listed(given, path)))
    if len(arms) < 2 or (len(arms) > 2 and kind != "split"):
        wanted = "two or more" if kind == "split" else "two"
        raise SettingError(path, f"type {kind} takes {wanted} profiles, the control first; got {len(arms)}")
    for arm in arms:
        if arms.count(arm) > 1:
            fix = f"to test it against itself, add a profile with `profile: {arm}` in it"
            raise SettingError(path, f"names {arm} twice; {fix}")
    return arms


def _shares(given: Any, arms: Sequence[str], path: checks.Path) -> tuple[float, ...]:
    shares = [checks.number(share, (*path, place)) for place, share in enumerate(checks.listed(given, path))]
    if len(shares) != len(arms):
        raise SettingError(path, f"got {len(shares)} shares for {len(arms)} arms; give one share per arm")
    if 0 in shares:
        raise SettingError(path, "must all be above 0; leave an arm out of `arms` instead")
    return tuple(share / sum(shares) for share in shares)


def _key_header(given: Any, path: checks.Path) -> str:
    header = checks.text(given, path).lower()
    if not re.fullmatch(r"[a-z0-9_-]+", header):
        raise SettingError(path, f"must be a header's name, such as X-Session-Id, not {checks.shown(given)}")
    if header in _CREDENTIALS:
        raise SettingError(path, f"{given} holds credentials; name a header that holds only a user or session id")
    return header
