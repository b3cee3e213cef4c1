"""The proxy's Prometheus metrics. Several workers keep theirs in one folder, and any of them answers for all."""

import functools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import prometheus_client as prometheus
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from esfusion.config import Config
from esfusion.config.limits import Limits
from esfusion.errors import OverLimit
from esfusion.fusion.fitted import drift
from esfusion.routing.call import Outcome
from esfusion.search.report import Report

prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
_OWN = CollectorRegistry()
REQUIRED_WORDS = "required_words"  # the reason of a fused search that was only reordered
_MOST_FIELD_LISTS, _field_lists = 100, set[str]()  # callers name the fields, and each list makes a series
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"esfusion_{name}", meaning, labels, registry=_OWN)


def _histogram(name: str, meaning: str, buckets: Iterable[float], *labels: str) -> Histogram:
    return Histogram(f"esfusion_{name}", meaning, labels, registry=_OWN, buckets=tuple(buckets))


def _gauge(name: str, meaning: str, of_workers: str, *labels: str) -> Gauge:
    return Gauge(f"esfusion_{name}", meaning, labels, registry=_OWN, multiprocess_mode=f"live{of_workers}")  # type: ignore[arg-type]


REQUESTS = _counter("requests", "Requests that have ended. Status 499: the caller left.", "route", "status")
REQUEST_SECONDS = _histogram("request_seconds", "From a request's headers to its response's end.", _SECONDS, "route")
IN_FLIGHT = _gauge("requests_in_flight", "Open requests.", "sum")
UPSTREAM = _counter("upstream_requests", "Requests to each node, by its place in upstream.", "node", "outcome")
NODE_UP = _gauge("node_up", "1 unless a worker has found the node down.", "min", "node")
RELOADED = _gauge("config_reload_ok", "0 if the last reload was refused.", "min")
WRITES_WITHOUT_VECTOR = _counter("writes_without_vector", "Documents that embed_writes could not give a vector.")
FRESH_VECTORS = _gauge("fresh_vectors", "The share of documents with a fresh vector.", "mostrecent", "index", "field")
_FORWARD_ONLY = _gauge("forward_only", "1 while nothing is fused.", "max")
_REFUSALS = _counter("refusals", "Requests that a limit or a timeout has ended.", "setting")
_SEARCHES = _counter("searches", "Fused searches.", "profile", "outcome")
_OUTCOMES = _counter("outcomes", "What became of the searches that a rule or a choice concerns.", "outcome", "reason")
_OF_RULES = _counter(
    "rule_searches", "The same for each rule, with the fields concerned.", "index", "outcome", "reason", "fields"
)
_SEARCH_SECONDS = _histogram("search_seconds", "A fused search's time.", _SECONDS, "profile")
_SUB_REQUESTS = _histogram(
    "search_sub_requests", "The cluster's searches for one fused search.", (2, 3, 4, 5, 6, 8, 12, 20, 50), "profile"
)
_OVERLAP = _histogram(
    "leg_overlap", "The share of the shortest leg that every leg found.", (0, 0.1, 0.25, 0.5, 0.75, 0.9), "profile"
)
_LEGS = _counter("legs", "Legs that found hits, were empty or failed.", "profile", "leg", "outcome")
_LEG_SECONDS = _histogram("leg_seconds", "A leg's time, by the cluster's clock.", _SECONDS, "profile", "leg")
_DRIFT = [
    _gauge("score_drift", "How far a leg's best scores are from the fitted ones, 0 to 1.", "max", "profile", "leg"),
    _gauge("score_drifted", "1 if that is too far to be chance or harmless.", "max", "profile", "leg"),
    _gauge("score_drift_searches", "The recent searches that it is measured on.", "sum", "profile", "leg"),
]

# An alert on the rate of a series misses its first rise unless it starts at 0.
for _setting in [f"limits.{each.name}" for each in fields(Limits)]:
    _REFUSALS.labels(_setting)
for _setting in ("search", "forward", "caller"):
    _REFUSALS.labels(f"timeouts.{_setting}")


@functools.cache
def series(metric: Any, *labels: object) -> Any:
    """Returns a metric's series from a cache. Finding one takes the library longer than adding to it."""
    return metric.labels(*labels)


def watch(event: Report | Outcome | OverLimit) -> None:
    if isinstance(event, Outcome):
        return _count(event)
    if isinstance(event, OverLimit):
        return _REFUSALS.labels(event.setting).inc()
    profile, stored = event.profile.name, event.profile.stored
    if stored:
        for leg_id, score in event.best_scores.items():
            stored.recent[leg_id].append(score)
    series(_SEARCHES, profile, event.outcome).inc()
    series(_SEARCH_SECONDS, profile).observe(event.seconds)
    series(_SUB_REQUESTS, profile).observe(event.sub_requests)
    for leg in event.legs:
        series(_LEGS, profile, leg.kind, "failed" if leg.failed else "hits" if leg.hits else "empty").inc()
        if not leg.failed:
            series(_LEG_SECONDS, profile, leg.kind).observe(leg.seconds)
    if (overlap := event.overlap) is not None:
        series(_OVERLAP, profile).observe(overlap)
    return None


def _count(outcome: Outcome) -> None:
    series(_OUTCOMES, outcome.kind, outcome.reason or "").inc()
    if outcome.rule:
        named = ",".join(outcome.fields)[:300].encode(errors="replace").decode()
        if len(_field_lists) < _MOST_FIELD_LISTS:
            _field_lists.add(named)
        reason = outcome.reason or (REQUIRED_WORDS if outcome.only_reorders else "")
        series(_OF_RULES, outcome.rule.patterns[0], outcome.kind, reason, named if named in _field_lists else "").inc()


def measure(config: Config) -> None:
    """Sets the gauges that no request sets."""
    _FORWARD_ONLY.set(config.forward_only)
    for name, profile in config.profiles.items():
        if not profile.stored:
            continue
        for leg, fitted in profile.stored.fitted.legs.items():
            found = drift(fitted, list(profile.stored.recent[leg]))
            for gauge, value in zip(_DRIFT, (round(found.distance, 4), found.moved, found.queries), strict=True):
                gauge.labels(name, leg).set(value)


@dataclass(frozen=True)
class _Shown:
    config: Config
    with_names: bool

    def collect(self) -> Iterator[Metric]:
        shared = "PROMETHEUS_MULTIPROC_DIR" in os.environ
        for metric in MultiProcessCollector(None).collect() if shared else _OWN.collect():  # type: ignore[no-untyped-call]
            metric.samples = [each for each in metric.samples if self._shows(metric, each.labels)]
            yield metric

    def _shows(self, metric: Metric, labels: dict[str, str]) -> bool:
        if labels.keys() & {"profile", "index"} and not self.with_names:
            return False
        # A gauge outlives the node or the profile that a reload took away.
        if metric.type != "gauge" or not labels:
            return True
        if "index" in labels:
            rules = [rule.text for rule in self.config.rules if rule.text and labels["index"] in rule.patterns]
            return any(each.stored_field == labels["field"] for rule in rules for each in (rule, *rule.others))
        if "node" in labels:
            return int(labels["node"]) < len(self.config.upstream)
        profile = self.config.profiles.get(labels["profile"])
        return bool(profile and profile.stored and labels["leg"] in profile.stored.fitted.legs)


def exposition(config: Config, with_names: bool) -> str:
    """Returns the metrics as text. Without `with_names`, no series names anything in the config."""
    measure(config)
    return prometheus.generate_latest(_Shown(config, with_names)).decode()
