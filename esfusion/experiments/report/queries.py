"""The commonest queries that go badly, where the log holds their text."""

from collections import Counter, defaultdict

from esfusion.experiments.visits import Visit, shown_on
from esfusion.wire import Json

LISTS = {
    "no_result": "Commonest queries with no result",
    "by_meaning_alone": "Commonest queries with hits by meaning alone",
    "no_click": "Commonest queries with hits and no click",
}
_LISTED = 10


class QueryCounts:
    """Counts first pages by their query, in any letter case, and by their arm."""

    def __init__(self) -> None:
        self._counts = {name: defaultdict[str, Counter[str]](Counter) for name in LISTS}
        self._clicked: set[str] = set()

    def add(self, visit: Visit) -> None:
        search = visit.search
        query = " ".join((search.query or "").lower().split())
        if visit.clicked:
            self._clicked.add(query)
        if not query or search.start:
            return
        for run in search.arms:
            if not run.error and (run.by_meaning or not run.hits):
                self._counts["by_meaning_alone" if run.hits else "no_result"][query][run.profile] += 1
        if shown_on(search):
            self._counts["no_click"][query][search.answered or "interleaved"] += 1

    def commonest(self) -> dict[str, list[Json]]:
        """Returns each list. If the logs hold no click at all, nobody sends them, and that list stays empty."""
        found = {}
        for name, counts in self._counts.items():
            wanted = [query for query in counts if name != "no_click" or (self._clicked and query not in self._clicked)]
            wanted.sort(key=lambda query: (-counts[query].total(), query))
            found[name] = [{"query": query, "searches": dict(counts[query])} for query in wanted[:_LISTED]]
        return found
