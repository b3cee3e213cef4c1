"""What a page shows of a document: its title, and the text under it."""

import re
from collections.abc import Sequence

from esfusion.engines.source import texts_in
from esfusion.wire import Json

_TITLES = ("title", "headline", "heading", "name", "subject")  # the likeliest first


def title_and_text(source: Json, fields: Sequence[str] = ()) -> tuple[str, str]:
    """Returns a document's title and its other text. Either is empty if the document has none.

    `fields` are the searched fields or patterns. If they hold only the title, the text is the wordiest other field.
    """
    title = next(filter(None, (" ".join(texts_in(source, [field])).strip() for field in _titled(source, fields))), "")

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
    return [*exact, *searched, *titles, "metadata.title"]  # LangChain and LlamaIndex keep it there


def _words(field: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", field)]
