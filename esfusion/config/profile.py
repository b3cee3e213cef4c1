"""A profile: a named way to fuse."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from esfusion import checks
from esfusion.errors import SettingError, choices
from esfusion.fusion.rule import RULE_SETTINGS, Rule, read_rule

MAX_DEPTH = 10_000  # the engines' own limit on a kNN search's k

SETTINGS = ("profile", *RULE_SETTINGS, "depth", "on_leg_failure", "explain", "compat_version")
# compat takes its method from the request, and native leaves everything to the cluster.
_ALLOWED = {
    "compat": ("k", "weights", "depth", "on_leg_failure", "explain", "compat_version"),
    "native": (),
    "own": tuple(setting for setting in SETTINGS if setting not in ("profile", "compat_version")),
}


@dataclass(frozen=True, slots=True)
class Profile:
    name: str
    mode: str  # "compat", "native", or "own" for esfusion's own rules
    stated: Mapping[str, Any]  # the settings as given, which another profile can start from
    rule: Rule
    depth: int
    degrade: bool
    explain: bool
    compat_version: tuple[int, int] | None


def _build(name: str, mode: str, stated: Mapping[str, Any], path: checks.Path = ()) -> Profile:
    for key in stated:
        if key not in _ALLOWED[mode]:
            valid = ", ".join(_ALLOWED[mode]) or "none"
            raise SettingError((*path, key), f"does not apply to the profile {name}; valid settings: {valid}")
    on_failure = stated.get("on_leg_failure", "error")
    if mode == "compat" and "k" in stated:
        checks.whole(stated["k"], (*path, "k"), 1, 10_000)
    return Profile(
        name=name,
        mode=mode,
        stated=stated,
        rule=read_rule(stated, path),
        depth=checks.whole(stated.get("depth", 100), (*path, "depth"), 1, MAX_DEPTH),
        degrade=checks.one_of(on_failure, (*path, "on_leg_failure"), ("error", "degrade")) == "degrade",
        explain=checks.flag(stated.get("explain", False), (*path, "explain")),
        compat_version=_version(stated.get("compat_version"), (*path, "compat_version")),
    )


def _version(value: Any, path: checks.Path) -> tuple[int, int] | None:
    if value is None:
        return None
    match = re.fullmatch(r"(\d{1,2})\.(\d{1,2})(\.\d+)?", value) if isinstance(value, str) else None
    if not match:
        # As a number, 3.10 would be 3.1.
        raise SettingError(path, f'must be a version in quotes, such as "2.19", not {checks.shown(value)}')
    return int(match[1]), int(match[2])


BUILT_IN = {
    "auto": _build("auto", "own", {"method": "combsum"}),
    **{method: _build(method, "own", {"method": method}) for method in ("rrf", "combsum", "combmnz")},
    "compat": _build("compat", "compat", {}),
    "native": _build("native", "native", {}),
}


def read_profile(choice: Any, known: Mapping[str, Profile], otherwise: Profile, path: checks.Path) -> Profile:
    """A profile from its name, or from an object of settings.

    The object starts from its `profile`, else from the textbook if it has a `method`, else from `otherwise`.
    """
    if isinstance(choice, str):
        if choice not in known:
            raise SettingError(path, f"unknown profile {checks.shown(choice)}; {choices(choice, known)}")
        return known[choice]
    if not isinstance(choice, Mapping):
        raise SettingError(path, f"must be a profile's name or an object of settings, not {checks.shown(choice)}")
    stated = dict(checks.mapping(choice, path, SETTINGS))
    if "profile" in stated:
        where = (*path, "profile")
        base = read_profile(checks.text(stated.pop("profile"), where), known, otherwise, where)
    elif "method" in stated:
        return _build(str(stated["method"]), "own", stated, path)
    else:
        base = otherwise
    return _build(base.name, base.mode, {**base.stated, **stated}, path)
