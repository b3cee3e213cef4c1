"""Reads `config.yaml`: fills in environment variables, and puts a line number on every mistake."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from esfusion import checks
from esfusion.config.scalars import TAG, read_whole_number, refuse_decimal_commas, tag_of
from esfusion.config.settings import Config, read_config
from esfusion.errors import EsfusionError, SettingError

_VARIABLE = re.compile(r"\$\$\{|\$\{(\w+)(?::-([^}]*))?\}")
_UNDECIDED = "unquoted"  # the tag of a value until its setting is known
_MOST_VALUES = 100_000  # with each alias written out, since a few lines of them can stand for billions
_QUOTED = re.compile(r""" (['"])(?!<)(?!\\?.\1).*\1""")


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        unquoted = kind is yaml.ScalarNode and implicit[0]
        return _UNDECIDED if unquoted and tag not in (TAG + "null", TAG + "merge") else tag

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):  # PyYAML trusts a value's tag
            problem = f"this is no valid {node.tag.rpartition(':')[2]}; put text in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


_Loader.add_constructor(TAG + "int", lambda _, node: read_whole_number(node.value))


def load_config(path: str | os.PathLike[str]) -> Config:
    lines: dict[checks.Path, int] = {}
    try:
        loader = _Loader(Path(path).read_bytes())
        root = loader.get_single_node()
        if root is None:
            return Config()
        _prepare(root, (), lines, {})
        return replace(read_config(loader.construct_document(root), Path(path).parent), file=Path(path).absolute())
    except OSError as error:
        raise EsfusionError(f"cannot read {path}: {error.strerror}") from error
    except SettingError as error:
        known = (error.path[:length] for length in range(len(error.path), 0, -1))
        line = next((lines[part] for part in known if part in lines), 1)
        raise EsfusionError(f"{path}, line {line}: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = _QUOTED.sub("", error.problem or "")  # a password that starts with * or ! is read as a name
        raise EsfusionError(f"{path}, line {line}: not valid YAML: {problem}") from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise EsfusionError(f"{path}: not valid YAML: {error}") from None


def _prepare(node: Any, path: checks.Path, lines: dict[checks.Path, int], sizes: dict[int, int]) -> int:
    """Works on the parsed tree, so a variable's value is never read as YAML. Returns how many values it holds."""
    if id(node) in sizes:  # an alias
        if not sizes[id(node)]:
            raise SettingError(path, "is an alias of a value that holds it")
        return sizes[id(node)]
    sizes[id(node)] = 0
    if isinstance(node, yaml.CollectionNode) and node.flow_style:
        refuse_decimal_commas(node, path)
    size = 1 + sum(_prepare(child, inner, lines, sizes) for child, inner in _children(node, path, lines))
    if isinstance(node, yaml.ScalarNode):
        node.value = _VARIABLE.sub(lambda match: _variable(match, path), node.value)
        if node.tag == _UNDECIDED:
            node.tag = tag_of(node.value, path)
    if size > _MOST_VALUES:
        raise SettingError(path, f"holds more than {_MOST_VALUES:,} values, once its aliases are written out")
    sizes[id(node)] = size
    return size


def _children(node: Any, path: checks.Path, lines: dict[checks.Path, int]) -> Iterator[tuple[Any, checks.Path]]:
    """Yields the values of an object or a list with their paths, and notes the line of each."""
    if isinstance(node, yaml.SequenceNode):
        for place, value in enumerate(node.value):
            lines[(*path, place)] = value.start_mark.line + 1
            yield value, (*path, place)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise SettingError(path, "has a list or an object as a key")
            if key.tag in (_UNDECIDED, TAG + "null"):
                key.tag = TAG + "str"
            inner = (*path, key.value)
            first, lines[inner] = lines.get(inner), key.start_mark.line + 1
            if first:
                raise SettingError(inner, f"is given twice; the first is on line {first}")
            yield value, inner


def _variable(match: re.Match[str], path: checks.Path) -> str:
    name, default = match.groups()
    if name is None:
        return "${"
    value = os.environ.get(name) or default
    if value is None:
        raise SettingError(path, f"the environment variable {name} is not set; set it, or write ${{{name}:-default}}")
    return value


def without_variables(text: str) -> str:
    """Escapes text that goes into a config file, where `${` would start an environment variable."""
    return text.replace("${", "$${")
