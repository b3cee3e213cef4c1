import socket
from contextlib import contextmanager

import pytest

from esfusion.errors import EsfusionError
from tests import engines


@pytest.fixture
def events(monkeypatch, tmp_path):
    """No URL and no Docker. Only `opensearch` starts."""
    events = []

    @contextmanager
    def run_engine(name, data):
        events.append(f"start {name}")
        if name != "opensearch":
            raise EsfusionError("no network")
        yield "http://local"
        events.append(f"stop {name}")

    for name in ("OPENSEARCH", "OPENSEARCH_3", "ELASTICSEARCH"):
        monkeypatch.delenv(f"ESFUSION_TEST_{name}_URL", raising=False)
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    monkeypatch.setattr(engines, "run_engine", run_engine)
    return events


def test_an_engine_starts_once_and_stops_at_the_end(events):
    with engines.engine_pool() as url_of:
        assert url_of("opensearch") == url_of("opensearch") == "http://local"
    assert events == ["start opensearch", "stop opensearch"]


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_a_missing_engine_skips_but_fails_in_ci_and_is_tried_once(events, monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with engines.engine_pool() as url_of:
        for _ in range(2):
            with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="no network") as raised:
                url_of("elasticsearch")
            assert raised.type is outcome
    assert events == ["start elasticsearch"]


def test_a_given_url_that_is_down_is_not_replaced_by_a_local_engine(events, monkeypatch):
    with socket.socket() as deaf, engines.engine_pool() as url_of:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ESFUSION_TEST_OPENSEARCH_3_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(pytest.skip.Exception, match="ESFUSION_TEST_OPENSEARCH_3_URL does not answer"):
            url_of("opensearch-3")
    assert events == []
