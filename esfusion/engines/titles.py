"""What a page shows of a document: its title, and the text under it."""

import re
from collections.abc import Sequence

from esfusion.engines.mappings import mapped_fields, read
from esfusion.engines.source import texts_in
from esfusion.wire import Json, Plan

_TITLES = ("title", "headline", "heading", "name", "subject")  # the likeliest first
_SLUG = re.compile(r"[a-z0-9%._-]+")  # which is a title only if there is no other


def loaded_title(target: str) -> Plan[str | None]:
    """Returns the field that `load` took for the title, which is the one that it copies into the text."""
    (reply,) = yield [read(target, "_mapping", {}, filter_path="*.mappings._meta.esfusion,**.copy_to")]
    loaded = {name: index for name, index in reply.body.items() if "_meta" in index["mappings"]} if reply.ok else {}
    return next((name for name, field in mapped_fields(loaded) if "copy_to" in field), None)


def title_and_text(source: Json, fields: Sequence[str] = (), title_field: str | None = None) -> tuple[str, str]:
    """Returns a document's title and its other text. Either is empty if the document has none.

    `fields` are the searched fields or patterns. If they hold only the title, the text is the wordiest other field.
    """
    candidates = [title_field] if title_field else _titled(source, fields)
    title = next(filter(None, (" ".join(texts_in(source, [field])).strip() for field in candidates)), "")

    def other_texts(names: Sequence[str]) -> list[str]:
        return [text for text in texts_in(source, names) if text.strip() not in ("", title)]

    # A field that others are copied to is searched, but is not in the source.
    text = " ".join(other_texts(fields)) or max(other_texts(["*"]), key=lambda text: len(text.split()), default="")
    return title, text


def _titled(source: Json, fields: Sequence[str]) -> list[str]:
    """Returns the fields whose names say that they hold a title, the likeliest first."""
    exact = [key for word in _TITLES for key in source if key.lower() == word]
    # `product_name` is a title if it is searched. Otherwise it could as well be `author_name`.
    searched = [field for word in _TITLES for field in fields if word in _words(field)]
    titles = [key for key in source if "title" in _words(key)]
    found = [*exact, *searched, *titles, "metadata.title"]  # LangChain and LlamaIndex keep it there
    return sorted(found, key=lambda field: all(map(_SLUG.fullmatch, texts_in(source, [field]))))


def _words(field: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", field)]
