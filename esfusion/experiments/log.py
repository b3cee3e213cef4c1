"""The log of an experiment: JSON Lines that are only appended to. docs/internals/formats.md describes them."""

import atexit
import gzip
import logging
import os
import re
import stat
import sys
import threading
import time
import unicodedata
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from esfusion import checks, forks
from esfusion.config.experiment import NAME, Experiment
from esfusion.errors import EsfusionError, SettingError
from esfusion.wire import dumps, loads

log = logging.getLogger("esfusion")

FORMAT_VERSION = 1
MAX_QUERY_CHARACTERS = 1000
MAX_VALUE = 1e15  # the largest absolute value of an event
_PAUSE_SECONDS, _LOCK_SECONDS, _WARNING_SECONDS = 0.05, 2, 60

Document: TypeAlias = tuple[str, str]  # index and id
MAX_FEEDBACK_BYTES = 8192  # room for the longest of each text, with every character escaped
# Those of `id` and `index` are the engines' own limits.
_MAX_BYTES = {"search_id": 100, "id": 512, "index": 255, "event": 100, "event_id": 100}


class ArmRun(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one arm did for one search. `error` is a type, never a reason, which may quote the query."""

    profile: str
    ms: float
    total: int | None = None
    hits: tuple[Document, ...] = ()
    error: str | None = None
    degraded: str | None = None  # why it answered without one of its legs
    forwarded: str | None = None  # why its profile could not be applied, so that the cluster answered alone
    by_meaning: bool = False  # it has hits, and no word matches any of them

    @property
    def failure(self) -> str | None:
        return self.error or self.degraded


class LogRecord(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, tag_field="record"):
    version: int
    time: str
    search_id: str
    dropped_before: int = 0  # records that this one's writer lost since it last wrote


class LoggedSearch(LogRecord, frozen=True, kw_only=True, tag="search"):
    experiment: str
    type: Literal["shadow", "split", "interleave"]
    profiles: Annotated[tuple[str, ...], msgspec.Meta(min_length=2)]
    shares: tuple[Annotated[float, msgspec.Meta(gt=0)], ...] = ()
    key_hash: str | None = None
    query: str | None = None
    start: Annotated[int, msgspec.Meta(ge=0)] = msgspec.field(name="from")
    is_sorted: bool = msgspec.field(name="sorted", default=False)
    answered: str | None
    arms: tuple[ArmRun, ...]
    seed: int | None = None
    shown: tuple[tuple[str, str, Literal[0, 1] | None], ...] = ()

    def __post_init__(self) -> None:
        if self.type == "split" and (len(self.shares) != len(self.profiles) or self.answered not in self.profiles):
            raise ValueError("a split's record needs a share for each arm, and one of them as the arm that answered")


class Click(LogRecord, frozen=True, kw_only=True, tag="click"):
    id: str
    index: str | None = None


class Event(LogRecord, frozen=True, kw_only=True, tag="event"):
    """What a user did after a search, other than a click. It need not be about a hit."""

    event: str
    event_id: str
    id: str | None = None
    index: str | None = None
    value: Annotated[float, msgspec.Meta(ge=-MAX_VALUE, le=MAX_VALUE)] | None = None


Record: TypeAlias = LoggedSearch | Click | Event


def new_search_id(experiment: str) -> str:
    """Makes an id that begins with the experiment's name, so that any worker can tell which log a click is for."""
    return f"{experiment}.{os.urandom(12).hex()}"


def experiment_of(search_id: str) -> str:
    match = re.fullmatch(rf"({NAME})\.[0-9a-f]{{24}}", search_id)
    if not match:
        raise SettingError(("search_id",), f"{checks.shown(search_id)} is not the id of a search in an experiment")
    return match[1]


def search_record(
    experiment: Experiment,
    search_id: str,
    *,
    answered: str | None,
    arms: Iterable[ArmRun],
    key: str | None = None,
    query: str | None = None,
    start: int = 0,
    is_sorted: bool = False,
    seed: int | None = None,
    shown: Iterable[tuple[Document, int | None]] = (),
) -> LoggedSearch:
    """Makes the record of a search.

    It hashes the key, and leaves out the query unless the experiment logs it. An interleaving gives its `seed`, the
    page of `interleave`'s result as `shown`, and None as `answered`.
    """
    return LoggedSearch(
        version=FORMAT_VERSION,
        time=_now(),
        search_id=search_id,
        experiment=experiment.name,
        type=experiment.type,  # type: ignore[arg-type]
        profiles=experiment.arms,
        shares=experiment.shares,
        key_hash=experiment.key_hash(key) if key else None,
        query=query[:MAX_QUERY_CHARACTERS] if query and experiment.log_query_text else None,
        start=start,
        is_sorted=is_sorted,
        answered=answered,
        arms=tuple(msgspec.structs.replace(arm, ms=round(arm.ms, 2), hits=tuple(arm.hits)) for arm in arms),
        seed=seed,
        shown=tuple((*document, team) for document, team in shown),  # type: ignore[misc]
    )


def click_record(search_id: str, id: str, index: str | None = None) -> Click:
    return Click(version=FORMAT_VERSION, time=_now(), search_id=search_id, id=id, index=index)


def event_record(search_id: str, event: str, event_id: str | None = None, **about: Any) -> Event:
    """Makes the record of a named event. Without an `event_id` it gets a new one, so that it is nobody's repeat."""
    event_id = event_id or os.urandom(8).hex()
    return Event(version=FORMAT_VERSION, time=_now(), search_id=search_id, event=event, event_id=event_id, **about)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class ExperimentLog:
    """Appends records from a thread that lives only while some are waiting. Exit flushes them.

    `dropped` counts the records that found the queue full or could not be written.
    """

    def __init__(self, path: str | Path, max_waiting: int = 10_000) -> None:
        self.path = Path(path).absolute()
        self._max_waiting = max_waiting
        self._start_afresh()
        _LOGS.add(self)
        forks.in_child(self, ExperimentLog._start_afresh)  # the parent writes the records that are waiting

    def _start_afresh(self) -> None:
        self.dropped = 0
        self._noted = self._warned = 0  # how much of `dropped` the file, and the warnings, have told
        self._next_warning, self._cause = 0.0, ""
        self._waiting: list[LogRecord] = []
        self._lock = threading.Lock()  # never held during I/O
        self._flushing = threading.Lock()
        self._writing = False

    def write(self, record: LogRecord) -> None:
        """Queues a record. It never waits for the disk, and never raises."""
        with self._lock:
            if len(self._waiting) >= self._max_waiting:
                self.dropped += 1
                self._cause = "they came faster than the disk took them"
                return
            self._waiting.append(record)
            if not self._writing:
                # Exit waits for a thread that is no daemon, even in a forked worker that skips atexit.
                writer = threading.Thread(target=self._run, name="esfusion-log", daemon=_exiting())
                with suppress(RuntimeError):  # no thread to be had; the next write, close() or exit tries again
                    writer.start()
                    self._writing = True

    def close(self) -> None:
        """Waits until what has been written is in the file. The log can still be used afterwards."""
        self._flush()
        self._next_warning = 0.0
        self._warn()

    def _run(self) -> None:
        while True:
            holds_up_exit = _exiting() and not threading.current_thread().daemon
            self._flush()
            time.sleep(_PAUSE_SECONDS)  # so that busy traffic shares a thread and a write
            with self._lock:
                if holds_up_exit or not self._waiting:
                    self._writing = False
                    return

    def _flush(self) -> None:
        with self._flushing:
            with self._lock:
                batch, self._waiting = self._waiting, []
            if batch:
                self._store(batch)

    def _store(self, batch: list[LogRecord]) -> None:
        untold, stored = self.dropped - self._noted, 0
        lines: list[bytes] = []
        for record in batch:
            try:
                noted = msgspec.structs.replace(record, dropped_before=untold) if untold and not lines else record
                lines.append(dumps(msgspec.to_builtins(noted)) + b"\n")
            except (TypeError, ValueError) as error:
                self._cause = str(error)
        try:
            stored = _append(self.path, b"".join(lines))
            if stored < len(lines):
                self._cause = "the disk is full"
        except (OSError, ValueError) as error:
            self._cause = str(error)
        with self._lock:
            self.dropped += len(batch) - stored
            if stored:
                self._noted += untold
        self._warn()

    def _warn(self) -> None:
        if self.dropped > self._warned and time.monotonic() >= self._next_warning:
            self._warned, self._next_warning = self.dropped, time.monotonic() + _WARNING_SECONDS
            log.warning("the experiment log %s has dropped %d records: %s", self.path, self.dropped, self._cause)


def _exiting() -> bool:
    return not threading.main_thread().is_alive()


def _append(path: Path, lines: bytes) -> int:
    """Appends lines, and returns how many were stored whole. Opening the file each time follows a rotation."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file, _turn(file):
        ending = b""
        if os.fstat(file.fileno()).st_size:
            file.seek(-1, os.SEEK_END)
            ending = b"" if file.read(1) == b"\n" else b"\n"  # a torn line must not swallow the next record
        return (ending + lines).count(b"\n", len(ending), file.write(ending + lines))


@contextmanager
def _turn(file: Any) -> Iterator[None]:
    """Keeps other writers out between the look at the last byte and the write.

    The write is a single append, which is whole without the lock. So a stuck holder is not waited for long.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            time.sleep(0.005)
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, if a fork has copied the descriptor


def flush_logs() -> None:
    """Waits until every record that this process has written is in its file."""
    for each in list(_LOGS):
        each.close()


_LOGS: weakref.WeakSet[ExperimentLog] = weakref.WeakSet()
atexit.register(flush_logs)


class LogReader:
    """Streams the records of some logs, as often as it is iterated. `torn` counts the lines that a pass skipped."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.paths = [Path(path) for path in paths]
        self.torn = 0

    def __iter__(self) -> Iterator[Record]:
        self.torn = 0
        for path in self.paths:
            try:
                if not stat.S_ISREG(path.stat().st_mode):  # a pipe would be empty on the second pass
                    raise EsfusionError(f"cannot read {path}: not a file; name the log files themselves")
                with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as lines:
                    yield from self._records(path, lines)
            except (OSError, EOFError, zlib.error) as error:
                raise EsfusionError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error

    def _records(self, path: Path, lines: Iterable[bytes]) -> Iterator[Record]:
        for number, line in enumerate(lines, start=1):
            try:
                value = loads(line)
                version = value.get("version") if isinstance(value, dict) else None
                if isinstance(version, int) and version > FORMAT_VERSION:
                    problem = f"has format version {version}, and this esfusion reads up to {FORMAT_VERSION}"
                    raise EsfusionError(f"{path}, line {number}: the record {problem}; upgrade esfusion")
                record: Record = msgspec.convert(value, _ANY_RECORD)
                experiment_of(record.search_id)
            except (ValueError, RecursionError):
                if not line.isspace():
                    self.torn += 1
            else:
                yield record


_ANY_RECORD: Any = Record


def event_name(text: str) -> str:
    """Returns the one spelling under which an event is counted."""
    return unicodedata.normalize("NFC", text).strip().lower()


def read_feedback(body: Any) -> Click | Event:
    """Reads a caller's feedback, from the bytes of a request or from an object."""
    given = _checked(_parsed(body) if isinstance(body, bytes) else body)
    event = checks.text(event_name(given.pop("event", "click")), ("feedback", "event"))
    if "search_id" not in given or (event == "click" and "id" not in given):
        problem = "needs the `search_id` of a response, and the `id` of the clicked hit or an `event`"
        raise SettingError(("feedback",), problem)
    experiment_of(given["search_id"])
    if event != "click":
        return event_record(event=event, **given)
    if "value" in given:
        raise SettingError(("feedback", "value"), "a click has none; name the `event`, such as purchase")
    return click_record(given["search_id"], given["id"], given.get("index"))


def _parsed(body: bytes) -> Any:
    if len(body) > MAX_FEEDBACK_BYTES:
        raise EsfusionError(f"feedback: must be at most {MAX_FEEDBACK_BYTES} bytes", status=413)
    try:
        return loads(body)
    except (ValueError, RecursionError) as error:
        raise EsfusionError('feedback: must be JSON, such as {"search_id": "...", "id": "..."}') from error


def _checked(body: Any) -> dict[str, Any]:
    fields = checks.mapping(body, ("feedback",), (*_MAX_BYTES, "value"))
    given = {key: value for key, value in fields.items() if value is not None}
    if type(given.get("event_id")) is int:  # an order's number
        given["event_id"] = str(given["event_id"])
    if "value" in given:
        given["value"] = checks.number(given["value"], ("feedback", "value"), -MAX_VALUE, MAX_VALUE)
    for key, most in _MAX_BYTES.items():
        if key in given and len(checks.text(given[key], ("feedback", key)).encode(errors="replace")) > most:
            raise SettingError(("feedback", key), f"must be at most {most} bytes")
    return given
