"""Reads `config.yaml`: fills in environment variables, and puts a line number on every mistake.

PyYAML follows YAML 1.1, in which 030 is 24, 1:30 is 90, NO is false and 1e-3 is text. The rules here are those of
YAML 1.2, except that a setting which takes text keeps what was typed, and a switch also takes yes, no, on and off.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import yaml

from esfusion import checks
from esfusion.config.settings import Config, read_config
from esfusion.errors import EsfusionError, SettingError

TAG = "tag:yaml.org,2002:"

_SWITCHES = {
    *("playground", "forward_only", "access_log", "verify", "log_query_text", "embed_writes", "passages"),
    *("complete", "explain", "probability", "stable_ties", "classes", "weigh", "ignore_failure"),
}
_TEXTS = {
    *("index", "profile", "pipeline", "embedder", "vector_field", "text_fields", "model_ids", "plugins"),
    *("model", "api_key", "query_prefix", "document_prefix", "dedup_by", "fields", "patterns", "fitted"),
    *("filter_fields", "name", "arms", "log", "ca", "cert", "key", "client_ca"),
}
_WHOLE = re.compile(r"[-+]?([0-9]+(_[0-9]+)*|0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)")
_FRACTION = re.compile(r"[-+]?(([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)")
# Digits that a number would not give back, as in the postcode 01234, the version 1.10 or the part 12E3.
_CODE = re.compile(r"0[0-9a-z].*|\+.*|.*\.\d+0|.*[_eE].*")
_VARIABLE = re.compile(r"\$\$\{|\$\{(\w+)(?::-([^}]*))?\}")
_UNDECIDED = "unquoted"  # the tag of a value until its setting is known
_MOST_VALUES = 100_000  # with each alias written out, since a few lines of them can stand for billions
_QUOTED = re.compile(r""" (['"])(?!<)(?!\\?.\1).*\1""")


def tag_of(value: str, path: checks.Path) -> str:
    """Returns the YAML tag for an unquoted value that is not null."""
    setting = next((part for part in reversed(path) if isinstance(part, str)), "")
    if value.lower() in ("true", "false") or (setting in _SWITCHES and value.lower() in ("yes", "no", "on", "off")):
        return TAG + "bool"
    if _is_text(value, setting, path):
        return TAG + "str"
    if _WHOLE.fullmatch(value):
        return TAG + "int"
    return TAG + ("float" if _FRACTION.fullmatch(value) else "str")


def _is_text(value: str, setting: str, path: checks.Path) -> bool:
    if path[:1] == ("users",):
        return True
    if path[:1] == ("pipelines",):
        return "filter_query" in path and _CODE.fullmatch(value) is not None
    # Under these, a key names a leg or a limit, and may be spelt like a setting that takes text.
    return setting in _TEXTS and {"weights", "limits", "timeouts"}.isdisjoint(path)


def read_whole_number(value: str) -> int:
    """Reads a whole number, in which a leading zero means nothing."""
    return int(value, 0 if re.match(r"[-+]?0[xob]", value) else 10)


def refuse_decimal_commas(node: yaml.CollectionNode, path: checks.Path) -> None:
    """Raises an error if a comma inside a number seems to have split it. `node` is written in brackets."""
    items = list(chain(*node.value)) if isinstance(node, yaml.MappingNode) else node.value
    plain = [item for item in items if isinstance(item, yaml.ScalarNode) and item.style is None]
    touching = (pair for pair in pairwise(plain) if pair[1].start_mark.index == pair[0].end_mark.index + 1)
    joined = [right for left, right in touching if re.fullmatch(r"-?\d+,\d+", f"{left.value},{right.value}")]
    # [1,2,3] has no spaces at all and is three numbers, but [0,3,0,7] and [0,05] are fractions.
    compact = len(joined) == len(items) - 1
    zeros = len(items) > 3 and len(items) % 2 == 0 and all(item.value == "0" for item in items[::2])
    if joined and (not compact or zeros or any(re.match(r"0\d", right.value) for right in joined)):
        problem = "seems to have a decimal comma or a thousands comma, at which YAML splits a number in two"
        fix = "Write 0.3 for a fraction and 1000 for a thousand, and put a space after a comma between numbers"
        raise SettingError(path, f"{problem}. {fix}")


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
