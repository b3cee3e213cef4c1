"""Sets one profile in the text of a config.

The parser only says where each value is. The text is cut at those places, so comments and layout stay as they are.
"""

import math
from typing import Any

import yaml

from esfusion.config.file import without_variables
from esfusion.wire import Json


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
    return _set(source, name, without_variables(profile)).replace("\n", "\r\n" if "\r\n" in text else "\n")


def _set(text: str, name: str, profile: str) -> str:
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
