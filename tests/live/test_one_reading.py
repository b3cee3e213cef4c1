"""How much of the code, and how many round trips, stand between a text search and its legs."""

import sys
import uuid
from pathlib import Path
from unittest.mock import patch

import pytest

import esfusion
from esfusion.config.settings import read_config
from esfusion.drive import drive
from esfusion.routing import Fuser
from esfusion.wire import OUTCOME_HEADER, Reply, Request, dumps
from tests.embedders import CONFIG, RULE
from tests.entries import Failed, http
from tests.indices import COLOURS, hits, match

PACKAGE = Path(esfusion.__file__).parent
FACETED = {"query": {"bool": {"must": match("fox dog"), "filter": {"range": {"price": {"gte": 0}}}}}, "aggs": COLOURS}
NEAR_ORIGIN = {"embedders": {"origin": {"function": "tests.embedders:near_origin"}}, "rules": [RULE]}


def files_entered(run):
    """Returns the files that each of three runs enters. Other tests' background work may enter more in any one."""
    runs = []
    for entered in (set(), set(), set()):
        sys.setprofile(lambda frame, event, _, add=entered.add: event == "call" and add(Path(frame.f_code.co_filename)))
        try:
            with patch("esfusion.tracing.is_on", lambda: False):  # another test may have set up a tracer
                result = run()
        finally:
            sys.setprofile(None)
        runs.append({str(path.relative_to(PACKAGE)) for path in entered if path.is_relative_to(PACKAGE)})
    return result, sorted(set.intersection(*runs))


def test_a_faceted_text_search_enters_few_files(connect, engine, many, clock):
    """Through the async client, so that every step runs on this thread. Its vector and its cut-off are known."""
    entry = connect("async", engine.url, engine.is_opensearch, NEAR_ORIGIN)
    entry.search(many, FACETED)
    response, files = files_entered(lambda: entry.search(many, FACETED))
    assert hits(response)
    assert response["aggregations"]
    assert "ranking/refine.py" in files
    assert len(files) <= 45, " ".join(files)


@pytest.mark.parametrize("default_pipeline", [False, True])
def test_a_new_callers_first_text_search_waits_for_one_look_up(engine, make_index, default_pipeline):
    index, trips = make_index(engine, [{"_id": "1", "text": "fox", "vec": [0, 0]}]), []
    if default_pipeline:
        if not engine.is_opensearch:
            pytest.skip("only OpenSearch has search pipelines")
        name = f"test-{uuid.uuid4().hex[:8]}"
        http(
            engine.url,
            "PUT",
            f"/_search/pipeline/{name}",
            {"request_processors": [{"filter_query": {"query": match()}}]},
        )
        http(engine.url, "PUT", f"/{index}/_settings", {"index.search.default_pipeline": name})

    def send(request):
        try:
            return Reply(200, http(engine.url, request.method, request.path, request.body, request.params))
        except Failed as error:
            return Reply(error.status, error.body)

    def watched(plan):
        replies = None
        while True:
            try:
                batch = plan.send(replies)
            except StopIteration as end:
                return end.value
            trips.extend([batch] if any(isinstance(step, Request) for step in batch) else [])
            replies = yield batch

    fuser = Fuser(read_config(CONFIG))
    for caller in ("the process's first", "another"):
        trips.clear()
        plan = fuser.plan((index, "_search"), {}, dumps({"query": match()}), {"x-user": caller})
        assert drive(watched(plan), send).headers[OUTCOME_HEADER] == "fused"
        runs_a_leg = [
            any(b'"fox"' in (getattr(step, "body", None) or b"") and "pipeline" not in step.path for step in trip)
            for trip in trips
        ]
        assert runs_a_leg.index(True) <= 1, trips
