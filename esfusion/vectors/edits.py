"""Works out how the body of one write must change, so that its document has a fresh vector or none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from esfusion.responses import members
from esfusion.vectors import paths
from esfusion.vectors.bulk import Item
from esfusion.vectors.layout import Layout
from esfusion.vectors.making import Wanted
from esfusion.vectors.recipe import Recipe, text_digest
from esfusion.wire import Json


@dataclass(frozen=True)
class Edit:
    """A write's body without any vector that may be stale, and what is still to be done for it."""

    body: Json | None = None  # None leaves it as it came
    key: str | None = None  # where the document is in an update's body
    wanted: Wanted | None = None  # the document whose vectors go into the body
    is_certain: bool = True  # or else the document must be looked at once it is written
    result: Json | None = None  # the document after the write, as far as it is known
    earlier: Sequence[Json] = ()  # these two are as in `Wanted`, for that look
    trusts_vector: bool = False

    def body_with(self, values: Json) -> Json | None:
        if self.body is None or not values:
            return self.body
        if self.key is None:
            return paths.with_values(self.body, values)
        return self.body | {self.key: paths.with_values(self.body[self.key], values, keep_nulls=self.key == "doc")}


def plan_edit(layout: Layout, item: Item, stored: Json | None, *, is_foreseeable: bool) -> Edit:
    """`stored` is the document before the write: empty if there is none, and None if that is not known.

    A write is not foreseeable if an ingest pipeline may change it, or if it may go to another index.
    """
    plan = _edit_update if item.kind == "update" else _edit_document
    try:
        edit = plan(layout, members(item.body), stored)
    except (ValueError, RecursionError):  # the cluster says what is wrong with it
        return Edit(is_certain=False)
    edit = replace(edit, earlier=edit.wanted.earlier if edit.wanted else [stored or {}])
    if is_foreseeable or (edit.body is None and not layout.has_pipeline):
        return edit
    return replace(edit, wanted=None, is_certain=False, result=None)


def _edit_document(layout: Layout, source: Json, stored: Json | None) -> Edit:
    earlier = [source, stored] if stored else [source]
    cleaned = _without_echoes(layout, source, stored)
    cleaned = paths.with_values(cleaned, _outdated_elsewhere(layout, source, stored))
    return Edit(cleaned, None, Wanted(cleaned, earlier, trusts_vector=True), result=source, trusts_vector=True)


def _edit_update(layout: Layout, body: Json, stored: Json | None) -> Edit:
    change, upsert = paths.as_object(body.get("doc")), paths.as_object(body.get("upsert"))
    if upsert is not None:
        body = body | {"upsert": _without_echoes(layout, upsert, None)}
    if change is None:  # only the cluster knows what a script does
        return Edit(body if upsert else None, is_certain=False)
    own = [path for recipe in layout.recipes for path in (*recipe.paths, recipe.field, recipe.fingerprint_field)]
    touches_own = any(paths.keys_towards(change, path) for path in own)
    if upsert is not None and stored == {} and not touches_own:
        wanted = Wanted(body["upsert"], [upsert], trusts_vector=True)
        return Edit(body, "upsert", wanted, result=upsert)
    if not touches_own:
        result = None if stored is None else paths.merged(stored, change)
        return Edit(body if upsert else None, is_certain=upsert is None or bool(stored), result=result)

    cleaned = _without_echoes(layout, change, stored)
    after = paths.merged(stored or {}, change)
    # The stored vectors stay unless the update overwrites them, so each field gets a value or a null.
    values: Json = _outdated_elsewhere(layout, after, stored)
    for recipe in layout.recipes:
        given = recipe.stored(cleaned)[0]
        values |= recipe.values(given, None)
    body = body | {"doc": paths.with_values(cleaned, values, keep_nulls=True)}
    gives_all_text = all(path in change and "." not in path for path in layout.recipes[0].paths)
    is_written = bool(stored) or paths.parsed(body.get("doc_as_upsert")) in (True, "true")
    if not (is_written and stored is not None) and not (gives_all_text and stored is None):
        return Edit(body, "doc", is_certain=False, trusts_vector=True)
    wanted = Wanted(paths.with_values(after, values), [change, stored or {}], trusts_vector=True)
    # If it gives only some of the text, someone else may change the rest before it arrives.
    return Edit(body, "doc", wanted, is_certain=gives_all_text and (upsert is None or bool(stored)), result=after)


def _without_echoes(layout: Layout, source: Json, stored: Json | None) -> Json:
    """Removes the fingerprints, and each vector that the writer read along with one and has only sent back."""
    for recipe in layout.recipes:
        vectors, fingerprint = recipe.stored(source)
        if fingerprint is not None:
            is_writers = stored and _replaces_vector(recipe, source, stored)
            source = paths.with_values(source, recipe.values(vectors if is_writers else None, None))
    return source


def _replaces_vector(recipe: Recipe, source: Json, stored: Json) -> bool:
    """Tells whether a writer has read the stored document, and put another vector into it."""
    (new, new_fingerprint), (old, old_fingerprint) = recipe.stored(source), recipe.stored(stored)
    if new_fingerprint != old_fingerprint or new is None or recipe.rule.passages:
        return False
    try:
        pairs = zip(paths.parsed(new), paths.parsed(old), strict=True)
        return not all(math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-7) for a, b in pairs)  # JSON libraries round
    except (TypeError, ValueError):
        return True


def _outdated_elsewhere(layout: Layout, source: Json, stored: Json | None) -> Json:
    """Returns nulls for the vectors of the old text that another config keeps, such as the next model's."""
    if not (stored and layout.unruled_fields):
        return {}
    old, new = (text_digest(layout.recipes[0].texts(each)) for each in (stored, source))
    values: Json = {}
    for field, fingerprint_field in layout.unruled_fields if old != new else ():
        if str(paths.parsed(paths.get(source, fingerprint_field))).endswith(old):
            values |= {field: None, fingerprint_field: None}
    return values


def edit_blindly(layout: Layout, item: Item) -> Edit:
    """Edits a write to an index whose mapping the caller may not read. It adds nothing but nulls, which any takes."""
    edit = plan_edit(layout, item, None, is_foreseeable=False)
    return replace(edit, is_certain=True)
