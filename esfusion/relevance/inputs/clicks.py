"""Turns the clicks in experiment logs and UBI exports into judgments."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from esfusion.errors import EsfusionError
from esfusion.experiments.log import LoggedSearch
from esfusion.experiments.visits import UbiEvent, shown_on, visits
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.judgments import CLICKS, Judgments, name_of, tidy
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.inputs.ubi import Activity, UbiExport

_GRADES = 4
# Each hit starts with this many unclicked looks, so one click far down the page does not make it the best.
_PRIOR_LOOKS = 0.5


class _Page(NamedTuple):
    text: str
    ranks: Sequence[tuple[str, float]]  # each hit's id, and its rank from 1
    clicked: Sequence[str]


def judgments_from(paths: Sequence[Path]) -> Dataset:
    """Grades the hits in some logs by their clicks.

    A hit at rank r is taken to be seen once in r searches (Joachims, Swaminathan and Schnabel 2017). Its clicks for
    each look, against those of the query's best hit, give a grade from 0 to 4.
    """
    looks = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
    clicks = defaultdict[str, Counter[str]](Counter)
    without_text, activity = 0, Activity(paths)
    for page in _pages(activity):
        if not page.text:
            without_text += 1
            continue
        for id, rank in page.ranks:
            looks[page.text][id] += 1 / rank
        clicks[page.text].update(page.clicked)
    judgments: Judgments = {}
    for text in sorted(looks):
        rates = {id: clicks[text][id] / (count + _PRIOR_LOOKS) for id, count in looks[text].items()}
        if best := max(rates.values()):
            judgments[text] = {id: round(_GRADES * rate / best) for id, rate in rates.items()}
    notes = list(activity.ubi.notes)
    if torn := activity.logs.torn:
        notes.append(f"{torn:,} lines are not records of an experiment's log in UTF-8, nor UBI, and are left out.")
    if not judgments:
        why = "no search in them has a click"
        if without_text and not clicks:
            why = "they hold no query text; set log_query_text, or add an export of ubi_queries"
        raise EsfusionError(" ".join([f"the logs give no judgments: {why}.", *notes]))
    if without_text:
        notes.append(f"{without_text:,} searches in the logs have no query text, and are left out.")
    return Dataset([Query(text, text) for text in judgments], judgments, notes, CLICKS)


def _pages(activity: Activity) -> Iterator[_Page]:
    """Yields the experiments' searches, and then those that only a UBI export tells of."""
    ubi = activity.ubi
    named = ubi.texts.keys() & (record.search_id for record in activity.logs if isinstance(record, LoggedSearch))
    alone = {id: text for id, text in ubi.texts.items() if id not in named}
    clicks = [event for event in ubi.events if event.action == "click"]
    strays = activity.attach([click for click in clicks if click.query_id not in alone])
    for search, clicked, _ in visits(activity, defaultdict(Counter)):
        if search.is_sorted:  # its order says nothing of relevance
            continue
        page = shown_on(search)
        copies = Counter(id for _, id in page)
        # An index is named only where it must be, since the one behind an alias changes.
        ids = [name_of(index if copies[id] > 1 else None, id) for index, id in page]
        ranks = [(id, rank) for rank, id in enumerate(ids, start=search.start + 1)]
        yield _Page(tidy(search.query or ubi.texts.get(search.search_id)), ranks, [ids[place] for place in clicked])
    yield from _ubi_pages(ubi, alone, clicks)
    yield from (_Page("", (), ()) for _ in {click.query_id for click in strays})


def _ubi_pages(ubi: UbiExport, texts: Mapping[str, str], clicks: list[UbiEvent]) -> Iterator[_Page]:
    """Yields each query's page, from its list of hits or its impressions.

    One with neither is taken to have shown whatever was clicked for its text, each at its mean rank.
    """
    events = [*ubi.impressions, *clicks]
    ids = {event.object_id: event.internal_id for event in events if event.object_id and event.internal_id}
    first = 0 if any(event.ordinal == 0 for event in events) else 1  # some trackers count from 0

    def ranks_by_query(events: list[UbiEvent]) -> defaultdict[str, dict[str, float]]:
        found = defaultdict[str, dict[str, float]](dict)
        for event in events:
            if event.query_id and event.query_id in texts and event.hit:
                found[event.query_id][ids.get(event.hit, event.hit)] = (event.ordinal or first) - first + 1
        return found

    seen, clicked = ranks_by_query(ubi.impressions), ranks_by_query(clicks)
    ranks = defaultdict[str, defaultdict[str, list[float]]](lambda: defaultdict(list))
    for query_id, hits in clicked.items():
        for id, rank in hits.items():
            ranks[texts[query_id]][id].append(rank)
    usual = {text: {id: fmean(each) for id, each in hits.items()} for text, hits in ranks.items()}
    lists = {id: [ids.get(hit, hit) for hit in hits] for id, hits in ubi.pages.items() if id in texts}
    lists = _believable(lists, seen, clicked, notes=ubi.notes)
    for query_id, text in texts.items():
        listed = {id: float(rank) for rank, id in enumerate(lists.get(query_id, ()), start=1)}
        page = clicked[query_id] | (seen[query_id] | listed or usual.get(text, {}))
        yield _Page(text, list(page.items()), list(clicked[query_id]))


def _believable(
    lists: dict[str, list[str]], *events: Mapping[str, Mapping[str, float]], notes: list[str]
) -> dict[str, list[str]]:
    """Returns the hit lists that name documents as their queries' events do.

    A click on a later page is in no list either, so lists are judged together: those of numbers, and the others.
    """
    of_numbers = {id: "".join(hits).isdecimal() for id, hits in lists.items()}
    votes = Counter((of_numbers[id], hit in lists[id]) for each in events for id in lists for hit in each.get(id, ()))
    believed = {True: votes[True, True] > votes[True, False], False: votes[False, True] >= votes[False, False]}
    if ignored := [hits for id, hits in lists.items() if not believed[of_numbers[id]]]:
        notes.append(
            f"{len(ignored):,} hit lists are ignored, since they hold ids such as {ignored[0][0]!r} and not those that "
            "were clicked. Without `object_id_field` in a search's `ext.ubi`, they are Lucene's numbers."
        )
    return {id: hits for id, hits in lists.items() if believed[of_numbers[id]]}
