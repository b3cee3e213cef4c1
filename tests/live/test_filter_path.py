import pytest

from esfusion.routing.filter_path import filtered
from tests.entries import http
from tests.indices import COLOURS


@pytest.mark.parametrize(
    "paths",
    [
        *("hits.hits._id", "hits.*.value,timed_out", "**.key", "hits.hits._s*", "nothing", "hits.hits._source.vec"),
        *("-hits.hits,-took", "-**._source,-took", "hits,-hits.hits._source", "**.buckets,-**.doc_count", "hits.**"),
        *(
            "hits.total.value.deeper",
            "-took,-hits.total.*",
            "aggregations.none",
            "-took,-**.key",
            " hits.total , _shards",
        ),
    ],
)
def test_it_filters_as_the_engine_does(engine, five, paths):
    body = {"aggs": COLOURS | {"none": {"terms": {"field": "absent"}}}}
    if engine.is_opensearch and "-**" in paths:  # there, such a path also drops every list that was empty
        body = {"aggs": COLOURS}
    whole = http(engine.url, "POST", f"/{five}/_search", body)
    assert filtered(whole, paths) == http(engine.url, "POST", f"/{five}/_search", body, {"filter_path": paths})
