"""Weights that depend on the query: by its class, or from a fitted model."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from esfusion import checks
from esfusion.fusion.fitted import Weighting
from esfusion.fusion.normalize import excess
from esfusion.fusion.ranking import Ranking
from esfusion.wildcards import matches


class QueryClass(NamedTuple):
    factors: Mapping[str, float]  # on the weights of `lexical` and `knn` legs
    patterns: tuple[str, ...] = ()  # the user's own


# Broder 2002. Whoever knows what they want names it, and names are the lexical leg's strength.
# `python -m benchmarks.classes` measures the factors.
CLASSES = {
    "navigational": QueryClass({"lexical": 3.0, "knn": 1.0}),
    "transactional": QueryClass({"lexical": 1.0, "knn": 1.0}),
    "informational": QueryClass({"lexical": 1.0, "knn": 1.0}),
}
_ASKS = re.compile(r"^(how|what|why|when|where|who|which|is|are|can|does|do|should)\b|\?$")
_NAMES = re.compile(r'^".*"$|\w\.(com|org|net|io)\b|\b(log ?in|sign ?in|homepage|website)\b|[a-z][-_]?\d{2}|\d{4}')
_DEALS = re.compile(
    r"\b(buy|order|price|prices|cheap|cheapest|discount|coupon|deals?|for sale|download|rent|subscribe)\b"
)
_MOST_WORDS = 5  # in a query that names something or wants a deal
_MOST_FACTOR = 1.5  # the natural log of the largest factor on a weight


def read_classes(given: Any, path: checks.Path) -> Mapping[str, QueryClass] | None:
    if isinstance(given, bool):
        return CLASSES if given else None
    classes = dict(CLASSES)
    for name, settings in checks.mapping(given, path, CLASSES).items():
        where = (*path, name)
        checks.mapping(settings, where, ("weights", "patterns"))
        stated = checks.mapping(settings.get("weights", {}), (*where, "weights"), ("lexical", "knn"))
        factors = {kind: checks.number(value, (*where, "weights", kind)) for kind, value in stated.items()}
        patterns = checks.listed(settings.get("patterns", []), (*where, "patterns"))
        folded = tuple(_folded(checks.text(each, (*where, "patterns"))) for each in patterns)
        classes[name] = QueryClass({**CLASSES[name].factors, **factors}, folded)
    return classes


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def classify(text: str, classes: Mapping[str, QueryClass]) -> str:
    query = _folded(text[:1000])
    for name, each in classes.items():
        if any(matches(pattern, query) for pattern in each.patterns):
            return name
    if _ASKS.search(query) or query.count(" ") >= 2 * _MOST_WORDS:
        return "informational"
    if _DEALS.search(query):
        return "transactional"
    return "navigational" if query.count(" ") < _MOST_WORDS and _NAMES.search(query) else "informational"


def query_features(text: str, legs: Mapping[str, Ranking]) -> list[float]:
    """Returns the query's length and digits, how sure of itself each leg is, and how far the legs agree."""
    has_digit = any(map(str.isdigit, text))
    features = [math.log1p(len(text.split())), 1.0 if has_digit else 0.0]
    tops = [set(islice(legs[leg], 10)) for leg in sorted(legs)]
    for leg in sorted(legs):
        scores = list(islice(legs[leg].values(), 10)) or [0.0]
        features += [math.log1p(max(scores[0], 0.0)), excess(scores)[0], math.log1p(max(scores[0] - scores[-1], 0.0))]
    return [*features, len(set.intersection(*tops)) / 10]


def predicted_factors(weighting: Weighting, features: Sequence[float]) -> dict[str, float]:
    factors = {}
    for leg, slopes in weighting.slopes.items():
        log = weighting.intercepts.get(leg, 0.0) + sum(slope * x for slope, x in zip(slopes, features, strict=False))
        factors[leg] = math.exp(min(max(log, -_MOST_FACTOR), _MOST_FACTOR))
    return factors
