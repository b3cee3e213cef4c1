"""The pages of `compare` and `tune`, for a user who may only search, over TLS."""

import pytest

from tests.engines import LiveEngine
from tests.reports.shop import open_shop
from tests.reports.test_pages import Pages
from tests.security.secured import PASSWORD


@pytest.fixture(scope="module")
def shop(secured, tmp_path_factory):
    engine = LiveEngine("elasticsearch", secured.url, False)
    connection = {"upstream": secured.url, "upstream_tls": {"ca": secured.authority.ca}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ESFUSION_USER", "reader")
        patch.setenv("ESFUSION_PASSWORD", PASSWORD.format("reader"))
        with open_shop(engine, secured.admin, tmp_path_factory.mktemp("shop"), connection) as shop:
            yield shop


@pytest.mark.thorough
class TestOnASecuredCluster(Pages):
    pass
