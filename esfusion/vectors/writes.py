"""Gives writes their vectors on the way to the cluster.

Where the resulting text is known, the vector goes into the write itself. Where it is not, as with a script or an ingest
pipeline, the document is read back and brought up to date before the caller gets its answer.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeAlias
from urllib.parse import quote

from esfusion.config import Config
from esfusion.config.settings import TextRule
from esfusion.engines.identify import engine_by_settings, engine_of
from esfusion.engines.memory import UNTIL_REFRESH, Fact, Facts, Memory
from esfusion.errors import EsfusionError
from esfusion.vectors import paths, rewrite
from esfusion.vectors.bulk import Item
from esfusion.vectors.edits import Edit, edit_blindly, plan_edit
from esfusion.vectors.layout import Layout, describe, with_fields
from esfusion.vectors.making import Maker
from esfusion.vectors.rewrite import Address
from esfusion.wire import Json, Plan, Refused, Reply

log = logging.getLogger("esfusion")

# Sends items, and returns the cluster's answer with one outcome for each. There are none if it refused the request.
Sender: TypeAlias = Callable[[Sequence[Item]], Plan[tuple[Reply, list[Json]]]]


@dataclass(frozen=True)
class Target:
    """Where the writes to one name go."""

    layout: Layout | None = None  # None if the index does not exist, or cannot hold vectors
    routing: str | None = None  # an alias's
    can_roll_over: bool = False  # to an index that lacks the fields
    is_hidden: bool = False  # the caller may not read its mapping, so the layout is what the rule says
    problem: str | None = None


_TARGET = Fact[Target]("target of writes", UNTIL_REFRESH)
_WARNED = Fact[bool]("warned of a write without a vector", 60.0, of_target=False, is_hint=True)


@dataclass
class Writes:
    """One caller's write request. `missed` counts its documents that are left without a vector."""

    config: Config
    memory: Memory
    headers: Mapping[str, str]
    index: str  # that the URL names, if any
    params: Mapping[str, str]
    missed: int = 0
    _maker: Maker = field(default_factory=Maker)
    _rules: dict[str, TextRule | None] = field(default_factory=dict)

    def concerns(self, item: Item) -> bool:
        return item.kind not in (None, "delete") and self._rule_for(self._name_of(item)) is not None

    def _name_of(self, item: Item) -> str:
        return str(item.metadata.get("_index") or self.index)

    def _rule_for(self, name: str) -> TextRule | None:
        if name not in self._rules:
            if len(self._rules) > 1000:
                self._rules.clear()
            rule = self.config.text_rule_for(name) if name and not {*",*"} & {*name} else None
            self._rules[name] = rule if rule and rule.embed_writes else None
        return self._rules[name]

    def write(self, items: Sequence[Item], send: Sender) -> Plan[tuple[Reply, list[Json]]]:
        """Sends the items with their vectors, and returns what `send` does."""
        by_name: dict[str, list[int]] = defaultdict(list)
        if all(item.kind for item in items):
            for place, item in enumerate(items):
                if self._rule_for(name := self._name_of(item)):
                    by_name[name].append(place)
        edits: dict[int, Edit] = {}
        sent = list(items)
        for name, places in by_name.items():
            try:
                done = yield from self._edit(name, [items[place] for place in places])
            except Refused as refusal:  # without the mapping, an update could leave a stale vector
                return refusal.reply, []
            for place, (edit, item) in zip(places, done, strict=True):
                edits[place], sent[place] = edit, item
        reply, outcomes = yield from send(sent)
        if outcomes:
            yield from self._send_refused_again(items, sent, edits, outcomes, send)
            for name, places in by_name.items():
                unsure = [place for place in places if not edits[place].is_certain and _was_written(outcomes[place])]
                yield from self._look_again(name, [(items[each], edits[each], outcomes[each]) for each in unsure])
        return reply, outcomes

    def _facts(self, name: str) -> Facts:
        return self.memory.of(self.headers, quote(name, safe="", errors="replace"))

    def _target(self, name: str) -> Plan[Target]:
        rule, facts = self._rule_for(name), self._facts(name)
        assert rule
        target = yield from facts.recall(_TARGET, _find_target(facts, name, rule))
        if not (target.layout or target.problem):  # this very write may make it
            facts.forget(_TARGET)
        return target

    def _address(self, item: Item, target: Target, id_: str) -> Address:
        routing = item.metadata.get("routing", self.params.get("routing", target.routing))
        return Address(id_, None if routing in (None, "") else str(routing))

    def _edit(self, name: str, items: list[Item]) -> Plan[list[tuple[Edit, Item]]]:
        """Returns each item as it is to be sent, with its edit."""
        target = yield from self._target(name)
        layout = target.layout
        if target.problem:
            self._miss(name, target.problem, sum(1 for item in items if item.kind != "delete"))
        if not layout:
            unchanged = Edit(is_certain=bool(target.problem), trusts_vector=True)
            return [(unchanged, item) for item in items]
        if target.is_hidden:
            edits = [Edit() if item.kind == "delete" else edit_blindly(layout, item) for item in items]
            return [(edit, _with_body(item, edit.body)) for item, edit in zip(items, edits, strict=True)]

        edits = yield from self._plan_edits(target, layout, items)
        wanted = [edit.wanted for edit in edits if edit.wanted]
        made = iter((yield from self._maker.make(layout.recipes, wanted)))
        done = []
        for item, edit in zip(items, edits, strict=True):
            values, problem = next(made) if edit.wanted else ({}, None)
            if problem:
                self._miss(name, problem)
            done.append((edit, _with_body(item, edit.body_with(values))))
        return done

    def _plan_edits(self, target: Target, layout: Layout, items: list[Item]) -> Plan[list[Edit]]:
        addresses = [None if item.id is None else self._address(item, target, item.id) for item in items]
        replacing = {each for each, item in zip(addresses, items, strict=True) if item.kind in ("index", "update")}
        stored = yield from _stored_sources(layout, [each for each in replacing if each])
        edits = []
        for item, address in zip(items, addresses, strict=True):
            pipeline = item.metadata.get("pipeline", self.params.get("pipeline"))
            is_foreseeable = not (target.can_roll_over or layout.has_pipeline or pipeline not in (None, "_none"))
            if item.kind == "delete":
                edit = Edit(result={})
            else:
                edit = plan_edit(layout, item, stored.get(address) if address else {}, is_foreseeable=is_foreseeable)
            if address:  # for a later item about the same document
                before = stored.get(address) or {}
                stored[address] = edit.result and _with_vectors_of(layout, before, edit.result)
            edits.append(edit)
        return edits

    def _send_refused_again(
        self, items: Sequence[Item], sent: list[Item], edits: dict[int, Edit], outcomes: list[Json], send: Sender
    ) -> Plan[None]:
        """Sends without their vectors the items that the cluster may have refused because of them."""
        last = {item.id: place for place, item in enumerate(items)}
        again = {}
        for place, edit in edits.items():
            keeps_order = items[place].id is None or last[items[place].id] == place
            if not (outcomes[place].get("status") in (400, 413) and sent[place] is not items[place] and keeps_order):
                continue
            if "strict_dynamic_mapping" in str(outcomes[place]):  # it may lack the fields, and refuse even a null
                again[place] = items[place]
                edits[place] = replace(edit, is_certain=False)
            elif edit.wanted:
                again[place] = _with_body(items[place], edit.body)
        answers = (yield from send(list(again.values())))[1] if again else []
        for place, answer in zip(again, answers, strict=False):
            if _was_written(answer):
                kind = Reply(400, outcomes[place]).cause["type"]
                self._miss(self._name_of(items[place]), f"the cluster refused the vector ({kind})")
            outcomes[place].clear()
            outcomes[place].update(answer)

    def _look_again(self, name: str, written: list[tuple[Item, Edit, Json]]) -> Plan[None]:
        """Brings written documents up to date. A failure leaves that to `esfusion embed`, since the writes stand."""
        by_index = defaultdict(list)
        for item, edit, outcome in written:
            if item.kind != "delete":
                by_index[outcome["_index"]].append((item, edit, outcome))
        for index, own in by_index.items():
            try:
                target = yield from self._target(name)
                if not (target.layout and target.layout.index == index):
                    self._facts(name).forget(_TARGET)
                    target = yield from self._target(name)
                if target.layout and target.layout.index == index:
                    yield from self._bring_up_to_date(name, target, target.layout, own)
                else:
                    self._miss(name, target.problem or "it went to another index", len(own))
            except Refused as refusal:
                self._miss(name, f"reading or rewriting it failed ({refusal.reply.cause['type']})", len(own))

    def _bring_up_to_date(
        self, name: str, target: Target, layout: Layout, written: list[tuple[Item, Edit, Json]]
    ) -> Plan[None]:
        if why := layout.why_not_rewritable:
            return self._miss(name, why, len(written))
        latest = {self._address(item, target, outcome["_id"]): (edit, outcome) for item, edit, outcome in written}
        due = []
        for document in (yield from rewrite.read(layout, list(latest), layout.whole_source)):
            if document and rewrite.needs_work(layout, document.source):
                edit, outcome = latest.get(document.address, (Edit(), {}))
                is_ours = document.position[0] == outcome.get("_seq_no")
                due.append(replace(document, earlier=edit.earlier, trusts_vector=is_ours and edit.trusts_vector))
        if not due:
            return None
        yield from rewrite.check_rights(layout)
        result = yield from rewrite.bring_up_to_date(layout, self._maker, due, self.params.get("refresh"))
        for problem in result.problems.values():
            self._miss(name, problem)
        for document, answer in result.written:  # so that the caller's next conditional write finds what it expects
            outcome = latest.get(document.address, (None, {}))[1]
            if document.position[0] == outcome.get("_seq_no"):
                outcome.update({key: answer[key] for key in ("_version", "_seq_no", "_primary_term")})
        return None

    def _miss(self, name: str, problem: str, documents: int = 1) -> None:
        self.missed += documents
        facts = self.memory.of({})
        if documents and not facts.get(_WARNED, (name, problem)):
            facts.put(_WARNED, True, (name, problem))
            log.warning("a write to %s got no vector, which `esfusion embed` can add: %s", name, problem)


def _was_written(outcome: Json) -> bool:
    return outcome.get("result") in ("created", "updated")


def _with_body(item: Item, body: Json | None) -> Item:
    return item if body is None else Item(item.kind, item.metadata, item.action, paths.as_line(body))


def _with_vectors_of(layout: Layout, old: Json, new: Json) -> Json:
    """Returns the new document with the old one's vectors, whose fingerprints tell whether they can be used again."""
    for recipe in layout.recipes:
        if (stored := recipe.stored(old))[1] is not None:
            new = paths.with_values(new, recipe.values(*stored))
    return new


def _stored_sources(layout: Layout, addresses: list[Address]) -> Plan[dict[Address, Json | None]]:
    """Returns each document's source, empty if there is none. It leaves out all if they cannot be read."""
    try:
        found = yield from rewrite.read(layout, addresses, layout.whole_source)
    except Refused:
        return {}
    # One with nothing to show must still not pass for missing.
    return {
        address: (each.source or {"": None}) if each else {} for address, each in zip(addresses, found, strict=True)
    }


def _find_target(facts: Facts, name: str, rule: TextRule) -> Plan[Target]:
    engine = None
    with suppress(Refused):
        engine = yield from engine_of(facts)
    try:
        indices = yield from describe(engine, name)
    except Refused as refusal:
        if refusal.reply.status == 400:  # no index can have this name, as the cluster will say of each item
            return Target(problem="its name is not valid")
        if refusal.reply.status != 403:
            raise
        layout = Layout.of(engine or engine_by_settings({}), name, {"mappings": {}, "settings": {}}, rule)
        return Target(layout, is_hidden=True, problem="the caller may not read the index's mapping and settings")
    aliases = {index: definition.get("aliases", {}).get(name, {}) for index, definition in indices.items()}
    chosen = [index for index, alias in aliases.items() if alias.get("is_write_index")]
    is_stream = any(definition.get("data_stream") == name for definition in indices.values())
    candidates = sorted(indices, key=lambda index: index.rpartition("-")[2])[-1:] if is_stream else chosen or [*indices]
    if len(candidates) != 1:
        return Target()
    (index,) = candidates
    can_roll_over = is_stream or bool(chosen and re.search(r"-\d+$", index))
    engine = engine or engine_by_settings(indices[index]["settings"])
    layout, problem = Layout.of(engine, index, indices[index], rule), None
    try:
        layout = yield from with_fields(layout)
    except EsfusionError as error:
        problem = str(error)
    except Refused as refusal:
        problem = f"its vector fields could not be added: {refusal.reply.cause['reason']}"
    layout = replace(layout, recipes=tuple(filter(layout.keeps, layout.recipes)))
    return Target(
        layout if layout.recipes else None, aliases[index].get("index_routing"), can_roll_over, False, problem
    )
