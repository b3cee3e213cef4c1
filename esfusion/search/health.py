"""Keeps account of how the shards and the legs did, over all the searches of one attempt."""

from collections.abc import Hashable

from esfusion.errors import Unsupported
from esfusion.wire import Json, Refused, Reply

# A shard fails with one of these because of what it was asked, not because of its own state.
_BAD_REQUEST = ("illegal_argument_exception", "query_shard_exception", "unsupported_operation_exception")


class Health:
    def __init__(self, may_degrade: bool) -> None:
        self.may_degrade = may_degrade
        self._shards = 0
        self._failed_shards = 0
        self._failures: dict[Hashable, Json] = {}
        self._timed_out = False
        self._failed_legs: dict[str, Json] = {}
        self._partial_legs: list[str] = []
        self._vanished_hits = 0
        self._lacks_cut_off = False
        self._profiles: list[Json] = []
        self._pit_id: str | None = None

    def accept(self, reply: Reply, leg: str | None = None) -> Json:
        """Returns a search's response, once its failed shards and time-outs are on record. Raises on an error."""
        if not reply.ok:
            if "too_many_" in str(reply.body) and "clause" in str(reply.body):
                raise Unsupported("depth", "this search takes more clauses than the cluster allows; lower its depth")
            raise Refused(as_search_error(reply))
        response: Json = reply.body
        shards = response["_shards"]
        # A shard that has no live copy may be counted as neither successful nor failed.
        failed = max(shards["failed"], shards["total"] - shards["successful"])
        self._shards = max(self._shards, shards["total"])
        self._timed_out |= response["timed_out"]
        self._pit_id = response.get("pit_id", self._pit_id)
        self._profiles += response.get("profile", {}).get("shards", [])
        if failed or response["timed_out"]:
            self.note_failed_shards(failed, shards.get("failures", []), leg)
        return response

    def note_failed_shards(self, count: int, failures: list[Json], leg: str | None) -> None:
        for failure in failures:
            self._failures.setdefault((failure.get("index"), failure.get("shard")), failure)
        self._failed_shards = max(self._failed_shards, count, len(self._failures))
        if leg and leg not in self._partial_legs:
            self._partial_legs.append(leg)

    def fail_leg(self, leg: str, reply: Reply, is_optional: bool = False) -> None:
        """Goes on without a leg or a reranker if it or the profile allows that, and otherwise ends the search."""
        if not (self.may_degrade or is_optional):
            raise Refused(as_search_error(reply))
        self._failed_legs[leg] = reply.cause

    def fail_part_of_leg(self, leg: str, reply: Reply) -> None:
        """Does the same for a later search of a leg that has already found its hits."""
        if not self.may_degrade:
            raise Refused(as_search_error(reply))
        self.note_failed_shards(0, [], leg)

    def note_vanished_hits(self, count: int) -> None:
        self._vanished_hits = count

    def note_pending_cut_off(self) -> None:
        self._lacks_cut_off = True

    def has_failed(self, leg: str) -> bool:
        return leg in self._failed_legs

    @property
    def shards(self) -> int:
        return self._shards

    @property
    def lacks_shards(self) -> bool:
        """Whether a document may be missing from a reply because its shard did not answer in full."""
        return bool(self._failed_shards or self._timed_out)

    @property
    def is_partial(self) -> bool:
        return bool(self.lacks_shards or self._failed_legs or self._partial_legs or self._vanished_hits)

    @property
    def was_refused(self) -> bool:
        """Whether a leg or a shard failed because of what it was asked."""
        causes = [*self._failed_legs.values(), *(failure.get("reason", {}) for failure in self._failures.values())]
        return any(cause.get("type") in _BAD_REQUEST for cause in causes)

    def response_keys(self, skipped: int) -> Json:
        """Returns the keys by which a response tells of every search that went into it."""
        failed = min(self._failed_shards, self._shards)
        successful = self._shards - failed
        shards: Json = {"total": self._shards, "successful": successful, "skipped": min(skipped, successful)}
        shards["failed"] = failed
        if self._failures:
            shards["failures"] = list(self._failures.values())
        keys: Json = {"timed_out": self._timed_out, "_shards": shards}
        if self._pit_id:
            keys["pit_id"] = self._pit_id
        if self._profiles:
            keys["profile"] = {"shards": self._profiles}
        return keys

    def notes(self) -> Json:
        """Returns what the response's `fusion` block must say of a degraded result."""
        notes = {
            "failed_legs": list(self._failed_legs),
            "errors": self._failed_legs,
            "partial_legs": self._partial_legs,
            "vanished_hits": self._vanished_hits,
            "cut_off": self._lacks_cut_off and "pending",
        }
        return {key: value for key, value in notes.items() if value}


def as_search_error(reply: Reply) -> Reply:
    """Returns a failed `_msearch` item as the error that `_search` would have given."""
    return Reply(reply.status, reply.body | {"status": reply.status}) if isinstance(reply.body, dict) else reply
