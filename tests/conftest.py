import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.engines", "tests.entries", "tests.indices", "tests.matrix", "tests.quick", "tests.tap"]

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder with public test collections and published answers, which are not ours to redistribute."""
    from tests.engines import unavailable  # not above, where it would load before pytest can make it a plugin

    if not os.environ.get("ESFUSION_TEST_DATA"):
        unavailable("set ESFUSION_TEST_DATA to a folder with datasets/ and spec/ (see CONTRIBUTING.md)")
    return Path(os.environ["ESFUSION_TEST_DATA"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` runs two processes, each with engines of its own. An engine's tests stay in one of them."""
    for item in items:
        folder, engine = item.path.parent.name, getattr(item, "callspec", None) and item.callspec.params.get("engine")
        if folder == "security":
            group = folder
        elif "engines" in item.fixturenames or folder == "deploy":
            usual = "elasticsearch" if folder in ("frameworks", "deploy") else "opensearch"
            group = engine if isinstance(engine, str) else usual
        else:
            group = item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
