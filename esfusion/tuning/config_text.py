"""The text of a config with a fitted profile in it: an existing file with one profile set, or a new copy.

The parser only says where each value is. The text is cut at those places, so comments and layout stay as they are.
"""

import copy
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from esfusion.config import Config
from esfusion.config.file import load_config, without_variables
from esfusion.config.settings import TextRule
from esfusion.wire import Json

# The settings that hold a path. `*` stands for each key of an object.
_PATHS = ("tls.*", "upstream_tls.ca", "upstream_tls.cert", "upstream_tls.key", "profiles.*.fitted", "experiments.*.log")
_MODELS = ("embedders.*.model", "rerankers.*.model")  # a path only if it starts with a dot or a slash
_VARIABLE = re.compile(r"\$\{(\w+)(?::-)?([^}]*)\}")


class _Locator(yaml.SafeLoader):
    """Gives each alias a node of its own. PyYAML would return the anchored node, which is elsewhere in the text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.aliases: list[tuple[Any, Any, Any]] = []  # each with the node that it stands for, and its parent

    def compose_node(self: Any, parent: Any, index: Any) -> Any:
        is_alias, event = self.check_event(yaml.AliasEvent), self.peek_event()
        node = super().compose_node(parent, index)
        if not is_alias:
            return node
        alias = yaml.ScalarNode("alias", event.anchor, event.start_mark, event.end_mark)
        self.aliases.append((alias, node, parent))
        return alias


def with_profile(text: str, name: str, settings: Json) -> str:
    """Returns a config's text with `profiles.NAME` set. Raises `YAMLError` if it is not YAML."""
    source = text.replace("\r\n", "\n")
    if source and not source.endswith("\n"):
        source += "\n"
    profile = yaml.safe_dump(settings, default_flow_style=True, sort_keys=False, width=math.inf).strip()
    return _with_entry(source, name, without_variables(profile)).replace("\n", "\r\n" if "\r\n" in text else "\n")


def _with_entry(text: str, name: str, profile: str) -> str:
    locator, entry = _Locator(text), f"{name}: {profile}"
    root: Any = locator.get_single_node()
    if not isinstance(root, yaml.MappingNode):  # it has no settings yet
        start, end = (root.start_mark.index, root.end_mark.index) if root else (len(text), len(text))
        return f"{text[:start]}profiles:\n  {entry}\n{text[end:]}"
    key, profiles = _entry(root, "profiles")
    if not key and root.flow_style:
        return _prepend(text, root, f"profiles: {{{entry}}}")
    if not key:
        indent, end = _indent(root), root.end_mark.index
        return f"{text[:end]}{indent}profiles:\n{indent}  {entry}\n{text[end:]}"
    if not isinstance(profiles, yaml.MappingNode):  # it has no profiles yet
        if root.flow_style:
            return _replace(text, key, profiles, f"{{{entry}}}")
        return _below(_replace(text, key, profiles, ""), key, f"{_indent(root)}  {entry}")
    old_key, old = _entry(profiles, name)
    if old_key:
        return _replace(_move_anchors(text, old, locator), old_key, old, profile)
    # It goes first. At the end, it would come after the next section's comments.
    return _prepend(text, profiles, entry) if profiles.flow_style else _below(text, key, _indent(profiles) + entry)


def _entry(mapping: Any, name: str) -> tuple[Any, Any]:
    return next(((key, value) for key, value in mapping.value if key.value == name), (None, None))


def _indent(mapping: Any) -> str:
    return " " * int(mapping.value[0][0].start_mark.column)


def _end(text: str, node: Any) -> int:
    """Returns where a node's last value ends. A block's own end mark is past the comments that follow it."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return len(text[: node.end_mark.index].rstrip())


def _prepend(text: str, flow_mapping: Any, entry: str) -> str:
    start = text.index("{", flow_mapping.start_mark.index) + 1
    return text[:start] + entry + (", " if flow_mapping.value else "") + text[start:]


def _below(text: str, key: Any, line: str) -> str:
    start = text.index("\n", key.end_mark.index) + 1
    return f"{text[:start]}{line}\n{text[start:]}"


def _replace(text: str, key: Any, value: Any, new: str) -> str:
    between = text[key.end_mark.index : value.start_mark.index]
    written = between + new if "#" in between else f": {new}".rstrip()
    return text[: key.end_mark.index] + written + text[_end(text, value) :]


def _move_anchors(text: str, old: Any, locator: _Locator) -> str:
    """Puts each anchored part of a profile that is about to go in the place of its first later alias."""
    start, end = old.start_mark.index, _end(text, old)
    moves: dict[str, tuple[Any, str]] = {}
    for alias, node, parent in locator.aliases:
        if start <= node.start_mark.index < end <= alias.start_mark.index and alias.value not in moves:
            if parent.flow_style and isinstance(node, yaml.CollectionNode) and not node.flow_style:
                flow = type(node)(node.tag, node.value, flow_style=True)  # brackets cannot hold a block
                moved = f"&{alias.value} {yaml.serialize(flow, width=10**6).strip()}"
            else:
                moved = text[node.start_mark.index : _end(text, node)]
            moves[alias.value] = alias, moved.replace("\n", "\n" + " " * alias.start_mark.column)
    for alias, moved in reversed(moves.values()):
        text = text[: alias.start_mark.index] + moved + text[alias.end_mark.index :]
    return text


@dataclass(frozen=True)
class Origin:
    """What a profile was fitted on: the config as it was used, its file if it has one, the index and the legs."""

    config: Config
    file: Path | None
    index: str
    legs: Sequence[str] = ()
    is_text: bool = False  # the searches were text searches of the index's rule
    is_to_be_served: bool = True  # or else a new config leaves the rule as it is

    @property
    def suits_the_rule(self) -> bool:
        """Whether the profile can fuse the text searches of the index's rule, if it has any."""
        return self.is_text or self.has_the_rules_legs

    @property
    def has_the_rules_legs(self) -> bool:
        rule = self.text_rule
        return not (rule and rule.fields) or rule.has_legs(self.legs)

    @property
    def text_rule(self) -> TextRule | None:
        """The rule's text fields, and the vectors that its profile searches."""
        rule = self.config.text_rule_for(self.index)
        return rule and rule.with_vectors(self.config.inherited_settings(self.index).get("vector_field"))


def derived_text(origin: Origin, out: Path, profile: str) -> str:
    """Returns the origin's config for `out`, with `profile` on the index. Variables stay, and comments do not."""
    # The parsed tree keeps each value as it was written, and whether a variable is in quotes.
    given = yaml.compose(origin.file.read_bytes(), yaml.SafeLoader) if origin.file else None
    root: Any = given or _node({"version": 1})
    root.flow_style = False
    if origin.file and origin.file.parent.resolve() != out.parent.resolve():
        for node in _path_nodes(root):
            if not node.value.startswith("${"):
                node.value = str(Path(without_variables(str(origin.file.parent.absolute())), node.value))
    upstream = origin.config.upstream
    if not origin.file or load_config(origin.file).upstream != upstream:
        _set(root, "upstream", _node(upstream[0] if len(upstream) == 1 else list(upstream)))
    if origin.suits_the_rule and origin.is_to_be_served:
        _give_profile(root, origin, profile)
    return str(yaml.serialize(root, allow_unicode=True, width=10**6))


def _give_profile(root: Any, origin: Origin, profile: str) -> None:
    """Puts the profile in the index's rule, or in a copy of it, since only the first rule that covers it applies."""
    names, rules = origin.index.split(","), origin.config.rules
    index = _node(names[0] if len(names) == 1 else names)
    nodes = list(_get(root, "rules").value) if rules else []
    covering = origin.config.rule_for(names)
    place = rules.index(covering) if covering else len(nodes)
    rule = copy.deepcopy(nodes[place]) if covering else _node({"index": ""})
    _set(rule, "index", index)
    _set(rule, "profile", _node(profile))
    if covering and set(covering.patterns) == set(names):
        nodes[place] = rule
    else:  # the other indices of a wider rule keep their profile
        if covering and covering.text and covering.text.fields:  # and both go on with one vector index
            settings = covering.text.vector_index._asdict()
            _set(rule, "vector_index", _node({key: value for key, value in settings.items() if value is not None}))
        nodes.insert(place, rule)
    _set(root, "rules", yaml.SequenceNode("tag:yaml.org,2002:seq", nodes))


def paths_named_in(config: Path) -> list[Path]:
    """Returns a config's fitted files, logs, certificates and models, even if it would not load on this host."""
    try:
        nodes = _path_nodes(yaml.compose(config.read_bytes(), yaml.SafeLoader))
    except (OSError, ValueError, yaml.YAMLError, RecursionError):  # whatever reads it next says so
        return []
    filled = (_VARIABLE.sub(lambda found: os.environ.get(found[1]) or found[2], node.value) for node in nodes)
    return [config.parent / path for path in filled if path]


def _path_nodes(root: Any) -> Iterator[Any]:
    for setting in (*_PATHS, *_MODELS):
        for node in _nodes_at(root, setting.split(".")):
            if node.tag.endswith(":str") and (setting in _PATHS or node.value.startswith((".", "/"))):
                yield node


def _nodes_at(node: Any, keys: list[str]) -> Iterator[Any]:
    if not keys:
        yield node
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if keys[0] in ("*", key.value):
                yield from _nodes_at(value, keys[1:])


def _get(mapping: Any, name: str) -> Any:
    return next(_nodes_at(mapping, [name]), None)


def _set(mapping: Any, name: str, node: Any) -> None:
    for place, (key, _) in enumerate(mapping.value):
        if key.value == name:
            mapping.value[place] = key, node
            return
    mapping.value.append((_node(name), node))


def _node(value: Any) -> Any:
    return yaml.compose(without_variables(yaml.safe_dump(value)), yaml.SafeLoader)
