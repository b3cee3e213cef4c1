"""Reads `config.yaml`: fills in environment variables, and puts a line number on every mistake."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from esfusion import checks
from esfusion.config.settings import Config, read_config
from esfusion.errors import EsfusionError, SettingError

_VARIABLE = re.compile(r"\$\$\{|\$\{(\w+)(?::-([^}]*))?\}")
_SIMPLE = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?|true|false")


def load_config(path: str | os.PathLike[str]) -> Config:
    lines: dict[checks.Path, int] = {}
    try:
        loader = yaml.SafeLoader(Path(path).read_bytes())
        root = loader.get_single_node()
        if root is None:
            return Config()
        _prepare(root, (), lines, set())
        return read_config(loader.construct_document(root), Path(path).parent)
    except OSError as error:
        raise EsfusionError(f"cannot read {path}: {error.strerror}") from error
    except SettingError as error:
        known = (error.path[:length] for length in range(len(error.path), 0, -1))
        line = next((lines[part] for part in known if part in lines), 1)
        raise EsfusionError(f"{path}, line {line}: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise EsfusionError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise EsfusionError(f"{path}: not valid YAML: {error}") from None


def _prepare(node: Any, path: checks.Path, lines: dict[checks.Path, int], done: set[int]) -> None:
    """Works on the parsed tree, so a variable's value is never read as YAML."""
    if id(node) in done:  # an alias
        return
    done.add(id(node))
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            inner = (*path, str(key.value))
            first, lines[inner] = lines.get(inner), key.start_mark.line + 1
            if first:
                raise SettingError(inner, f"is given twice; the first is on line {first}")
            _prepare(value, inner, lines, done)
    elif isinstance(node, yaml.SequenceNode):
        for place, value in enumerate(node.value):
            lines[(*path, place)] = value.start_mark.line + 1
            _prepare(value, (*path, place), lines, done)
    elif "${" in node.value:
        node.value = _VARIABLE.sub(lambda match: _variable(match, path), node.value)
        if node.style is None and _SIMPLE.fullmatch(node.value):
            node.tag = f"tag:yaml.org,2002:{type(yaml.safe_load(node.value)).__name__}"


def _variable(match: re.Match[str], path: checks.Path) -> str:
    name, default = match.groups()
    if name is None:
        return "${"
    value = os.environ.get(name) or default
    if value is None:
        raise SettingError(path, f"the environment variable {name} is not set; set it, or write ${{{name}:-default}}")
    return value
