"""`--quick` runs the tests that need no engine, model or browser.

Tests are not labelled. One that asks for the `engines` fixture is left out, and any other is skipped at the moment
that it reaches for one of the three.
"""

import pytest

_REASON = "--quick leaves out tests that need {}"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only what needs no engine, model or browser")


def pytest_configure(config):
    config.addinivalue_line("markers", "not_quick: a child process needs an engine or a model, unseen by --quick")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if _is_known_slow(item)])
        items[:] = [item for item in items if not _is_known_slow(item)]


def _is_known_slow(item):
    return "engines" in item.fixturenames or item.get_closest_marker("not_quick")


@pytest.fixture(scope="session", autouse=True)
def _skip_on_reaching_for_something_slow(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("--quick"):
            _guard_engines(patch)
            patch.setattr("esfusion.models.network.ModelFiles.__init__", _skipper("a model"))
            patch.setattr("playwright.sync_api.PlaywrightContextManager.__enter__", _skipper("a browser"))
        yield


def _skipper(needed):
    return lambda *_, **__: pytest.skip(_REASON.format(needed))


def _guard_engines(patch):
    """Real engines are in the user's cache. A test with a cache of its own has put a stand-in there."""
    from esfusion.local.install import cache_folder

    users_cache = cache_folder()

    def own_cache_only():
        if cache_folder() == users_cache:
            pytest.skip(_REASON.format("an engine"))
        return cache_folder()

    patch.setattr("esfusion.local.install.cache_folder", own_cache_only)
