"""Which words a query ranks by."""

import pytest

from esfusion.request.text import free_texts
from tests.indices import RED, match


def texts(query):
    return [each.words for each in free_texts(query, ["text"])]


@pytest.mark.parametrize("text", ['27" monitor', '27" x 15" frame', "cable (2m)", "[new] c++ book", "a:b", "usb-c"])
def test_what_a_shopper_types_is_text(text):
    assert texts({"simple_query_string": {"query": text}}) == [text]


@pytest.mark.parametrize("text", ['"red fox"', "fox -dog", "fox +dog", "fox | dog", "fo*", "fox~1"])
def test_operators_are_text_only_where_they_are_switched_off(text):
    assert texts({"simple_query_string": {"query": text}}) == texts({"query_string": {"query": text}}) == []
    assert texts({"simple_query_string": {"query": text, "flags": "NONE"}}) == [text]


@pytest.mark.parametrize("text", ["text:fox", "fox AND dog", "fo?", "[1 TO 5]", "/fox/"])
def test_query_string_has_more_syntax(text):
    assert texts({"query_string": {"query": text}}) == []


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"bool": {"must": match("red fox"), "should": match("organic")}}, ["red fox"]),
        ({"bool": {"should": [match("the red fox"), match("Red Fox")]}}, ["the red fox"]),
        ({"bool": {"should": [match("fox"), match("dog")]}}, ["fox", "dog"]),
        ({"bool": {"must": [match("fox"), match("fox dog")]}}, ["fox", "fox dog"]),
        ({"bool": {"must": RED, "filter": match()}}, []),
        ({"bool": {"must_not": match()}}, []),
        ({"pinned": {"ids": ["1"], "organic": {"nested": {"path": "p", "query": match()}}}}, ["fox"]),
    ],
)
def test_the_text_is_what_the_query_ranks_by(query, expected):
    assert texts(query) == expected
