"""Joins the clicks in some logs to their searches, and counts what does not fit."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from esfusion.experiments.log import Click, Document, LoggedSearch, experiment_of

Oddities = defaultdict[str, Counter[str]]  # by experiment, then by kind

ODDITIES = {
    "duplicate_records": "Duplicate records, counted once",
    "duplicate_clicks": "Repeated clicks on one hit of one search, counted once",
    "clicks_not_shown": "Clicks on a hit that the search did not show, left out",
    "ambiguous_clicks": "Clicks without an index on an id that was shown from several indices, left out",
    "clicks_without_search": "Clicks whose search is in none of these logs, left out (is a log missing?)",
    "dropped_records": "Records that the writers dropped, because the disk was full or slow",
    "searches_without_key": "Split searches without a key, left out",
    "searches_with_errors": "Searches left out of the comparison because an arm failed",
    "searches_without_teams": "Searches with no hit for either team, as when both arms rank alike",
}


def with_clicks(
    records: Iterable[LoggedSearch | Click], oddities: Oddities
) -> Iterator[tuple[LoggedSearch, list[int]]]:
    """Yields each search once, with the clicked places on its page, from 0 and in order.

    It goes through `records` twice, so a click may be anywhere and only clicks and search ids stay in memory.
    """
    clicks: defaultdict[str, list[Click]] = defaultdict(list)
    for record in records:
        if isinstance(record, Click):
            clicks[record.search_id].append(record)
    seen = set()
    for record in records:
        if not isinstance(record, LoggedSearch):
            continue
        odd = oddities[record.experiment]
        if record.search_id in seen:
            odd["duplicate_records"] += 1
            continue
        seen.add(record.search_id)
        odd["dropped_records"] += record.dropped_before
        yield record, _places(shown_on(record), _distinct(clicks.pop(record.search_id, []), odd), odd)
    for search_id, strays in clicks.items():
        odd = oddities[experiment_of(search_id)]
        odd["clicks_without_search"] += len(_distinct(strays, odd))


def shown_on(search: LoggedSearch) -> Sequence[Document]:
    if search.shown:
        return [(index, id) for index, id, _ in search.shown]
    return next((arm.hits for arm in search.arms if arm.profile == search.answered), ())


def _distinct(clicks: list[Click], odd: Counter[str]) -> set[Click]:
    distinct = set(clicks)
    odd["duplicate_records"] += len(clicks) - len(distinct)
    odd["dropped_records"] += sum(click.dropped_before for click in distinct)
    return distinct


def _places(page: Sequence[Document], clicks: set[Click], odd: Counter[str]) -> list[int]:
    places: set[int] = set()
    for click in clicks:
        found = [place for place, (index, id) in enumerate(page) if id == click.id and click.index in (None, index)]
        if len(found) != 1:
            odd["ambiguous_clicks" if found else "clicks_not_shown"] += 1
        elif found[0] in places:
            odd["duplicate_clicks"] += 1
        else:
            places.add(found[0])
    return sorted(places)
