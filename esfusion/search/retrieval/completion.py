"""Asks a leg for its scores of documents that it did not return.

The leg's own query is run on just those documents. So the scores are the cluster's, whatever the vectors' space,
wherever they are kept and whoever made them, and the leg's filters and thresholds hold.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from esfusion.engines import knn
from esfusion.engines.documents import DocKey
from esfusion.engines.quirks import Quirk
from esfusion.ranking.lists import Completed
from esfusion.ranking.scoring import Missing
from esfusion.search.job import EVERY_SEARCH, Job
from esfusion.search.report import leg_report
from esfusion.search.retrieval.candidates import Candidates, scored_hits
from esfusion.search.retrieval.legs import LegSpec
from esfusion.search.session import Session, SubSearch
from esfusion.syntax.queries import at_least, find, joins, without_inner_hits
from esfusion.syntax.words import words_of
from esfusion.wire import Json, Plan, Reply

_UNSEEN = "esfusion:unseen"


@dataclass(frozen=True, slots=True)
class Child:
    """One child of the outermost fusion."""

    name: str
    spec: LegSpec | None  # None if it is itself a fusion
    only_rescores: bool = False  # in a cascade, it retrieves nothing

    @property
    def obstacle(self) -> str | None:
        """Why it cannot score chosen documents, if it cannot."""
        if self.spec is None:
            return "it is a retriever of other legs"
        if Quirk.NO_FILTER in self.spec.quirks:
            return "its vector engine takes no filter"
        if self.spec.rescore:
            return "it has [rescore]"
        return "it has [collapse]" if self.spec.collapse_on else None


@dataclass(frozen=True, slots=True)
class Completions:
    by_place: Mapping[int, Completed]
    skipped: Mapping[str, str]  # why, for each leg that was not completed


@dataclass(frozen=True, slots=True)
class Questions:
    """The searches that complete some legs. They can share a trip with others."""

    children: Mapping[int, Child]  # those that are asked, by place
    searches: Sequence[SubSearch]
    skipped: Mapping[str, str]


def complete(
    session: Session, candidates: Candidates, children: Sequence[Child], missing: Missing, tell_unseen: bool = False
) -> Plan[Completions]:
    """Asks for the missing scores, in a round trip of their own if there are any."""
    questions = ask(session, candidates, children, missing, tell_unseen)
    replies = yield from session.send(questions.searches, fail_apart=True)
    answers = read_answers(session, candidates, questions, replies)
    nothing = {place: Completed() for place, keys in missing.items() if not keys}
    return Completions({**nothing, **answers.by_place}, answers.skipped)


def ask(
    session: Session, candidates: Candidates, children: Sequence[Child], missing: Missing, tell_unseen: bool
) -> Questions:
    """Returns the searches for these scores. With `tell_unseen`, they also tell who lacks the searched field."""
    asked, searches, skipped = {}, [], {}
    for place, keys in missing.items():
        child = children[place]
        if why := "it failed" if session.health.has_failed(child.name) else child.obstacle:
            skipped[child.name] = why
        elif child.spec and keys:
            asked[place] = child
            searches.append(search_for_scores(session.job, candidates, child.spec, keys, tell_unseen))
    return Questions(asked, searches, skipped)


def read_answers(
    session: Session, candidates: Candidates, questions: Questions, replies: Sequence[Reply]
) -> Completions:
    by_place, skipped = {}, dict(questions.skipped)
    for (place, child), reply in zip(questions.children.items(), replies, strict=True):
        if reply.ok:
            by_place[place] = _completed(scored_hits(candidates.naming, session.health.accept(reply, child.name)))
            continue
        by_place[place], skipped[child.name] = Completed(), reply.cause["reason"]
        if child.only_rescores and child.spec:  # so this was its one search
            session.report.note_legs([*session.report.legs, leg_report(child.spec.is_vector, [reply], set())])
            session.health.fail_leg(child.name, reply)
        elif reply.status != 400:  # a query that cannot be completed always ranks the same way without it
            session.health.fail_part_of_leg(child.name, reply)
    return Completions(by_place, skipped)


def search_for_scores(
    job: Job, candidates: Candidates, leg: LegSpec, keys: Sequence[DocKey], tell_unseen: bool
) -> SubSearch:
    chosen, query = candidates.naming.select(keys), without_inner_hits(leg.query)
    if leg.is_vector and not joins(query):
        query = job.target.engine.prefilter(knn.deepened(query, len(keys))[0], [chosen])
    either = [at_least(query, leg.min_score)]
    if tell_unseen and not joins(query) and (seen := _has_searched_field(leg)):
        either.append({"bool": {"must_not": seen, "filter": candidates.allowed, "_name": _UNSEEN, "boost": 0}})
    body = {"query": {"bool": {"filter": chosen, "should": either, "minimum_should_match": 1}}, "size": len(keys)}
    body |= {"track_total_hits": False, **candidates.naming.asks}
    return SubSearch(
        body | job.inherit(*EVERY_SEARCH, "indices_boost", "explain"), {"include_named_queries_score": None}
    )


def _has_searched_field(leg: LegSpec) -> list[Json]:
    """Returns an `exists` query for each field that the leg searches."""
    words = words_of(leg.query)
    fields = knn.vector_fields(leg.query) if leg.is_vector else words.fields if words else []
    paths = dict.fromkeys(str(nested.get("path")) for nested in find(leg.query, "nested"))
    queries = []
    for name in fields:
        exists: Json = {"exists": {"field": name}}
        for path in paths:
            if name.startswith(f"{path}."):
                exists = {"nested": {"path": path, "query": exists}}
        queries.append(exists)
    return queries


def _completed(hits: Mapping[DocKey, Json]) -> Completed:
    unseen = {key for key, hit in hits.items() if _UNSEEN in hit.get("matched_queries", ())}
    scores = {key: hit["_score"] or 0.0 for key, hit in hits.items() if key not in unseen}
    return Completed(scores, unseen, {key: hit["_explanation"] for key, hit in hits.items() if "_explanation" in hit})
