"""Chooses which pairs of an engine and an entry point a test runs on.

What a search means depends on the engine, and how it gets there depends on the entry point, but neither depends on
the other. So a test runs on every engine through one entry point, and through the other entry points on one engine.
`--thorough` runs every pair.
"""

import zlib
from collections import defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--thorough", action="store_true", help="run every entry point on every engine, and sampled checks in full"
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "meaning: the cases differ only in what is searched, so one of them is enough for most entry points"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--thorough"):
        return
    by_function = defaultdict(list)
    for item in items:
        if {"engine", "way"} <= params_of(item).keys():
            by_function[item.path, item.originalname].append(item)
    left_out = {item for cases in by_function.values() for item in _redundant(cases)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def params_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _redundant(items):
    """Yields the runs of one test function that show nothing new."""
    first = items[0]
    engines = sorted({params_of(item)["engine"] for item in items})
    # The one engine differs from test to test, so that the suite as a whole meets every pair.
    one_engine = engines[zlib.crc32(first.originalname.encode()) % len(engines)]
    for item in items:
        if params_of(item)["way"] == params_of(first)["way"]:
            continue
        is_more_of_the_same = item.get_closest_marker("meaning") and _case(item) != _case(first)
        if params_of(item)["engine"] != one_engine or is_more_of_the_same:
            yield item


def _case(item):
    """Names a run's parameters, apart from its engine and its entry point."""
    return {name: id(value) for name, value in params_of(item).items() if name not in ("engine", "way")}
