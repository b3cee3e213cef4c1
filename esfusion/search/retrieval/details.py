"""Whole documents and their vectors, for the stages that read them. What the legs did not bring takes a trip."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from esfusion.engines.doc_values import asking_for_vectors, vectors_in
from esfusion.engines.documents import DocKey
from esfusion.engines.memory import LONG, Fact
from esfusion.ranking.refine import Evidence, Head
from esfusion.responses import with_source_opened
from esfusion.search import totals
from esfusion.search.consistency import WrongNames, hits_by_key, names_hold, restart_if_possible
from esfusion.search.job import Job
from esfusion.search.retrieval import completion
from esfusion.search.retrieval.bulky import find_bulky, known_bulky, source_without
from esfusion.search.retrieval.candidates import Candidates
from esfusion.search.retrieval.completion import Child, Completions
from esfusion.search.retrieval.legs import LegSpec
from esfusion.search.session import Session, SubSearch
from esfusion.syntax.queries import ABOVE_ALL
from esfusion.wire import Json, Plan, Reply

_NOT_IN_SOURCE = Fact[bool]("vectors are not in _source", LONG, is_hint=True)
_SAME_VIEW = ("pit", "timeout", "runtime_mappings", "derived")


@dataclass(frozen=True, slots=True)
class Details:
    """What is known before the last trip, which may then be left with nothing to do."""

    documents: Mapping[DocKey, Json] = field(default_factory=dict)  # whole hits
    sources_are_filtered: bool = False  # by the caller's `_source`
    total: Json | None = None
    names_checked: bool = False  # each candidate's name was seen to pick out one document
    not_completed: Mapping[str, str] = field(default_factory=dict)
    left_out: Set[str] = frozenset()  # top-level fields that the documents lack, for their size

    def source_of(self, key: DocKey) -> Json:
        """Returns a document's source, whose values may still be bytes."""
        source: Json = self.documents.get(key, {}).get("_source") or {}
        return source


def fetch_documents(
    session: Session, candidates: Candidates, details: Details, keys: Sequence[DocKey]
) -> Plan[Details]:
    """Returns the details with these documents in them, fetching those that are not."""
    if details.left_out:
        details = replace(details, documents={}, left_out=frozenset())
    unread = [key for key in keys if key not in details.documents]
    if not unread:
        return details
    (reply,) = yield from session.send([_documents_search(session.job, candidates, unread, ())])
    return _with_documents(session, candidates, details, unread, reply)


def fetch_details(
    session: Session, candidates: Candidates, children: Sequence[Child], head: Head, details: Details
) -> Plan[tuple[Details, Evidence]]:
    """Returns all that refining needs, after one round trip for whatever the details lack."""
    job, leg, answers = session.job, _vector_leg(children), Completions({}, {})
    doc_values: list[Reply] = []
    if head.missing or any(key not in details.documents for key in head.keys):
        expects_none = leg and job.target.facts.get(_NOT_IN_SOURCE, _field_of(leg))
        along = _doc_values_search(job, candidates, leg, head.keys) if leg and expects_none else []
        details, answers, doc_values = yield from _second_trip(session, candidates, children, head, along)
    sources = {key: details.source_of(key) for key in head.keys}
    bulky = find_bulky(job, [each.spec for each in candidates.legs], list(sources.values()))
    if bulky:  # so that this search ranks as the next will
        sources = {key: {name: each[name] for name in each if name not in bulky} for key, each in sources.items()}
    vectors: dict[DocKey, bytes | None] | None = {} if leg else None
    if leg and _field_of(leg).partition(".")[0] not in {*bulky, *details.left_out}:
        vectors = yield from _vectors(session, candidates, leg, sources, doc_values)
    completed = {place: found for place, found in answers.by_place.items() if place in head.missing}
    return details, Evidence(sources, completed, vectors)


def _second_trip(
    session: Session, candidates: Candidates, children: Sequence[Child], head: Head, along: Sequence[SubSearch]
) -> Plan[tuple[Details, Completions, list[Reply]]]:
    """Fetches the head's documents and missing scores, which also settles the total if a leg has counted."""
    job, counter, missing = session.job, totals.counting_leg(candidates), dict(head.missing)
    legs = [child.spec and child.spec.leg for child in children]
    counter_place = legs.index(counter.spec.leg) if counter else -1
    if counter and counter.total and counter.total["value"] > len(counter.hits):
        missing[counter_place] = list(dict.fromkeys([*missing.get(counter_place, ()), *totals.uncounted(candidates)]))
    questions = completion.ask(session, candidates, children, missing, tell_unseen=True)
    left_out = known_bulky(job, [each.spec for each in candidates.legs])

    searches = [_documents_search(job, candidates, head.keys, left_out), *questions.searches, *along]
    documents, *replies = yield from session.send(searches, fail_apart=True)
    details = _with_documents(session, candidates, Details(left_out=left_out), head.keys, documents)
    answers = completion.read_answers(session, candidates, questions, replies[: len(questions.searches)])

    skipped = {name: why for name, why in answers.skipped.items() if head.missing}
    details = replace(details, not_completed=skipped)
    if counter and counter.spec.name not in answers.skipped:
        matched = answers.by_place[counter_place].scores if counter_place in answers.by_place else {}
        details = replace(details, total=totals.total_from_legs(job, candidates, matched))
    return details, answers, replies[len(questions.searches) :]


def _documents_search(
    job: Job, candidates: Candidates, keys: Collection[DocKey], left_out: Collection[str]
) -> SubSearch:
    """Returns the search for these documents, which also counts what all the candidates' names pick out."""
    wanted = {"constant_score": {"filter": candidates.naming.select(keys), "boost": ABOVE_ALL}}
    query = {"bool": {"should": wanted, "filter": candidates.pick(candidates.hits)}}
    body = {"query": query, "size": len(keys), "track_total_hits": True}
    body |= {"_source": source_without(left_out)} if left_out else {}
    body |= candidates.naming.asks_stamps | job.inherit(*_SAME_VIEW)
    return SubSearch(body, sources_for="esfusion")


def _with_documents(
    session: Session, candidates: Candidates, details: Details, keys: Collection[DocKey], reply: Reply
) -> Details:
    response, naming = session.health.accept(reply), candidates.naming
    checked = names_hold(naming, response, len(candidates.hits))
    hits = hits_by_key(naming, response)
    if not naming.is_id and not hits.keys() <= candidates.hits.keys():
        raise WrongNames
    if hits.keys() != set(keys):
        restart_if_possible(session)
    hits = {key: with_source_opened(hit) for key, hit in hits.items()}
    return replace(details, documents={**details.documents, **hits}, names_checked=checked)


def _vector_leg(children: Sequence[Child]) -> LegSpec | None:
    """Returns the first leg that searches dense vectors."""
    return next((child.spec for child in children if child.spec and child.spec.dense_field), None)


def _field_of(leg: LegSpec) -> str:
    return leg.dense_field or ""


def _doc_values_search(job: Job, candidates: Candidates, leg: LegSpec, keys: Collection[DocKey]) -> list[SubSearch]:
    """Returns the search for these documents' vectors, if the cluster can give them apart from `_source`."""
    body = {"query": candidates.pick(keys), "size": len(keys), "track_total_hits": False}
    body |= {**candidates.naming.asks, **job.inherit(*_SAME_VIEW)}
    asking = asking_for_vectors(job.target.engine, body, _field_of(leg), leg.query)
    return [SubSearch(asking)] if asking else []


def _vectors(
    session: Session, candidates: Candidates, leg: LegSpec, sources: Mapping[DocKey, Json], sent: list[Reply]
) -> Plan[dict[DocKey, bytes | None]]:
    """Returns these documents' vectors. `sent` has the reply from doc values, if that was asked for in advance."""
    from esfusion.engines.stored_vectors import packed_vectors  # NumPy is slow to import
    from esfusion.fusion.neighbours import packed

    job, name, keys, result = session.job, _field_of(leg), list(sources), candidates.of(leg.leg)
    vectors = packed_vectors(sources, name)
    # What the leg found has a vector for sure. If it found none of these, any of them may.
    having = [key for key in keys if result and key in result.hits]
    if not all(vectors[key] for key in having) or not any(vectors.values()):
        job.target.facts.put(_NOT_IN_SOURCE, True, name)
        replies = sent or (yield from session.send(_doc_values_search(job, candidates, leg, keys)))
        for reply in replies:
            if reply.ok:
                hits = hits_by_key(candidates.naming, session.health.accept(reply))
                vectors |= {key: packed(found) for key, hit in hits.items() if (found := vectors_in(hit, name))}
            elif reply.status != 400 and "unsupported_operation" not in str(reply.body):
                session.health.fail_part_of_leg(leg.name, reply)
    return vectors
