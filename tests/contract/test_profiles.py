"""Which profile fuses a search, and that the choice never reaches the cluster."""

import pytest

from tests.entries import Failed
from tests.indices import hybrid, ids, match, rrf, scores, summed

PROFILES = {f"k{k}": {"method": "rrf", "k": k} for k in (1, 2, 3, 4)}
CONFIG = {
    "profiles": PROFILES,
    "rules": [{"index": "other-*", "profile": "native"}, {"index": "test-*", "profile": "k4"}],
}


def constant(response):
    """RRF's k, from the score of the document that only the vector leg has, at rank 4."""
    return round(1 / scores(response)[ids(response).index("5")] - 4)


def test_the_order_of_choice(configured, five):
    entry = configured(**CONFIG)
    header, url = {"X-Esfusion-Profile": "k3"}, {"fusion": "k2"}
    assert constant(entry.search(five, summed(fusion="k1"), url, header)) == 1
    assert constant(entry.search(five, summed(), url, header)) == 2
    assert constant(entry.search(five, summed(), None, header)) == 3
    assert constant(entry.search(five, summed())) == 4


def test_an_object_starts_from_its_profile_or_the_textbook_or_what_would_apply(configured, five):
    entry = configured(**CONFIG)
    assert constant(entry.search(five, summed(fusion={"profile": "k2", "depth": 50}))) == 2
    assert constant(entry.search(five, summed(fusion={"method": "rrf"}))) == 60
    assert constant(entry.search(five, summed(fusion={"depth": 50}))) == 4


def test_an_object_can_adjust_compat(entry, five):
    response = entry.search(five, rrf(fusion={"k": 1, "depth": 5}, size=3))
    assert scores(response) == [0.8333334, 0.5833334, 0.5]
    assert "does not apply to the profile compat" in str(entry.refusal(five, rrf(fusion={"normalize": "zscore"})))


@pytest.mark.parametrize("body", [hybrid(), {"query": match()}])
def test_the_choice_never_reaches_the_cluster(tapped, tap, five, body):
    tapped.search(five, body | {"fusion": "rrf"}, {"fusion": "combsum"}, {"X-Esfusion-Profile": "auto"})
    tapped.request("POST", f"/{five}/_msearch", [{}, body | {"fusion": "rrf"}, {}, {}], {"fusion": "combsum"})
    tapped.request("GET", f"/{five}/_count", headers={"X-Esfusion-Profile": "auto"})
    for seen in tap.seen:
        assert "fusion" not in seen.params
        assert "x-esfusion-profile" not in seen.headers
        assert b'"fusion"' not in seen.body


def test_native_forwards_the_request_without_esfusions_keys(tapped, tap, five):
    with pytest.raises(Failed, match=r"retriever"):  # none of these clusters has `rrf`
        tapped.search(five, rrf(fusion="native"))
    assert tap.searches == [rrf()]


@pytest.mark.parametrize("feature", [{"min_score": 0.2}])
def test_a_rule_does_not_break_a_summed_search(connect, way, engine, tap, five, feature):
    entry = connect(way, tap.url, engine.is_opensearch, CONFIG)
    try:
        entry.search(five, summed(**feature))
    except Failed:
        if not engine.is_opensearch:
            raise
    assert tap.searches == [summed(**feature)]


def test_a_request_that_chooses_gets_fusion_or_a_400(entry, five):
    error = entry.refusal(five, summed(fusion="rrf", terminate_after=1))
    assert (error.status, "[terminate_after]" in str(error)) == (400, True)
