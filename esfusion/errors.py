"""The errors that esfusion raises itself."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class EsfusionError(Exception):
    """A failure whose message names the cause. It carries what an HTTP answer needs."""

    def __init__(self, reason: str, *, status: int = 400, kind: str = "illegal_argument_exception") -> None:
        super().__init__(reason)
        self.status = status
        self.kind = kind

    def body(self) -> dict[str, Any]:
        """This error in the engines' format."""
        cause = {"type": self.kind, "reason": str(self)}
        return {"error": {"root_cause": [cause], **cause}, "status": self.status}


class SettingError(EsfusionError, ValueError):
    """A wrong setting. `path` leads to its key, so a file's reader can add the line."""

    def __init__(self, path: tuple[str | int, ...], problem: str) -> None:
        super().__init__(f"{'.'.join(map(str, path))}: {problem}" if path else problem)
        self.path = path
        self.problem = problem


class Unsupported(EsfusionError):
    """A valid search that cannot be fused. If it worked without esfusion, it may be forwarded instead."""

    def __init__(self, feature: str, why: str = "", reason: str = "unsupported") -> None:
        super().__init__(f"[{feature}] is not supported in a fused search" + (f": {why}" if why else ""))
        self.feature = feature
        self.reason = reason  # one word, for the header `X-Esfusion`


class OverLimit(EsfusionError):
    """A request past one of the config's `limits` or `timeouts`."""

    def __init__(self, setting: str, problem: str, status: int = 400, kind: str = "illegal_argument_exception") -> None:
        super().__init__(f"{problem}; esfusion's setting for this is {setting}", status=status, kind=kind)
        self.setting = setting


class MissingExtra(EsfusionError, ImportError):
    """A feature's optional packages are not installed."""


def choices(wrong: object, valid: Iterable[str]) -> str:
    """The end of a message about a wrong name: the nearest valid one, and all of them."""
    import difflib

    names = list(valid)
    near = difflib.get_close_matches(str(wrong)[:100] if isinstance(wrong, str | int | float) else "", names, n=1)
    return (f"did you mean {near[0]}? " if near else "") + f"valid choices: {', '.join(names)}"


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of a feature, so that a missing package names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        problem = f"{error.name} is not installed. It comes with esfusion's [{extra}] extra"
        raise MissingExtra(f'{problem}: run pip install ".[{extra}]" in the esfusion checkout') from error
