"""Decides what an unquoted value in `config.yaml` is.

PyYAML follows YAML 1.1, in which 030 is 24, 1:30 is 90, NO is false and 1e-3 is text. These rules are those of
YAML 1.2, except that a setting which takes text keeps what was typed, and a switch also takes yes, no, on and off.
"""

import re
from itertools import chain, pairwise

import yaml

from esfusion import checks
from esfusion.errors import SettingError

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
