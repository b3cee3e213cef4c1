"""Writes a fitted profile into a config file, and leaves the rest of that file as it is."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec
import yaml

from esfusion.config.file import load_config
from esfusion.config.settings import KEYS
from esfusion.config.stored import fitted_on
from esfusion.errors import EsfusionError
from esfusion.tuning.config_text import Origin, derived_text, with_profile
from esfusion.tuning.study import Choice
from esfusion.tuning.tune import TuningResult
from esfusion.wire import Json
from esfusion.writing import write_atomically


def check_writable(out: Path, name: str) -> None:
    """Fails before the slow work, if `save` would after it."""
    if not all(folder.is_dir() and os.access(folder, os.W_OK) for folder in _folders(out)):
        raise EsfusionError(f"cannot write {out}: its folder does not exist, or is not writable")
    if out.exists():
        _edited(out, name, {})


def chosen(outcome: TuningResult, texts: Iterable[str]) -> Choice:
    """Returns the outcome's choice. If it was fitted on these queries, it remembers them for `compare`."""
    if not outcome.is_fitted:
        return outcome.choice
    return replace(outcome.choice, settings=outcome.choice.settings | {"fitted_on": fitted_on(texts)})


def remarks_on(inherited: Json) -> list[str]:
    """Says which settings came from the rule's profile, and which of them the figures leave out."""
    remarks = [f"It keeps {', '.join(inherited)} from the rule's profile."] if inherited else []
    if later := [key for key in inherited if key in ("dedup_by", "max_per", "rerank")]:
        remarks.append(f"The figures are for the fused list, before {' and '.join(later)}.")
    return remarks


def save(out: Path, name: str, choice: Choice, origin: Origin) -> Json:
    """Writes the profile, and returns its settings. A new file starts as the origin's config."""
    settings = dict(choice.settings)
    if choice.failure and (present := _replaced(out, name, settings, origin)):
        why = f"so that a failed fit does not replace the profile {present}"
        raise EsfusionError(f"wrote nothing, {why}: {choice.failure}")
    if origin.is_text and not origin.has_the_rules_legs and isinstance(settings.get("weights"), dict):
        # The rule also fuses searches of other fields, which a weight for `lexical:title` would not fit.
        settings["weights"] = {leg.partition(":")[0]: weight for leg, weight in settings["weights"].items()}
    if choice.fitted:
        data = msgspec.json.encode(choice.fitted) + b"\n"
        # Named by its content, so the config that is in use keeps its own file until it is replaced.
        settings["fitted"] = f"{out.stem}.{name}.{hashlib.sha256(data).hexdigest()[:12]}.json"
        for folder in _folders(out):
            write_atomically(folder / settings["fitted"], data)
    if out.exists():
        text = _edited(out, name, settings)
        _require_loadable(out, name, settings, text)
    else:
        text = with_profile(derived_text(origin, out, name), name, settings)
    write_atomically(out, text.encode(), like=origin.file)  # the origin's mode may protect passwords
    return settings


def serving_advice(out: Path, name: str, origin: Origin) -> list[str]:
    """Returns what the user must still do for `out` to serve the profile on the index, with hybrid search on."""
    rule = origin.text_rule
    if rule and not origin.suits_the_rule:
        return [
            f"It was fitted for {' and '.join(origin.legs)}, but the rule for {origin.index} searches "
            f"{', '.join(rule.fields)} and {rule.vector_field}. Under that rule it would turn hybrid search off, "
            f'so send "fusion": "{name}" with the searches that it suits.'
        ]
    advice = []
    rules = yaml.safe_load(out.read_bytes()).get("rules")
    rules = [each for each in rules if isinstance(each, dict)] if isinstance(rules, list) else []
    if origin.is_to_be_served and not any(each.get("profile") == name for each in rules):
        how = f'set `profile: {name}` in the first rule that covers {origin.index}, or send "fusion": "{name}"'
        advice.append(f"No rule in {out} names it. To serve it, {how}.")
    if rule and not any("embedder" in each for each in rules):
        advice.append(f"No rule in {out} has an embedder. Copy that of {origin.file} to keep hybrid search on.")
    return advice


def _replaced(out: Path, name: str, settings: Json, origin: Origin) -> str | None:
    """Returns the profile that saving would change, or that a new file would take off the index's rule."""
    if out.exists():
        profiles = (yaml.safe_load(out.read_bytes()) or {}).get("profiles") or {}
        return name if profiles.get(name, settings) != settings else None
    rule = origin.config.rule_for(origin.index.split(","))
    served = rule.profile if rule and rule.profile != "auto" else None
    return name if name in origin.config.profiles else served


def _folders(out: Path) -> set[Path]:
    """Returns the folders for a config's fitted files. A link has two, since it can be opened by either path."""
    return {Path(os.path.realpath(out.parent)), Path(os.path.realpath(out)).parent}


def _require_loadable(out: Path, name: str, settings: Json, text: str) -> None:
    """Raises if the new text would not load, as when a profile that starts from this one no longer fits it."""
    try:
        load_config(out)
    except EsfusionError:  # it may need variables that only the server has
        return
    with tempfile.NamedTemporaryFile(dir=out.parent, prefix=".esfusion-") as draft:
        draft.write(text.encode())
        draft.flush()
        try:
            load_config(draft.name)
        except EsfusionError as error:
            why = str(error).replace(draft.name, str(out))
            problem = f"it would not load with profiles.{name}: {json.dumps(settings)}"
            raise EsfusionError(f"left {out} as it is, since {problem}. {why}") from None


def _edited(out: Path, name: str, settings: Json) -> str:
    """Returns the text of an existing config with the profile set."""
    # The parsers' own messages would quote the file, which may hold a key.
    why: str | None = "it is not an esfusion config file in UTF-8"
    try:
        text = out.read_bytes().decode()
        before = yaml.safe_load(text) or {}
        if isinstance(before, dict) and before.keys() <= set(KEYS) and isinstance(before.get("profiles") or {}, dict):
            why = "that would change other settings too"
            edited = with_profile(text, name, settings)
            if _apart_from(name, yaml.safe_load(edited)) == _apart_from(name, before):
                return edited
    except OSError as error:
        why = error.strerror
    except (ValueError, yaml.YAMLError):
        pass
    raise EsfusionError(f"cannot change only profiles.{name} in {out}: {why}. Give --out a new file")


def _apart_from(name: str, config: Json) -> Json:
    """Returns a parsed config without one of its profiles."""
    profiles = config.get("profiles") or {}
    return config | {"profiles": {key: value for key, value in profiles.items() if key != name}}
