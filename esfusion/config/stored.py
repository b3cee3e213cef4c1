"""What a profile holds of its fit: the file that `tune` or `calibrate` wrote, and fingerprints of the queries."""

import hashlib
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from esfusion import checks
from esfusion.errors import SettingError
from esfusion.fusion.fitted import FORMAT_VERSION, Fitted

if TYPE_CHECKING:
    from esfusion.fusion.learned import Forest

_RECENT = 500  # searches whose scores are watched for drift
# Of more queries, those with the lowest fingerprints are kept. They are a fair sample, and keep the config short.
_MOST = 128


class _Versioned(msgspec.Struct):
    version: int


class Stored:
    """JSON has no such value, so a request cannot name a file."""

    def __init__(self, fitted: Fitted) -> None:
        self.fitted = fitted
        self.recent: dict[str, deque[float]] = {leg: deque(maxlen=_RECENT) for leg in fitted.legs}

    @cached_property
    def forest(self) -> "Forest":
        from esfusion.fusion.learned import Forest

        assert self.fitted.trees
        return Forest(self.fitted.trees)

    def require_legs(self, ids: Sequence[str]) -> None:
        if sorted(ids) != sorted(self.fitted.legs):
            theirs, ours = (" and ".join(sorted(each)) for each in (self.fitted.legs, ids))
            raise SettingError(("fusion", "fitted"), f"the file was fitted for {theirs}, but this search has {ours}")


def read_stored(file: Path, path: checks.Path) -> Stored:
    try:
        data = file.read_bytes()
        if (version := msgspec.json.decode(data, type=_Versioned).version) > FORMAT_VERSION:
            raise SettingError(path, f"{file} has format version {version}; upgrade esfusion to read it")
        return Stored(msgspec.json.decode(data, type=Fitted))
    except OSError as error:
        raise SettingError(path, f"cannot read {file}: {error.strerror}") from error
    except msgspec.DecodeError as error:
        raise SettingError(path, f"{file} is not a file that tune or calibrate wrote: {error}") from error


def fitted_on(texts: Iterable[str]) -> str:
    """Returns the setting's value for these queries."""
    return " ".join(sorted(set(map(_fingerprint, texts)))[:_MOST])


def share_fitted_on(setting: str | None, texts: Iterable[str]) -> float:
    """Returns the share of these queries that a profile was tuned on. It is an estimate if it kept only a sample."""
    sample = set((setting or "").split())
    if not sample:
        return 0.0
    highest = max(sample)
    known = [each in sample for each in map(_fingerprint, texts) if len(sample) < _MOST or each <= highest]
    return sum(known) / max(1, len(known))


def _fingerprint(text: str) -> str:
    # Any change here makes stored profiles forget their queries.
    return hashlib.sha256(" ".join(text.casefold().split()).encode(errors="replace")).hexdigest()[:8]
