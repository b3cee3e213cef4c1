"""Writes a fitted profile into a config file, and leaves the rest of that file as it is."""

import hashlib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import yaml

from esfusion.errors import EsfusionError
from esfusion.tuning.study import Choice
from esfusion.wire import Json


def check_writable(out: Path, name: str) -> None:
    """Fails before the slow work, if `save` would after it."""
    if not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise EsfusionError(f"cannot write {out}: its folder does not exist, or is not writable")
    if out.exists():
        _with_profile(out, name, {})


def save(out: Path, name: str, choice: Choice, upstream: str, index: str) -> Json:
    """Returns the profile's settings. `upstream` and a rule for `index` go only into a new file."""
    settings = dict(choice.settings)
    if choice.fitted:
        data = msgspec.json.encode(choice.fitted) + b"\n"
        # Named by its content, so the config that is in use keeps its own file until it is replaced.
        settings["fitted"] = f"{out.stem}.{name}.{hashlib.sha256(data).hexdigest()[:12]}.json"
        write_atomically(out.with_name(settings["fitted"]), data)
    if out.exists():
        text = _with_profile(out, name, settings)
    else:
        new = {"version": 1, "upstream": upstream, "rules": [{"index": index, "profile": name}]}
        text = _spliced(_literal(yaml.safe_dump(new, sort_keys=False)), name, settings)
    write_atomically(out, text.encode())
    return settings


def write_atomically(path: Path, data: bytes) -> None:
    path = path.resolve()  # a link stays a link
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".esfusion-") as folder:
            draft = Path(folder, path.name)
            with draft.open("wb") as file:
                file.write(data)
                os.fsync(file.fileno())
            if path.exists():
                draft.chmod(path.stat().st_mode)
            draft.replace(path)
    except OSError as error:
        raise EsfusionError(f"cannot write {path}: {error.strerror}") from error


def _literal(text: str) -> str:
    """A name that holds `${` must not be read as a variable."""
    return text.replace("${", "$${")


def _with_profile(out: Path, name: str, settings: Json) -> str:
    try:
        text = out.read_bytes().decode()
        before = yaml.safe_load(text) or {}
        edited = _spliced(text, name, settings)
        profiles = (before.get("profiles") or {}) | {name: yaml.safe_load(_literal(json.dumps(settings)))}
        if yaml.safe_load(edited) == before | {"profiles": profiles}:
            return edited
        why = "the file's layout does not allow it"
    except (OSError, UnicodeError, yaml.YAMLError, AttributeError, TypeError) as error:
        # The parser's own message would quote the file, which may hold a key.
        why = error.strerror if isinstance(error, OSError) else "it is not a config file in UTF-8"  # type: ignore[assignment]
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
    value = _literal(yaml.safe_dump(settings, default_flow_style=True, sort_keys=False, width=10**6).strip())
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
