"""Runs a search as part of an experiment, and logs it."""

import functools
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path

from esfusion import wire
from esfusion.config.experiment import Experiment
from esfusion.experiments.log import ArmRun, ExperimentLog, new_search_id, search_record
from esfusion.fusion.interleave import interleave
from esfusion.request.search import Search
from esfusion.responses import MEANING, outcome_in
from esfusion.wire import PROFILE_HEADER, SEARCH_ID_HEADER, Json, Plan, Reply, dumps, together

# Answers with a profile, or with None as if there were no experiment. A number asks for that many of the best hits.
Arm = Callable[[str | None, int | None], Plan[Reply]]


@functools.cache
def log_at(path: Path) -> ExperimentLog:
    return ExperimentLog(path)


def fits(search: Search, experiment: Experiment) -> bool:
    """Tells whether the response is a page of hits with ids, which is what an experiment measures."""
    view = search.view
    # A sort by score only breaks the ranking's ties. An interleaved page has new scores, and the cluster cannot log it.
    if experiment.type == "interleave" and not view.sorted_by and (view.sort or "ubi" in view.features):
        return False
    return view.search_after is None and view.scroll is None and view.size > 0 and not view.hides_ids


def unit_of(search: Search) -> str:
    """Returns a text that identifies a search, and is the same on each of its pages."""
    rest = {key: value for key, value in search.view.rest.items() if key not in ("from", "size", "pit", "ext")}
    return dumps([[(leg.query, leg.filters) for leg in search.legs], rest]).decode()


def unmeasured(arm: Arm, profile: str) -> Plan[Reply]:
    """Answers with one arm, and logs nothing."""
    reply = yield from arm(profile, None)
    return (yield from arm(None, None)) if _is_rejected(reply) else reply


@dataclass(slots=True)
class Trial:
    experiment: Experiment
    search: Search
    key: str | None
    arm: Arm
    usual: str  # what answers where there is no experiment
    _allowed: bool = True

    def run(self) -> Plan[Reply]:
        experiment, search_id = self.experiment, new_search_id(self.experiment.name)
        if experiment.type == "split" and not self.key:
            return _named((yield from self.arm(experiment.arms[0], None)), experiment.arms[0])
        method = {"shadow": self._shadow, "split": self._split, "interleave": self._interleave}[experiment.type]
        if self.search.view.sorted_by and experiment.type != "split":
            method = self._apart
        reply, profile = yield from method(search_id)
        if _is_denied(reply):
            return reply
        if _is_rejected(reply):
            return (yield from self.arm(None, None))
        block = {"experiment": experiment.name, "profile": profile, "search_id": search_id}
        if reply.ok:
            reply = replace(reply, body=reply.body | {"fusion": reply.body.get("fusion", {}) | block})
        return replace(reply, headers={**(reply.headers or {}), PROFILE_HEADER: profile, SEARCH_ID_HEADER: search_id})

    def _timed(
        self, profile: str, runs: dict[str, ArmRun], best: int | None = None, is_usual: bool = False
    ) -> Plan[Reply]:
        started = time.perf_counter()
        runs[profile] = ArmRun(profile, 0, error="connection_exception")  # stands if the driver gives up
        reply = yield from self.arm(None if is_usual else profile, best)
        if _is_denied(reply):
            self._allowed = False
        runs[profile] = _run_of(profile, (time.perf_counter() - started) * 1000, reply)
        return reply

    def _log(self, search_id: str, answered: str | None, runs: dict[str, ArmRun], **more: object) -> None:
        if not self._allowed:
            return
        text, view = self.search.text, self.search.view
        about: Json = {"key": self.key, "query": text and text.words, "start": view.start, **more}
        about["is_sorted"] = bool(view.sorted_by)
        record = search_record(self.experiment, search_id, answered=answered, arms=runs.values(), **about)
        log_at(self.experiment.log).write(record)

    def _split(self, search_id: str) -> Plan[tuple[Reply, str]]:
        profile = self.experiment.arm_for(self.key or "")
        runs: dict[str, ArmRun] = {}
        try:
            return (yield from self._timed(profile, runs)), profile
        finally:
            self._log(search_id, profile, runs)

    def _apart(self, search_id: str) -> Plan[tuple[Reply, str]]:
        """Sorted pages have no ranking to compare, so the search is answered as usual, and only counted."""
        runs: dict[str, ArmRun] = {}
        try:
            return (yield from self._timed(self.usual, runs, is_usual=True)), self.usual
        finally:
            self._log(search_id, self.usual, runs)

    def _shadow(self, search_id: str) -> Plan[tuple[Reply, str]]:
        control, other = self.experiment.arms
        runs: dict[str, ArmRun] = {}

        def shadow() -> Plan[None]:
            try:
                yield from self._timed(other, runs)
            finally:
                self._log(search_id, control, runs)

        # The other arm starts afterwards, so that it takes nothing from the one that is served.
        reply = yield from self._timed(control, runs)
        if reply.ok:
            yield [wire.Background(shadow())]
        else:
            self._log(search_id, control, runs)
        return reply, control

    def _interleave(self, search_id: str) -> Plan[tuple[Reply, str]]:
        arms, search = self.experiment.arms, self.search
        start, end = search.view.start, search.view.start + search.view.size
        runs: dict[str, ArmRun] = {}
        try:
            replies = yield from together([self._timed(profile, runs, end) for profile in arms], 2)
        except BaseException:  # the driver gave up. Unlogged, an arm that hangs would be judged by its good searches
            self._log(search_id, None, runs)
            raise
        if not all(reply.ok for reply in replies):
            standing = next((profile for profile, reply in zip(arms, replies, strict=True) if reply.ok), None)
            self._log(search_id, standing, runs)
            return ((yield from self.arm(standing, None)), standing) if standing else (replies[0], arms[0])

        lists = [{self._identity(hit): hit for hit in reply.body["hits"]["hits"]} for reply in replies]
        seed = self.experiment.seed_for(self.key, unit_of(search))
        page, shown = [], []
        for rank, (key, team) in enumerate(interleave(lists[0], lists[1], seed)[start:end], start=start + 1):
            hit = lists[team or 0].get(key) or lists[1][key]
            page.append(hit | {"_score": 1 / rank})  # the arms' scores do not compare
            shown.append(((hit["_index"], hit["_id"]), team))
        self._log(search_id, None, runs, seed=seed, shown=shown)
        bodies = [reply.body for reply in replies]
        worst = max(bodies, key=lambda body: (body["_shards"]["failed"], body["timed_out"]))
        fullest = max(bodies, key=lambda body: _total(body) or 0)
        hits = fullest["hits"] | {"max_score": 1.0 if page else None, "hits": page}
        health = {"_shards": worst["_shards"], "timed_out": any(body["timed_out"] for body in bodies)}
        return Reply(200, bodies[1] | bodies[0] | health | {"hits": hits}, replies[1].headers), ",".join(arms)

    def _identity(self, hit: Json) -> Hashable:
        """Returns what makes two hits the same. Under `collapse`, the arms may show one group by different hits."""
        if field := self.search.view.collapse_field:
            return dumps(hit.get("fields", {}).get(field))
        return hit["_index"], hit["_id"], hit.get("_routing")


def _is_rejected(reply: Reply) -> bool:
    """Tells whether an arm cannot take the search. It is then answered without one, since it may work that way."""
    return not (reply.ok or _is_denied(reply)) and reply.status < 500 and reply.status not in (404, 429)


def _is_denied(reply: Reply) -> bool:
    """Tells whether the caller may not search. Such a one is told nothing of the experiment, and cannot fill its log.

    Elasticsearch also answers 403 for a feature that it has no licence for, and that is the arm's failure.
    """
    return reply.status in (401, 403) and not str(reply.cause.get("reason")).startswith("current license is")


def _run_of(profile: str, ms: float, reply: Reply) -> ArmRun:
    """Describes an answer, and says why if it is not the ranking that the profile stands for."""
    if not reply.ok:
        return ArmRun(profile, ms, error=reply.cause["type"])
    outcome, reason = outcome_in(reply)
    page = reply.body["hits"]["hits"]
    hits = tuple((hit["_index"], hit["_id"]) for hit in page)
    by_meaning = bool(page) and all(MEANING in hit.get("matched_queries", ()) for hit in page)
    degraded = reason if outcome == "degraded" and "failed_legs" in reply.body.get("fusion", {}) else None
    forwarded = reason if outcome == "forwarded" and reason != "native" else None
    return ArmRun(profile, ms, _total(reply.body), hits, degraded=degraded, forwarded=forwarded, by_meaning=by_meaning)


def _total(response: Json) -> int | None:
    total = response["hits"].get("total")
    return int(total["value"]) if isinstance(total, dict) else total


def _named(reply: Reply, profile: str) -> Reply:
    if _is_denied(reply):
        return reply
    return replace(reply, headers={**(reply.headers or {}), PROFILE_HEADER: profile})
