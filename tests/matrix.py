"""Chooses which pairs of an engine and an entry point a test runs on.

What a search means depends on the engine, and how it gets there depends on the entry point, but neither depends on
the other. So a test runs on every engine through one entry point, and through the other entry points on one engine.
Of a test with several cases, the first runs on every engine, and the engines take turns at the others. `--thorough`
runs them all.
"""

import zlib
from collections import defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--thorough", action="store_true", help="run every entry point on every engine, and sampled checks in full"
    )
    parser.addoption("--only-engine", metavar="NAME", help="run only the tests whose `engine` is this one")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "meaning: the cases differ only in what is searched, so one of them is enough for most entry points"
    )
    config.addinivalue_line(
        "markers", "usually_on(*engines): a slow test that says little of the engine; only --thorough runs the others"
    )
    config.addinivalue_line("markers", "thorough: a slow test of something that seldom changes")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if name := config.getoption("--only-engine"):
        _leave_out(config, items, {item for item in items if params_of(item).get("engine") != name})
    if not config.getoption("--thorough"):
        _leave_out(
            config,
            items,
            {item for item in items if _is_on_an_unusual_engine(item) or item.get_closest_marker("thorough")},
        )
        by_function = defaultdict(list)
        for item in items:
            if "engine" in params_of(item) and "engines" in item.fixturenames:
                by_function[item.path, item.originalname].append(item)
        _leave_out(config, items, {item for runs in by_function.values() for item in _redundant(runs)})


def _leave_out(config, items, unwanted):
    config.hook.pytest_deselected(items=list(unwanted))
    items[:] = [item for item in items if item not in unwanted]


def params_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_on_an_unusual_engine(item):
    usual, engine = item.get_closest_marker("usually_on"), params_of(item).get("engine")
    return usual and engine and engine not in usual.args


def _redundant(items):
    """Yields the runs of one test function that show nothing new."""
    first = items[0]
    engines = sorted({params_of(item)["engine"] for item in items})
    # The one engine differs from test to test, so that the suite as a whole meets every pair.
    one_engine = engines[zlib.crc32(first.originalname.encode()) % len(engines)]
    by_case = defaultdict(list)
    for item in items:
        if params_of(item).get("way") == params_of(first).get("way"):
            by_case[tuple(_case(item).items())].append(item)
            continue
        is_more_of_the_same = item.get_closest_marker("meaning") and _case(item) != _case(first)
        if params_of(item)["engine"] != one_engine or is_more_of_the_same:
            yield item
    for turn, runs in enumerate(list(by_case.values())[1:]):
        yield from (item for item in runs if item is not runs[turn % len(runs)])


def _case(item):
    """Names a run's parameters, apart from its engine and its entry point."""
    return {name: id(value) for name, value in params_of(item).items() if name not in ("engine", "way")}
