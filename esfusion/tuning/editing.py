"""Sets one profile in the text of a config, and keeps its comments and the spelling of its values."""

import io
import re
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.resolver import VersionedResolver

from esfusion.config.file import without_variables
from esfusion.wire import Json

# What comes before the first setting, which ruamel.yaml would partly drop: a byte order mark, comments and `---`.
_PREAMBLE = re.compile(r"\ufeff?(?:(?:%.*|(?:---)?[ \t]*(?:#.*)?)\n)*")
_ONE_LINE = 10**6  # a width at which nothing is folded


class _AsTyped(VersionedResolver):
    """Reads unquoted values as text. As numbers or nulls, 01234, 1e3 and ~ could come back spelt another way."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and value not in ("", "<<"):
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)


def with_profile(text: str, name: str, settings: Json) -> str:
    """Returns a config's text with `profiles.NAME` set. Raises ruamel's `YAMLError` if it is not YAML."""
    editor = YAML()
    editor.Resolver = _AsTyped
    editor.preserve_quotes, editor.width = True, _ONE_LINE
    editor.indent(mapping=2, sequence=4, offset=2)

    source = text.replace("\r\n", "\n")
    if source and not source.endswith("\n"):
        source += "\n"
    rest = _PREAMBLE.sub("", source, count=1)
    config = editor.load(rest)
    if not isinstance(config, CommentedMap):  # it has no settings yet
        config = CommentedMap()
    if not isinstance(config.get("profiles"), CommentedMap):
        config["profiles"] = CommentedMap()
    written = yaml.safe_dump(settings, default_flow_style=True, sort_keys=False, width=_ONE_LINE)
    _set(config["profiles"], name, editor.load(without_variables(written)))

    edited = io.StringIO()
    edited.write(source.removesuffix(rest))
    editor.dump(config, edited)
    return edited.getvalue().replace("\n", "\r\n" if "\r\n" in text else "\n")


def _set(profiles: CommentedMap, name: str, profile: Any) -> None:
    """Sets a profile. ruamel.yaml keeps a comment with the value before it, so this minds those that follow."""
    if name not in profiles:
        profiles.insert(0, name, profile)  # at the end, it would come after the next section's comments
        return
    following = _comment_after(profiles[name])
    profiles[name] = profile
    if following:
        profiles.ca.items[name] = [None, None, following, None]


def _comment_after(value: Any) -> Any:
    """Returns the comment that follows the last line of a block, or None."""
    if not isinstance(value, dict | list) or not value:
        return None
    # In ruamel's list of an item's comments, the one that follows it is third in a mapping, and first in a sequence.
    last, place = (list(value)[-1], 2) if isinstance(value, dict) else (len(value) - 1, 0)
    comments = value.ca.items.get(last)  # type: ignore[union-attr]
    return _comment_after(value[last]) or (comments[place] if comments else None)
