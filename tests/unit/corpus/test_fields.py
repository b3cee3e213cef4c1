from types import SimpleNamespace

import pytest

from esfusion.corpus.fields import read_fields
from esfusion.errors import EsfusionError
from esfusion.routing import Fuser

TEXT = {"type": "text"}
VECTOR = {"type": "dense_vector", "dims": 2}


def fields_of(properties, **named):
    cluster = SimpleNamespace(
        fuser=Fuser(), call=lambda method, path: {"docs": {"mappings": {"properties": properties}}}
    )
    return read_fields(cluster, "docs", **named)


def test_only_fields_that_a_plain_query_reaches_are_searched():
    fields = fields_of(
        {
            "page": {"properties": {"body": TEXT, "vector": {"type": "knn_vector", "dimension": 3}}},
            "tag": {"type": "keyword", "fields": {"words": TEXT}},
            "stored": TEXT | {"index": False},
            "chunks": {"type": "nested", "properties": {"text": TEXT, "vector": VECTOR}},
        }
    )
    assert (fields.text, fields.vector, fields.dimensions) == (("page.body", "tag.words"), "page.vector", 3)
    assert fields.match("tea") == {"multi_match": {"query": "tea", "fields": ["page.body", "tag.words"]}}
    assert fields.text_of({"page": [{"body": "a"}, {"body": ["b", None]}], "page.body": "c"}) == "a b c"


def test_a_copied_title_is_shown_but_not_searched_twice():
    fields = fields_of({"text": TEXT, "title": {"type": "keyword", "copy_to": ["text"]}, "v": VECTOR})
    assert fields.text_of({"text": "hot", "title": "Tea"}) == "Tea hot"
    assert fields.hybrid_body("tea", [1, 0], 5) == {
        "query": {"match": {"text": "tea"}},
        "knn": {"field": "v", "query_vector": [1.0, 0.0], "k": 5},
        "size": 5,
    }


def test_one_of_several_vector_fields_can_be_named():
    assert fields_of({"text": TEXT, "a": VECTOR, "b": VECTOR}, vector="b").vector == "b"


@pytest.mark.parametrize(
    ("properties", "named", "message"),
    [
        ({"v": VECTOR}, {}, "no field of type text"),
        ({"text": TEXT}, {}, "no vector field"),
        ({"text": TEXT, "a": VECTOR, "b": VECTOR}, {}, "a, b. Choose one with --vector-field"),
        ({"text": TEXT, "vec": VECTOR}, {"vector": "vecs"}, "did you mean vec"),
        ({"text": TEXT, "vec": VECTOR}, {"text": ["txt"]}, "did you mean text"),
    ],
)
def test_a_mapping_that_gives_no_two_legs_says_why(properties, named, message):
    with pytest.raises(EsfusionError, match=message):
        fields_of(properties, **named)


def test_the_embedder_must_be_known_and_fit_the_field():
    fields = fields_of({"text": TEXT, "v": VECTOR})
    with pytest.raises(EsfusionError, match="--embedder"):
        fields.load_embedder()
    with pytest.raises(EsfusionError, match="3 dimensions, but the field v has 2"):
        fields.knn([1, 2, 3], 10)
