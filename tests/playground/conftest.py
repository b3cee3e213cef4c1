"""One proxy serves all these tests. Their indices are made by hand, and not by `esfusion load`."""

import pytest
import yaml

from benchmarks.proxy import running_proxy
from tests.playground.using import DOCS, chromium, new_page


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with new_page(browser) as page:
        yield page


@pytest.fixture
def index(engine, make_index):
    return make_index(engine, DOCS, shared="playground", properties={"title": {"type": "text"}})


@pytest.fixture(scope="session")
def process(tmp_path_factory):
    with running_proxy(folder=tmp_path_factory.mktemp("playground"), config={"version": 1}) as process:
        yield process


@pytest.fixture
def serve(process, tap, index):
    """serve(rule, **config) changes the usual config, and returns the proxy's URL. Its requests pass the `tap`."""

    def serve(rule=None, **changes):
        usual = {"index": index, "text_fields": ["title", "text"], "vector_field": "vec", "embedder": "secret-embedder"}
        config = {
            "upstream": tap.url,
            "embedders": {"secret-embedder": {"function": "tests.embedders:near_origin"}},
            "profiles": {"secret-profile": {"method": "rrf", "weights": {"lexical": 2, "knn": 1}}},
            "rules": [{"index": "test-elsewhere", "profile": "rrf"}, usual | (rule or {})],
        }
        text = yaml.safe_dump({key: value for key, value in (config | changes).items() if value is not None})
        assert process.config_file.read_text() == text or process.takes(text)
        return process.url

    return serve


@pytest.fixture
def proxy(serve):
    return serve()
