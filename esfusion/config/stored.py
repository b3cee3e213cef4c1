"""A file that `tune` or `calibrate` wrote, as a profile holds it."""

from collections import deque
from collections.abc import Sequence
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
