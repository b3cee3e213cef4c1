"""The short form of `python -m benchmarks.soak`."""

import pytest

from benchmarks.soak.load import flaw_in
from benchmarks.soak.run import WORKERS, Result, Sample, soak

LOAD = ("fused searches answered whole", "writes acknowledged", "writes to be embedded, acknowledged")


@pytest.mark.thorough
def test_a_node_dies_and_returns_under_load_while_the_config_is_reloaded():
    for seconds in (20, 120):  # a busy machine needs longer to make enough requests
        result = soak("opensearch", seconds=seconds, victims=["data"], pause=0.15)
        assert result.failures == [], result.wrong[:1]
        if (fewest := min(result.counts[what] for what in LOAD)) > 100:
            break
    assert fewest > 100
    assert result.counts["application: requests compared with the twin's"] > 10
    said = [line["message"] for line in result.log]
    assert said.count("reloaded the config") == 2 * WORKERS
    assert any("is down" in each for each in said)
    assert any("kept the old config" in each for each in said)
    assert sum("`embed --follow` is killed" in event for event in result.events) == 2
    # Only a request that was at the node as it died may fail.
    assert sum(count for what, count in result.counts.items() if "refused" in what or "broke" in what) <= 6


@pytest.mark.parametrize(
    ("last", "failure"), [((200, 9, 0), "memory"), ((100, 90, 0), "sockets"), ((100, 9, 1), "open")]
)
def test_the_soak_notices_growth(last, failure):
    (found,) = Result(samples=[Sample(100, 9, 0)] * 8 + [Sample(*last)] * 2).failures
    assert failure in found


BLUE = {"hits": {"hits": [{"_source": {"colour": "blue"}}]}}
NO_HITS, NO_BUCKETS = {"hits": {"hits": []}}, {"buckets": []}


@pytest.mark.parametrize(
    ("inner_hits", "aggregations", "part"),
    [
        ({"group": BLUE}, {}, "inner_hits"),
        ({}, {"best": BLUE, "colours": NO_BUCKETS}, "top_hits"),
        ({}, {"best": NO_HITS, "colours": {"buckets": [{"key": "red"}, {"key": "blue"}]}}, "a bucket"),
    ],
)
def test_the_soak_notices_an_excluded_document_behind_the_hits(inner_hits, aggregations, part):
    hit = {"_id": "1", "_score": 1, "_source": {"colour": "red"}, "inner_hits": inner_hits}
    assert flaw_in({"hits": {"hits": [hit]}, "aggregations": aggregations}).endswith(f"excludes is in {part}")


def test_the_soak_notices_a_page_that_is_silently_short():
    hits = {"total": {"value": 2}, "hits": [{"_id": "1", "_score": 1, "_source": {"colour": "red"}}]}
    assert "short" in flaw_in({"timed_out": False, "_shards": {"total": 2, "successful": 2}, "hits": hits})
    assert flaw_in({"timed_out": False, "_shards": {"total": 2, "successful": 1}, "hits": hits}) is None
