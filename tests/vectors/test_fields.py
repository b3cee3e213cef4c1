"""Which fields a rule covers, and what the model reads of them."""

import pytest

from tests.indices import hits, match

TEXT = {"type": "text"}
SUB_FIELDS = {"english": TEXT | {"analyzer": "simple"}, "raw": {"type": "keyword"}}
PROPERTIES = {
    "text": TEXT | {"fields": SUB_FIELDS, "copy_to": ["all", "exact"]},
    "all": TEXT | {"fields": {"english": SUB_FIELDS["english"]}},
    "exact": {"type": "keyword"},
    "notes": TEXT,
}
PAGE = '<style>.a{color:red}</style><script>var b</script><div class="c"><h1>Red fox</h1><p>It <b>runs</b> &amp; hides.'


def test_a_field_covers_its_sub_fields_and_copies_that_are_searched_by_words(shop, connect, way):
    shop.create({"1": "red fox", "2": "grey wolf"}, mappings={"properties": PROPERTIES})
    shop.embed()
    entry = connect(way, shop.engine.url, shop.engine.is_opensearch, shop.config)

    def found(field):
        return len(hits(entry.search(shop.name, {"query": {"match": {field: "red fox"}}, "fusion": {"floor": "none"}})))

    fields = ["text.english", "all", "all.english", "text.raw", "exact", "notes"]
    assert list(map(found, fields)) == [2, 2, 2, 1, 1, 0]


@pytest.mark.usually_on("opensearch")
def test_a_reranker_reads_what_a_searched_field_was_copied_from(shop, connect):
    shop.more = {"rerankers": {"length": {"function": "tests.plugin:by_length"}}}
    shop.create({"1": "fox", "2": "a fox and a hen"}, mappings={"properties": PROPERTIES})
    shop.embed()
    entry = connect("sync", shop.engine.url, shop.engine.is_opensearch, shop.config)
    found = entry.search(shop.name, {"query": {"match": {"all": "fox"}}, "fusion": {"rerank": {"with": "length"}}})
    assert [(hit["_id"], hit["_score"]) for hit in hits(found)] == [("2", 15), ("1", 3)]


@pytest.mark.usually_on("opensearch")
def test_embed_fields_are_embedded_in_the_place_of_the_searched_ones(shop, connect):
    shop.rule |= {"embed_fields": ["notes"], "also": [{"embedder": "two", "vector_field": "other"}]}
    shop.create({"1": {"text": "A-1", "notes": "red fox"}, "2": {"text": "A-2", "notes": "grey wolf"}})
    shop.embed()
    assert shop.is_all_fresh(text=lambda source: source["notes"])
    assert shop.is_all_fresh(field="other", model="two", text=lambda source: source["notes"])
    entry = connect("sync", shop.engine.url, shop.engine.is_opensearch, shop.config)
    assert hits(entry.search(shop.name, {"query": match("grey wolf")}))[0]["_id"] == "2"


@pytest.mark.usually_on("opensearch")
@pytest.mark.parametrize("passages", [False, True])
def test_the_model_reads_no_markup_and_other_text_as_it_is(shop, connect, passages):
    code, shop.rule["passages"] = "if a<b and c>d:  return List<String>", passages
    shop.create({"page": PAGE, "code": code, "blank": "<p> </p><!-- nothing -->"})
    shop.embed()
    assert set(shop.model.texts) - {"a"} == {"Red fox\n\nIt runs & hides.", code}
    entry = connect("sync", shop.engine.url, shop.engine.is_opensearch, shop.config)
    best = hits(entry.search(shop.name, {"query": match("red fox it runs hides")}))[0]
    assert best["_source"]["text"] == PAGE
    assert [each["text"] for each in best.get("_passages", ())] == ["Red fox\n\nIt runs & hides."] * passages
