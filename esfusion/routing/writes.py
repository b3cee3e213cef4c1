"""Recognizes the requests that `embed_writes` follows up, and reads from their answers what was written."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from esfusion.routing.filter_path import filtered
from esfusion.routing.fuser import Fuser
from esfusion.vectors.writes import Writes, Written
from esfusion.wire import Plan, Reply, Request

_WRITE = re.compile(r"/?(?:([^/_][^/]*)/)?(_bulk|_refresh|_doc|_(?:doc|create|update)/[^/]+)/?")


@dataclass(frozen=True)
class WriteCall:
    """A write, which goes to the cluster as it came. Only its `filter_path` is applied here, after it is read."""

    writes: Writes
    name: str
    params: Mapping[str, str]  # for the cluster
    filter_path: str | None
    is_refresh: bool

    def plan(self, method: str, path: str, body: bytes) -> Plan[Reply]:
        (reply,) = yield [Request(method, path, self.params, body or None)]
        yield from self.follow_up(reply)
        return self.shown(reply)

    def follow_up(self, reply: Reply) -> Plan[None]:
        """Queues what was written, and waits for its vectors if the request makes it searchable."""
        if not (reply.ok and isinstance(reply.body, dict)):
            return
        items: list[Any] = [each for item in reply.body.get("items", ()) for each in item.values()] or [reply.body]
        deleted = {(each["_index"], each["_id"]) for each in items if each.get("result") == "deleted"}
        kept = [each for each in items if each.get("result") in ("created", "updated")]
        written = [Written(self.name, each["_index"], each["_id"], each.get("_seq_no", -2)) for each in kept]
        wait = self.is_refresh or (bool(written) and self.params.get("refresh", "false") != "false")
        yield from self.writes.add(written, deleted, wait)

    def shown(self, reply: Reply) -> Reply:
        applies = self.filter_path and reply.ok and isinstance(reply.body, dict)
        return replace(reply, body=filtered(reply.body, str(self.filter_path))) if applies else reply


def write_call(
    fuser: Fuser,
    method: str,
    path: str,
    params: Mapping[str, str],
    headers: Mapping[str, str],
    count_missed: Callable[[int], None] = lambda count: None,
) -> WriteCall | None:
    """Returns the call if this may write documents that get vectors. Header names are in lower case."""
    found = _WRITE.fullmatch(path) if method in ("POST", "PUT", "DELETE") and fuser.embeds_writes else None
    if not found:
        return None
    name = unquote(found[1] or "")
    is_ours = bool((rule := fuser.config.text_rule_for(name)) and rule.embed_writes)
    if not is_ours and found[2] not in ("_bulk", "_refresh"):
        return None
    writes = Writes(fuser.config, fuser.memory.of(headers), count_missed)
    if re.search("yaml|cbor|smile", f"{headers.get('content-type')} {headers.get('accept')} {params.get('format')}"):
        writes.miss(int(is_ours and method != "DELETE"), "the answer to their write is not JSON")
        return None
    filtered({}, params.get("filter_path", ""))  # it raises now, and not once the documents are written
    rest = {key: value for key, value in params.items() if key != "filter_path"}
    return WriteCall(writes, name, rest, params.get("filter_path"), is_refresh=found[2] == "_refresh")
