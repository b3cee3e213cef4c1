"""The second trip: whole documents for the stages that read them, with their vectors and their missing scores."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from esfusion.engines import knn
from esfusion.engines.doc_values import asking_for_vectors, vectors_in
from esfusion.engines.documents import DocKey
from esfusion.engines.memory import LONG, Fact
from esfusion.engines.quirks import Quirk
from esfusion.engines.source import vectors_at
from esfusion.ranking.refine import Evidence, Head
from esfusion.responses import with_source_opened
from esfusion.search import totals
from esfusion.search.consistency import WrongNames, hits_by_key, names_hold, restart_if_possible
from esfusion.search.job import Job
from esfusion.search.retrieval import completion
from esfusion.search.retrieval.candidates import Candidates
from esfusion.search.retrieval.completion import Child
from esfusion.search.retrieval.legs import LegSpec
from esfusion.search.session import Session, SubSearch
from esfusion.syntax.queries import ABOVE_ALL, joins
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
    replies_along: Sequence[Reply] = ()  # to the searches that went along with the trip

    def source_of(self, key: DocKey) -> Json:
        """Returns a document's source, whose values may still be bytes."""
        source: Json = self.documents.get(key, {}).get("_source") or {}
        return source


def fetch_documents(
    session: Session, candidates: Candidates, details: Details, keys: Sequence[DocKey]
) -> Plan[Details]:
    """Returns the details with these documents in them, fetching those that are not."""
    unread = [key for key in keys if key not in details.documents]
    if not unread:
        return details
    (reply,) = yield from session.send([_documents_search(session.job, candidates, unread)])
    return _with_documents(session, candidates, details, unread, reply)


def fetch_details(
    session: Session, candidates: Candidates, children: Sequence[Child], head: Head, along: Sequence[SubSearch] = ()
) -> Plan[tuple[Details, Evidence]]:
    """Fetches all that refining needs in one round trip, which also settles the total if a leg has counted.

    `along` are further searches to send with it.
    """
    job, counter, missing = session.job, totals.counting_leg(candidates), dict(head.missing)
    counter_place = next((place for place, child in enumerate(children) if counter and child.spec is counter.spec), -1)
    if counter and counter.total and counter.total["value"] > len(counter.hits):
        missing[counter_place] = list(dict.fromkeys([*missing.get(counter_place, ()), *totals.uncounted(candidates)]))
    questions = completion.ask(session, candidates, children, missing, tell_unseen=True)
    vector_leg = _vector_leg(children)
    expects_none = vector_leg and job.target.facts.get(_NOT_IN_SOURCE, _field_of(vector_leg))
    doc_values = _doc_values_search(job, candidates, vector_leg, head.keys) if vector_leg and expects_none else []

    searches = [_documents_search(job, candidates, head.keys), *questions.searches, *doc_values]
    replies = yield from session.send([*searches, *along], fail_apart=True)
    (documents, *replies), further = replies[: len(searches)], replies[len(searches) :]
    details = _with_documents(session, candidates, Details(replies_along=further), head.keys, documents)
    answers = completion.read_answers(session, candidates, questions, replies[: len(questions.searches)])

    details = replace(details, not_completed=answers.skipped)
    if counter and counter.spec.name not in answers.skipped:
        matched = answers.by_place[counter_place].scores if counter_place in answers.by_place else {}
        details = replace(details, total=totals.total_from_legs(job, candidates, matched))
    vectors = None
    if vector_leg:
        lacking = [found.unseen for place, found in answers.by_place.items() if children[place].spec is vector_leg]
        having = [key for key in head.keys if not any(key in unseen for unseen in lacking)]
        vectors = yield from _vectors(
            session, candidates, vector_leg, details, having, replies[len(questions.searches) :]
        )
    completed = {place: found for place, found in answers.by_place.items() if place in head.missing}
    return details, Evidence({key: details.source_of(key) for key in head.keys}, completed, vectors)


def _documents_search(job: Job, candidates: Candidates, keys: Collection[DocKey]) -> SubSearch:
    """Returns the search for these documents, which also counts what all the candidates' names pick out."""
    wanted = {"constant_score": {"filter": candidates.naming.select(keys), "boost": ABOVE_ALL}}
    query = {"bool": {"should": wanted, "filter": candidates.pick(candidates.hits)}}
    # Unfiltered, a source is copied out as it is stored. Filtering would make the cluster parse it and write it anew.
    body = {"query": query, "size": len(keys), "track_total_hits": True}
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
    dense = (child.spec for child in children if child.spec and Quirk.SPARSE not in child.spec.quirks)
    return next((spec for spec in dense if knn.vector_fields(spec.query) and not joins(spec.query)), None)


def _field_of(leg: LegSpec) -> str:
    return knn.vector_fields(leg.query)[0]


def _doc_values_search(job: Job, candidates: Candidates, leg: LegSpec, keys: Collection[DocKey]) -> list[SubSearch]:
    """Returns the search for these documents' vectors, if the cluster can give them apart from `_source`."""
    body = {"query": candidates.pick(keys), "size": len(keys), "track_total_hits": False}
    body |= {**candidates.naming.asks, **job.inherit(*_SAME_VIEW)}
    asking = asking_for_vectors(job.target.engine, body, _field_of(leg), leg.query)
    return [SubSearch(asking)] if asking else []


def _vectors(
    session: Session, candidates: Candidates, leg: LegSpec, details: Details, keys: Sequence[DocKey], sent: list[Reply]
) -> Plan[dict[DocKey, bytes | None]]:
    """Returns these documents' vectors. `sent` has the reply from doc values, if that was asked for in advance."""
    from esfusion.fusion.neighbours import packed  # NumPy is slow to import

    job, name = session.job, _field_of(leg)
    vectors = {key: vectors_at(details.source_of(key), name) for key in keys}
    if not all(vectors.values()):
        job.target.facts.put(_NOT_IN_SOURCE, True, name)
        replies = sent or (yield from session.send(_doc_values_search(job, candidates, leg, keys)))
        for reply in replies:
            if reply.ok:
                hits = hits_by_key(candidates.naming, session.health.accept(reply))
                vectors |= {key: vectors_in(hit, name) for key, hit in hits.items()}
            elif reply.status != 400 and "unsupported_operation" not in str(reply.body):
                session.health.fail_part_of_leg(leg.name, reply)
    return {key: packed(found) for key, found in vectors.items() if found}
