"""Finds the entries that no document stands for any more, since sequence numbers show no deletes.

Such an entry is first marked as gone. It is erased a day later, unless a rebuild has claimed it by then.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence

from esfusion.vectors.entries import EVERYTHING, DocumentEntry, Writer, embedded_of
from esfusion.vectors.index import Entry, entries_search
from esfusion.vectors.layout import Layout, read_documents
from esfusion.vectors.recipe import Recipe
from esfusion.wire import Plan, Refused

GRACE_SECONDS = 86_400
_PAGE, _PAGE_OF_LONG_TEXTS = 500, 32


Uses = Sequence[tuple[Layout, Recipe]]  # each index whose vectors a vector index holds, and how they are made


def sweep_page(patterns: Collection[str], uses: Uses, after: Entry | None) -> Plan[tuple[Entry | None, int]]:
    """Sweeps a vector index's next entries. Returns the last of them, or None at the end, and how many have gone.

    It raises if any document cannot be read.
    """
    writer, now = Writer(uses[0][0].engine, uses[0][1].rule), time.time()
    most = _PAGE_OF_LONG_TEXTS if writer.rule.passages else _PAGE
    size = min(most, *(each.window // 2 + 1 for each, _ in uses))
    search = entries_search({"exists": {"field": "key"}}, size) | {"sort": ["id", "key"], "seq_no_primary_term": True}
    page = yield from writer.read(search | ({"search_after": [after.id, after.key]} if after else {}))
    if not page:
        return None, 0
    wanted, unsure = yield from _wanted(patterns, uses, {entry.id for entry in page})
    sure = [entry for entry in page if entry.id not in unsure]
    moving = [entry.key for entry in sure if bool(entry.gone_at) == (entry.key in wanted)]
    whole = (yield from writer.read(entries_search({"ids": {"values": moving}}, size, EVERYTHING))) if moving else []
    moved = [entry._replace(gone_at=None if entry.key in wanted else now) for entry in whole]
    yield from writer.write([(entry, entry.details, embedded_of(entry)) for entry in moved], refresh=True)

    expired = [each for each in sure if each.key not in wanted and each.gone_at and each.gone_at + GRACE_SECONDS < now]
    # One that is claimed at this very moment stays.
    conditions = [{"if_seq_no": each.hit["_seq_no"], "if_primary_term": each.hit["_primary_term"]} for each in expired]
    deletes = [[{"delete": {"_id": each.key, **only}}] for each, only in zip(expired, conditions, strict=True)]
    yield from writer.send(deletes)
    return page[-1], sum(bool(entry.gone_at) for entry in moved)


def _wanted(patterns: Collection[str], uses: Uses, ids: set[str]) -> Plan[tuple[set[str], set[str]]]:
    """Returns the keys that the documents with these ids should have, and the ids of which that is not known."""
    engine, keys, unsure, by_index = uses[0][0].engine, set[str](), set[str](), defaultdict(list)
    for layout, recipe in uses:
        by_index[layout.index].append((layout, recipe))
    source = sorted({path for layout, _ in uses for path in layout.paths})
    body = {"query": {"ids": {"values": list(ids)}}, "size": min(each.window for each, _ in uses), "_source": source}
    # A closed index is an error, and not one without documents.
    params = {"expand_wildcards": "open,closed"}
    params |= {"preference": engine.primary_preference} if engine.primary_preference else {}
    for pattern in patterns:
        try:
            hits = (yield from read_documents(engine, pattern, body, **params))["hits"]
        except Refused as refusal:
            if refusal.reply.status != 404:
                raise
            continue
        unsure |= ids if len(hits) == body["size"] else {hit["_id"] for hit in hits if hit["_index"] not in by_index}
        readings = ((*use, hit) for hit in hits for use in by_index.get(hit["_index"], ()))
        wanted = (DocumentEntry.of(*each) for each in readings)
        keys.update(each.entry.key for each in wanted if each)
    return keys, unsure
