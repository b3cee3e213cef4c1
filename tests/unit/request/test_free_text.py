"""Which words a query ranks by."""

import pytest

from esfusion.request.text import FreeText, free_texts, without_clicks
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


@pytest.mark.parametrize(
    "typed",
    [
        *(
            "text2:fox",
            "fo?",
            "red f?x",
            "red fox 12?",
            "[1 TO 5]",
            "/fox/",
            "(red fo*) AND a:b",
            "(red AND fox",
            "AND",
        ),
        *("(red fox) AND (acme)", "(fox) AND text:(acme)", "(red fox) OR a:b", "red fox a:b", "NOT fox", "a:b AND c:d"),
        *(
            "(fox) AND a:b || c:d",
            "a:b AND !fox",
            "fox^2 AND a:b",
            "fox\u00a0AND\u00a0a:b",
            "(" * 900 + "fox" + ")" * 900 + " AND a:b",
        ),
    ],
    ids=lambda typed: typed[:30],
)
def test_a_query_string_in_doubt_has_no_text(typed):
    assert texts({"query_string": {"query": typed, "default_field": "text"}}) == []


@pytest.mark.parametrize(
    ("typed", "operator", "words", "requires_all", "rest"),
    [
        ("where is my fox?", "or", "where is my fox?", False, None),
        ("(where is it?) AND a:b", "or", "where is it?", False, "*:* AND a:b"),
        ("(red AND fox)", "or", "red fox", True, None),
        ("text:(red OR fox)", "or", "red fox", False, None),
        ("(red fox) AND colour:(dark AND red)", "or", "red fox", False, "*:* AND colour:(dark AND red)"),
        ("(((red AND fox) AND a:b) AND NOT (c:d))", "or", "red fox", True, "(( *:* AND a:b) AND NOT (c:d))"),
        ("n:[1 TO 5] AND (c\\+\\+ (book))", "or", "c++ book", False, "n:[1 TO 5] AND *:*"),
        ('(red fox "big tail" NOT dog)', "and", "red fox", True, '( *:* *:* "big tail" NOT dog)'),
    ],
)
def test_a_query_string_gives_up_its_words_and_keeps_the_rest(typed, operator, words, requires_all, rest):
    query = {"query_string": {"query": typed, "default_field": "text", "default_operator": operator}}
    finder = FreeText(*free_texts(query, ["text"]), ["text"])
    kept = [" ".join(each["query_string"]["query"].split()) for each in finder.restrictions_of(query)]
    assert (finder.text.words, finder.requires_every_word(query), kept) == (words, requires_all, [rest] * bool(rest))


@pytest.mark.parametrize(
    ("place", "more", "requires_all"),
    [("must", {}, True), ("should", {}, False), ("should", {"minimum_should_match": 2}, True)],
)
def test_a_clause_for_each_word_is_one_text_also_in_each_of_several_fields(place, more, requires_all):
    def in_field(name):
        return {"bool": {place: [{"match": {name: word}} for word in ("red", "fox")], **more}}

    query = {"dis_max": {"queries": [in_field("text"), in_field("title")]}}
    finder = FreeText(*free_texts(query, ["text", "title"]), ["text", "title"])
    assert (finder.text.words, finder.requires_every_word(query)) == ("red fox", requires_all)
    assert "fox" not in str(finder.restrictions_of(query))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"bool": {"must": match("red fox"), "should": match("organic")}}, ["red fox"]),
        ({"bool": {"should": [match("the red fox"), match("Red Fox")]}}, ["the red fox"]),
        ({"bool": {"should": [match("red fox"), match("dog")]}}, ["red fox", "dog"]),
        ({"bool": {"must": [match("fox"), match("fox dog")]}}, ["fox", "fox dog"]),
        ({"bool": {"must": RED, "filter": match()}}, []),
        ({"bool": {"must_not": match()}}, []),
        ({"pinned": {"ids": ["1"], "organic": {"nested": {"path": "p", "query": match()}}}}, ["fox"]),
    ],
)
def test_the_text_is_what_the_query_ranks_by(query, expected):
    assert texts(query) == expected


def test_a_clause_that_requires_every_word_counts_if_all_clauses_must_match():
    strict = {"match": {"text": {"query": "red fox", "operator": "and"}}}
    finder = FreeText(*free_texts(strict, ["text"]), ["text"])
    queries = [{"bool": {"should": [strict, match("red fox")], "minimum_should_match": least}} for least in (1, 2)]
    assert list(map(finder.requires_every_word, queries)) == [False, True]


@pytest.mark.parametrize("click", [RED, {"query_string": {"query": 'colour:"red"'}}])
@pytest.mark.parametrize(("kinds", "is_click"), [(["terms"], True), (["stats"], False), (["max", "terms"], True)])
def test_a_filter_is_a_click_only_if_an_aggregation_shows_counts_for_its_field(click, kinds, is_click):
    query, aggs = {"bool": {"must": match(), "filter": click}}, {kind: {kind: {"field": "colour"}} for kind in kinds}
    assert (without_clicks(query, aggs, FreeText(*free_texts(query, ["text"]), ["text"])) != query) == is_click
