"""What the tests of the vector index share."""

import time

import pytest

from tests.indices import match

one_engine = pytest.mark.usually_on("elasticsearch")
two_engines = pytest.mark.usually_on("elasticsearch", "opensearch")
THREE = {"1": "kerosene heater", "2": "garden hose", "3": "wool socks"}
# The kNN leg's own scores. A document scores 1 for its own text, and less for any other.
BY_MEANING = {"method": "combsum", "normalize": "none", "weights": [0, 1], "floor": "none", "loosen": True}


def same_text(text, *filters, **more):
    """Returns a search for just the documents whose vector is that of a text."""
    query = {"bool": {"must": match(text), "filter": list(filters)}}
    return {"query": query, "fusion": BY_MEANING | {"floor": {"knn": 0.9999, "lexical": 1e6}}, **more}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
