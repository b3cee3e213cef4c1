"""Writes a fitted profile into a config file, and leaves the rest of that file as it is."""

import hashlib
import json
import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import yaml

from esfusion.config.file import load_config, without_variables
from esfusion.config.settings import KEYS
from esfusion.errors import EsfusionError
from esfusion.tuning.derive import Origin, derived_text
from esfusion.tuning.study import Choice
from esfusion.wire import Json


def check_writable(out: Path, name: str) -> None:
    """Fails before the slow work, if `save` would after it."""
    if not all(folder.is_dir() and os.access(folder, os.W_OK) for folder in _folders(out)):
        raise EsfusionError(f"cannot write {out}: its folder does not exist, or is not writable")
    if out.exists():
        _with_profile(out, name, {})


def save(out: Path, name: str, choice: Choice, origin: Origin) -> Json:
    """Writes the profile, and returns its settings. A new file starts as the origin's config."""
    settings = dict(choice.settings)
    if choice.fitted:
        data = msgspec.json.encode(choice.fitted) + b"\n"
        # Named by its content, so the config that is in use keeps its own file until it is replaced.
        settings["fitted"] = f"{out.stem}.{name}.{hashlib.sha256(data).hexdigest()[:12]}.json"
        for folder in _folders(out):
            write_atomically(folder / settings["fitted"], data)
    if out.exists():
        text = _with_profile(out, name, settings)
        _require_loadable(out, name, settings, text)
    else:
        text = _spliced(derived_text(origin, out, name), name, settings)
    write_atomically(out, text.encode(), like=origin.file)  # which may hold passwords
    return settings


def serving_advice(out: Path, name: str, origin: Origin) -> list[str]:
    """Returns what the user must still do for `out` to serve the profile on the index, with hybrid search on."""
    rule = origin.config.text_rule_for(origin.index)
    if rule and not origin.suits_the_rule:
        return [
            f"It was fitted for {' and '.join(origin.legs)}, but the rule for {origin.index} searches "
            f"{', '.join(rule.fields)} and {rule.vector_field}. Under that rule it would turn hybrid search off, "
            f'so send "fusion": "{name}" with the searches that it suits.'
        ]
    advice = []
    rules = yaml.safe_load(out.read_bytes()).get("rules")
    rules = [each for each in rules if isinstance(each, dict)] if isinstance(rules, list) else []
    if not any(each.get("profile") == name for each in rules):
        advice.append(
            f"No rule in {out} names it. To serve it, set `profile: {name}` in the first rule that covers "
            f'{origin.index}, or send "fusion": "{name}".'
        )
    if rule and not any("embedder" in each for each in rules):
        advice.append(f"No rule in {out} has an embedder. Copy that of {origin.file} to keep hybrid search on.")
    return advice


def _folders(out: Path) -> set[Path]:
    """A config that is a link can be opened by either path, and its files are looked for beside that one."""
    return {Path(os.path.realpath(out.parent)), Path(os.path.realpath(out)).parent}


def _require_loadable(out: Path, name: str, settings: Json, text: str) -> None:
    """A profile that starts from this one may not fit its new settings, and the proxy would then not start."""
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
            raise EsfusionError(
                f"left {out} as it is, since it would not load with profiles.{name}: {json.dumps(settings)}. {why}"
            ) from None


def write_atomically(path: Path, data: bytes, like: Path | None = None) -> None:
    """Replaces a file in one step. It keeps its owner and mode, and a new one takes the mode of `like`."""
    path = path.resolve()  # a link stays a link
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".esfusion-") as folder:
            draft = Path(folder, path.name)
            with draft.open("wb") as file:
                file.write(data)
                os.fsync(file.fileno())
            if path.exists():
                before = path.stat()
                with suppress(PermissionError, AttributeError):  # only root can give a file away; Windows has no owners
                    os.chown(draft, -1, before.st_gid)
                    os.chown(draft, before.st_uid, -1)
                draft.chmod(before.st_mode)
            elif like:
                draft.chmod(like.stat().st_mode | stat.S_IWUSR)
            draft.replace(path)
    except OSError as error:
        raise EsfusionError(f"cannot write {path}: {error.strerror}") from error


def _with_profile(out: Path, name: str, settings: Json) -> str:
    # The parser's own messages would quote the file, which may hold a key.
    why: str | None = "it is not an esfusion config file in UTF-8"
    try:
        text = out.read_bytes().decode()
        before = yaml.safe_load(text) or {}
        if before.keys() <= set(KEYS):
            why = "the file's layout does not allow it"
            edited = _spliced(text, name, settings)
            profiles = (before.get("profiles") or {}) | {
                name: yaml.safe_load(without_variables(yaml.safe_dump(settings)))
            }
            if yaml.safe_load(edited) == before | {"profiles": profiles}:
                return edited
    except OSError as error:
        why = error.strerror
    except (ValueError, yaml.YAMLError, AttributeError, TypeError):
        pass
    raise EsfusionError(f"cannot change only profiles.{name} in {out}: {why}. Give --out a new file")


def _entry(mapping: Any, name: str) -> Any:
    return next(((key, value) for key, value in getattr(mapping, "value", None) or () if key.value == name), None)


def _end(node: Any) -> int:
    """Where a value's own text ends. A block's mark runs on over the comments that follow it."""
    if isinstance(node, yaml.ScalarNode) or node.flow_style:
        return int(node.end_mark.index)
    last = node.value[-1]
    return _end(last[1] if isinstance(node, yaml.MappingNode) else last)


def _spliced(text: str, name: str, settings: Json) -> str:
    value = without_variables(yaml.safe_dump(settings, default_flow_style=True, sort_keys=False, width=10**6).strip())
    newline = "\r\n" if "\r\n" in text else "\n"
    found = _entry(yaml.compose(text, yaml.SafeLoader), "profiles")
    if not found:
        return text + newline * (not re.search(r"(\A|\n)\Z", text)) + f"profiles:{newline}  {name}: {value}{newline}"
    key, profiles = found
    if isinstance(profiles, yaml.ScalarNode):  # empty
        rest = text[max(_end(profiles), key.end_mark.index + 1) :]
        return f"{text[: key.end_mark.index]}:{newline}  {name}: {value}{rest}"
    if ours := _entry(profiles, name):
        return f"{text[: ours[0].end_mark.index]}: {value}{text[_end(ours[1]) :]}"
    if profiles.flow_style:
        return f"{text[: profiles.start_mark.index + 1]}{name}: {value}, {text[profiles.start_mark.index + 1 :]}"
    line_end = re.compile(r"\r?\n|\Z").search(text, key.end_mark.index).start()  # type: ignore[union-attr]
    return f"{text[:line_end]}{newline}{' ' * profiles.start_mark.column}{name}: {value}{text[line_end:]}"
