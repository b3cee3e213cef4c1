"""Whether a search is fused, forwarded, degraded or refused, for each reason of `routing/decide.py`."""

import pytest

from esfusion.routing import Forwarded
from esfusion.routing.decide import DEGRADED, FORWARDED
from esfusion.wire import OUTCOME_HEADER, Reply, loads
from tests.embedders import CONFIG as TEXT_RULE
from tests.indices import FIVE, hybrid, ids, knn_query, match, pipeline, rrf, summed
from tests.scripted.cluster import INDEX, ScriptedCluster, error

PROFILE_RULE = {"rules": [{"index": INDEX, "profile": "rrf"}]}
TEXT = {"query": match()}
FORBIDDEN = error(403, "security_exception")


def outcome(answer):
    return answer.outcome if isinstance(answer, Forwarded) else answer.headers[OUTCOME_HEADER]


def test_a_search_that_does_not_concern_esfusion_has_no_plan():
    cluster = ScriptedCluster(FIVE)
    assert (cluster.run(TEXT), cluster.run(summed())) == (None, None)


@pytest.mark.parametrize("engine", ["opensearch", "elasticsearch"])
@pytest.mark.parametrize(
    ("config", "body"),
    [
        ({}, rrf()),
        ({}, hybrid()),
        ({}, summed(fusion="auto")),
        (PROFILE_RULE, summed()),
        (TEXT_RULE, TEXT | {"fusion": {"profile": "auto", "floor": "none"}}),
        ({}, summed(fusion="rrf", min_score=0.001)),
    ],
)
def test_fused(engine, config, body):
    reply = ScriptedCluster(FIVE, engine, config).run(body)
    assert outcome(reply) == "fused"
    assert sorted(ids(reply.body)) == list("12345")


# The reason, the config, the body, and whether the cluster is asked anything first.
FORWARDS = [
    ("native", {}, rrf(fusion="native"), False),
    ("native", TEXT_RULE, TEXT | {"fusion": "compat"}, False),
    ("native", {}, summed(fusion="compat"), True),  # Elasticsearch adds them up itself
    ("nothing_to_fuse", {}, TEXT | {"fusion": "rrf"}, False),
    ("no_text", TEXT_RULE, {"query": {"term": {"colour": "red"}}}, False),
    ("two_texts", TEXT_RULE, {"query": {"bool": {"must": [match("red fox"), match("dog")]}}}, False),
    ("has_vectors", TEXT_RULE, {"query": {"bool": {"should": [match(), knn_query()]}}}, False),
    ("no_profile", TEXT_RULE, summed(), False),
    ("raw_scores", PROFILE_RULE, summed(min_score=2), False),
    ("unsupported", PROFILE_RULE, summed(terminate_after=5), True),
    ("unsupported", TEXT_RULE, TEXT | {"terminate_after": 5}, True),
]


@pytest.mark.parametrize(("reason", "config", "body", "looks_up"), FORWARDS)
def test_forwarded_as_it_came_but_for_its_fusion_key(reason, config, body, looks_up):
    cluster = ScriptedCluster(FIVE, "elasticsearch", config)
    answer = cluster.run(body)
    assert outcome(answer) == f"forwarded; reason={reason}"
    assert loads(answer.body) == {key: value for key, value in body.items() if key != "fusion"}
    # Under a rule with an embedder, any search must know which fields to hide.
    requests = [each for trip in cluster.trips for each in trip if "_fingerprint" not in str(each)]
    assert bool(requests) == looks_up


@pytest.mark.parametrize(("config", "body", "look_up"), [({}, hybrid(), "_settings"), (TEXT_RULE, TEXT, "_field_caps")])
def test_forwarded_if_the_cluster_refuses_a_look_up(config, body, look_up):
    cluster = ScriptedCluster(FIVE, config=config)
    cluster.replies[look_up] = FORBIDDEN
    assert outcome(cluster.run(body)) == "forwarded; reason=refused"


def test_an_asynchronous_search_is_forwarded():
    answer = ScriptedCluster(FIVE, config=TEXT_RULE).run(TEXT, endpoint="_async_search")
    assert outcome(answer) == "forwarded; reason=endpoint"


def without_embedder(cluster):
    cluster.replies["embedder"] = error(503)


def without_vectors(cluster):
    cluster.replies["_field_caps"] = Reply(200, {"indices": [INDEX], "fields": {}})


def without_knn(cluster):
    cluster.spoil = lambda body, reply: error(503) if "knn" in str(body) else reply


FAULTS = {"embedder": without_embedder, "no_vectors": without_vectors, "leg_failed": without_knn}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_text_search_falls_back_on_its_text_unless_it_chose_its_profile(reason):
    cluster = ScriptedCluster(FIVE, config=TEXT_RULE)
    FAULTS[reason](cluster)
    body = {"query": match(f"fox {reason}")}  # a text whose vector no other test has cached
    reply = cluster.run(body)
    assert (outcome(reply), ids(reply.body)) == (f"degraded; reason={reason}", list("4321"))
    assert not cluster.run(body | {"fusion": "rrf"}).ok


def test_a_time_out_is_a_partial_answer():
    cluster = ScriptedCluster(FIVE)
    cluster.spoil = lambda body, reply: Reply(200, reply.body | {"timed_out": True})
    assert outcome(cluster.run(rrf())) == "degraded; reason=partial"


def test_every_reason_has_a_test_here():
    in_tests_of_vectors = ("other_model", "missing_vectors", "narrow_filter")
    assert {case[0] for case in FORWARDS} | {"refused", "endpoint"} == FORWARDED.keys()
    assert {*FAULTS, "partial", *in_tests_of_vectors} == DEGRADED.keys()


@pytest.mark.parametrize(
    ("config", "body", "params", "cause"),
    [
        ({}, summed(fusion="rrf", terminate_after=5), {}, "terminate_after"),
        ({}, summed(fusion="rrf"), {"format": "yaml"}, "format"),
        ({}, rrf(ext={"rerank": {}}), {}, "ext"),
        ({}, hybrid(fusion="compat", search_pipeline=pipeline(), slice={"id": 0, "max": 2}), {}, "slice"),
        ({}, TEXT | {"fusion": "rrf", "min_score": 1}, {}, "min_score"),
        # OpenSearch has no `knn` section, so it could not answer this if it were forwarded.
        (PROFILE_RULE, summed(terminate_after=5), {}, "terminate_after"),
    ],
)
def test_refused_with_the_cause_and_without_a_search(config, body, params, cause):
    cluster = ScriptedCluster(FIVE, config=config)
    reply = cluster.run(body, params)
    assert reply.status == 400
    assert f"[{cause}]" in reply.cause["reason"]
    assert all(request.method == "GET" for trip in cluster.trips for request in trip)


def test_a_search_that_chose_compat_is_refused_if_its_pipeline_cannot_be_read():
    cluster = ScriptedCluster(FIVE)
    cluster.replies["_settings"] = FORBIDDEN
    assert cluster.run(hybrid(fusion="compat")).status == 403
