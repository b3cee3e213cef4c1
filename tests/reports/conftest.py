from functools import partial

import pytest

from tests.entries import http
from tests.reports.shop import open_shop


@pytest.fixture(scope="session")
def shop(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    with open_shop(engine, partial(http, engine.url), folder, {"upstream": engine.url}) as shop:
        yield shop
