import pytest

from tests.engines import LiveEngine
from tests.indices import FIVE
from tests.proxies import operated, until
from tests.toxic import toxic


@pytest.fixture(scope="session")
def one_engine(engines):
    """For what the proxy does whatever the engine."""
    return LiveEngine("opensearch", engines("opensearch"), True)


@pytest.fixture(scope="session")
def docs(one_engine, make_index):
    return make_index(one_engine, FIVE, shared="five")


@pytest.fixture(scope="package")
def _proxy(tmp_path_factory, one_engine):
    with operated(tmp_path_factory.mktemp("proxy"), {"upstream": one_engine.url}) as proxy:
        yield proxy


@pytest.fixture
def proxy(_proxy):
    """One process serves all these tests, each under its own config, and none may leave a request or a fault in it."""
    _proxy.reload()
    yield _proxy
    _proxy.reload()
    until(lambda: _proxy.metric("requests_in_flight") == 1)  # the one that asks
    assert [line for line in _proxy.log if "stack" in line] == []


@pytest.fixture
def node(one_engine):
    with toxic(one_engine.url) as relay:
        yield relay


@pytest.fixture
def other_node(one_engine):
    with toxic(one_engine.url) as relay:
        yield relay
