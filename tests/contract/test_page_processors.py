"""The search pipeline's `collapse`, `oversample` and `truncate_hits`."""

import pytest

from tests.entries import http
from tests.indices import hybrid, ids, pipeline, rrf, total

pytestmark = pytest.mark.meaning
BY_PRODUCT = {"collapse": {"field": "product"}}
TRUNCATE = {"truncate_hits": {}}


def processing(*processors, factor=None, **options):
    before = [{"oversample": {"sample_factor": factor, **options}}] if factor else []
    return pipeline() | {"request_processors": before, "response_processors": list(processors)}


@pytest.mark.parametrize("more", [{}, {"fusion": "auto"}, {"fusion": "rrf"}], ids=str)
@pytest.mark.parametrize("search", [hybrid, rrf])
def test_collapse_keeps_the_first_hit_of_each_value(entry, five, search, more):
    plain = entry.search(five, search(size=5, search_pipeline=pipeline(), **more))
    firsts = {}
    for hit in plain["hits"]["hits"]:
        firsts.setdefault(hit["_source"]["product"], hit["_id"])
    response = entry.search(five, search(size=5, search_pipeline=processing(BY_PRODUCT), **more))
    assert (ids(response), len(firsts), total(response)) == (list(firsts.values()), 3, 5)


def test_oversampling_fills_the_page_that_collapse_would_leave_short(entry, five):
    def search(*processors, **options):
        body = hybrid("absent", (1.4, 0), size=2, fusion="rrf", search_pipeline=processing(*processors, **options))
        return ids(entry.search(five, body))

    assert search(BY_PRODUCT) == ["2"]
    assert search(BY_PRODUCT, factor=2) == ["2", "3", "5"]
    assert search(BY_PRODUCT, TRUNCATE, factor=2) == ["2", "3"]


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
def test_the_hits_are_opensearchs_own(entry, engine, many):
    by_colour = {"collapse": {"field": "colour"}}
    rename = {"rename_field": {"field": "colour", "target_field": "shade"}}
    for processors, more in [
        (processing(BY_PRODUCT, TRUNCATE, factor=2.5), {"size": 15}),
        (processing(TRUNCATE, by_colour, factor="1.5"), {"size": 3}),
        (processing(factor=1.1), {}),
        (processing({"truncate_hits": {"context_prefix": "a"}}, factor=3, context_prefix="a"), {}),
        (processing({"truncate_hits": {"target_size": "2"}}), {}),
        (processing({"truncate_hits": {"ignore_failure": True}}), {}),
        (processing(by_colour), {"from": 4, "options": {"pagination_depth": 20}}),
        (processing(by_colour), {"_source": False}),
        (processing(by_colour), {"_source": False, "docvalue_fields": ["colour"]}),
        (processing({"collapse": {"field": "price"}}), {"size": 60}),
        (processing(by_colour, rename), {}),
        (processing(rename, {"collapse": {"field": "shade"}}), {}),
    ]:
        body = hybrid("fox river", k=20, search_pipeline=processors, **more)
        native = http(engine.url, "POST", f"/{many}/_search", body)
        assert entry.search(many, body | {"fusion": "compat"})["hits"] == native["hits"], body


@pytest.mark.usually_on("opensearch")
@pytest.mark.parametrize(
    ("processors", "words"),
    [
        (processing(TRUNCATE), "Must specify target_size unless an earlier processor set original_size"),
        (processing({"truncate_hits": {"target_size": -1}}), "target_size: must be a whole number of at least 0"),
        (processing(factor=0.5), "sample_factor: must be a finite number of at least 1"),
        (processing({"collapse": {}}), "collapse.field: must be text"),
        (processing({"collapse": {"field": "two"}}), "doc has multiple values for field two"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_wrong_processor_is_refused_with_its_cause(entry, engine, make_index, processors, words):
    index = make_index(engine, [{"text": "fox", "vec": [0, 0], "two": [1, 2]}], shared="two-values")
    error = entry.refusal(index, hybrid(search_pipeline=processors, fields=["two"], fusion="compat"))
    assert (error.status, words in str(error)) == (400, True), error
