"""What the page may send with each call, and how much of it."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from esfusion.errors import EsfusionError
from esfusion.wire import loads

MOST_BYTES = 2 * 2**20
MOST_QUERIES = 500
MOST_JUDGMENTS = 10_000  # a browser keeps about 5 MB for a page

Text = Annotated[str, Meta(min_length=1, max_length=2000)]
Top = Annotated[int, Meta(ge=1, le=10)]  # the hits that are judged of each ranking
Grade = Annotated[float, Meta(ge=-1e6, le=1e6)]


class Form(Struct, forbid_unknown_fields=True):
    index: Text


class Search(Form):
    query: Text
    fusion: Any = msgspec.field(default_factory=dict)
    native: bool = False


class Judging(Form, kw_only=True):
    top: Top
    fusion: Any = msgspec.field(default_factory=dict)


class Pool(Judging, kw_only=True):
    query: Text


class JudgedQuery(Struct, forbid_unknown_fields=True):
    """A query whose pool is graded. Documents go by their keys."""

    query: Text
    rankings: Annotated[dict[str, Annotated[list[str], Meta(max_length=10)]], Meta(max_length=6)]
    grades: Annotated[dict[str, Grade], Meta(max_length=MOST_JUDGMENTS)]
    models: dict[str, Text] = msgspec.field(default_factory=dict)  # of the grades that are model-labelled


class JudgmentsForm(Judging, kw_only=True):
    queries: Annotated[list[JudgedQuery], Meta(min_length=1, max_length=MOST_QUERIES)]


class Upload(Form):
    name: Text
    data: bytes


class Judgment(Struct, forbid_unknown_fields=True):
    """A row of an export. A star from esfusion 0.1.0 has no index."""

    query: str
    doc_id: str
    rating: Grade
    index: str | None = None
    labelled_by_model: str | None = None


class Export(Form):
    judgments: Annotated[list[Judgment], Meta(max_length=MOST_JUDGMENTS)]


F = TypeVar("F", bound=Form)


def read_form(data: bytes, kind: type[F]) -> F:
    try:
        return msgspec.convert(loads(data), kind)
    except msgspec.ValidationError as error:
        raise EsfusionError(f"the playground cannot take this request: {error}") from None
    except (ValueError, RecursionError) as error:
        raise EsfusionError(f"the request body is not valid JSON: {error}") from None
