import inspect
from contextlib import ExitStack

import elasticsearch
import pytest

import esfusion
from esfusion.config.experiment import TYPES
from esfusion.errors import EsfusionError
from tests import embedders
from tests.engines import unavailable
from tests.security.secured import Answer, secured_engine, serving


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("secured")


@pytest.fixture(scope="session")
def run(_loop):
    """Gives a sync client's result, or awaits an async one's."""
    return lambda result: _loop.run_until_complete(result) if inspect.isawaitable(result) else result


@pytest.fixture(scope="session")
def secured(folder):
    with ExitStack() as stack:
        try:
            engine = stack.enter_context(secured_engine(folder))
        except EsfusionError as error:
            unavailable(f"a secured Elasticsearch is not available: {error}")
        yield engine


@pytest.fixture(scope="session")
def proxy(secured, folder):
    """Whatever its config names has "private" in its name."""
    arms = {"arms": ["private-control", "private-arm"], "log": str(folder / "trials.jsonl")}
    config = {
        "upstream": secured.url,
        "upstream_tls": {"ca": secured.authority.ca},
        "access_log": True,
        "embedders": {"private-embedder": embedders.CONFIG["embedders"]["origin"]},
        "rerankers": {"private-reranker": {"function": "tests.security.secured:by_length"}},
        "rules": [embedders.RULE | {"embedder": "private-embedder"}],
        "profiles": {"private-control": {"method": "rrf"}, "private-arm": {"method": "combsum"}},
        "experiments": {f"private-{kind}": {"type": kind, "index": f"test-trial-{kind}", **arms} for kind in TYPES},
    }
    with serving(folder, config) as served:
        yield served


@pytest.fixture(scope="session", params=["sync", "async", "proxy"])
def ask(request, secured, proxy, run):
    """ask(headers, path, body) posts through one proxy, or through `.options()` copies of one client."""
    if request.param == "proxy":
        yield lambda headers, path, body: proxy.call("POST", path, body, headers)
        return
    kind = esfusion.AsyncElasticsearch if request.param == "async" else esfusion.Elasticsearch
    client = kind(secured.url, ca_certs=secured.authority.ca, fusion_config=proxy.path, max_retries=0)

    def ask(headers, path, body):
        kinds = {"accept": "application/json", "content-type": f"application/{'x-nd' * isinstance(body, list)}json"}
        try:
            outcome = run(client.options(headers=headers).perform_request("POST", path, body=body, headers=kinds))
        except elasticsearch.ApiError as error:
            outcome = error
        told = {name.lower(): value for name, value in outcome.meta.headers.items()}
        return Answer(outcome.meta.status, outcome.body, told)

    yield ask
    run(client.close())
