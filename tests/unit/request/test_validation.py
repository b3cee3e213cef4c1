"""A bad retriever is refused in Elasticsearch's words."""

import pytest

from esfusion import EsfusionError
from esfusion.request.parse import read_search, syntax_of
from esfusion.request.retrievers import check_version, validate
from tests.indices import knn, match, rrf, summed

STANDARD = {"standard": {"query": match()}}


def tree(kind="rrf", **spec):
    return {"retriever": {kind: spec}}


def check(body, version=(9, 2), params=None):
    search = read_search(syntax_of(body, {}), body, params or {})
    check_version(search, "Elasticsearch", version)
    validate(search, version)
    return search


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            rrf(size=11),
            "Validation Failed: 1: [rrf] requires [rank_window_size: 10] be greater than or equal to [size: 11];",
        ),
        (rrf(options={"rank_window_size": -1}), "1: [rank_window_size] parameter cannot be negative, found [-1];"),
        (
            tree(retrievers=[rrf()["retriever"]], rank_window_size=20),
            "[rrf] requires [rank_window_size: 20] to be smaller than or equal to its sub retriever's rrf "
            "[rank_window_size: 10]",
        ),
        (tree(), "[rrf] must provide [retrievers] or [query]"),
        (tree(retrievers=[STANDARD], query="a"), "[rrf] cannot combine [retrievers] and [query]"),
        (tree(fields=["a"]), "[rrf] [query] must be provided when [fields] is specified"),
        (tree(query="", fields=[]), "1: [rrf] [query] cannot be empty;2: [rrf] [fields] cannot be empty;"),
        (tree("linear", query="a"), "[linear] [normalizer] must be provided when [query] is specified"),
        (rrf(size=11, sort=["a"], query=match()), "[size: 11];2: cannot specify [retriever] and [query, sort];"),
        (tree(retrievers=[{"retriever": STANDARD, "weight": -0.5}]), "[weight] must be non-negative, found [-0.5]"),
        (tree("linear", retrievers=[{"retriever": STANDARD, "normalizer": "x"}]), "Unknown normalizer [x]"),
        (tree(retrievers=[{"weight": 1}]), "retriever component must contain a retriever"),
        (tree(retrievers=[{"nope": {}}]), "unknown retriever [nope]"),
        (tree(retrievers=[STANDARD], window=5), "[rrf] unknown field [window]"),
        (
            tree(retrievers=[{"standard": {"search_after": [1]}}]),
            "[search_after] cannot be used in children of compound",
        ),
        (summed(rank={"rrf": {"rank_constant": 0}}), "[rank_constant] must be greater or equal to [1] for [rrf]"),
        ({"query": match(), "rank": {"rrf": {}}}, "[rrf] requires at least 2 sub-queries to be defined"),
        (tree(retrievers=[{"knn": knn(k=0)}]), "[k] must be greater than 0"),
        (tree(retrievers=[{"knn": knn(num_candidates=2)}]), "[num_candidates] cannot be less than [k]"),
        (tree(retrievers=[{"knn": knn(num_candidates=10001)}]), "[num_candidates] cannot exceed [10000]"),
        (tree(retrievers=[{"knn": knn(num_candidates=None)}]), "Required [num_candidates]"),
    ],
)
def test_the_message(body, message):
    with pytest.raises(EsfusionError) as caught:
        check(body)
    assert message in str(caught.value)


def test_scroll():
    with pytest.raises(EsfusionError, match=r"cannot specify \[rrf\] and \[scroll\]"):
        check(rrf(), params={"scroll": "1m"})


def test_fractions_are_dropped():
    assert check(rrf(options={"rank_constant": 0.3, "rank_window_size": "7"})).root.constant == 0


def test_each_version_has_its_own_features():
    weighted = tree(retrievers=[{"retriever": STANDARD, "weight": 2}])
    assert check(weighted).root.weights == (2,)
    with pytest.raises(EsfusionError, match=r'not supported by Elasticsearch 8.19.*compat_version to "9.2"'):
        check(weighted, (8, 19))
    assert check(tree(retrievers=[{"knn": knn(num_candidates=None)}]), (9, 5)).root.window == 10
