"""Runs a real engine on loopback, without Docker."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

import urllib3

from esfusion.errors import EsfusionError, choices
from esfusion.local import supervisor
from esfusion.local.install import ENGINES, Distribution, install

__all__ = ["ENGINES", "EngineProcess", "run_engine", "start_engine"]

Folder = str | os.PathLike[str]
Settings = Mapping[str, object] | None
Files = Mapping[str, bytes] | None

HOST = "127.0.0.1"
START_SECONDS = 300  # A start takes seconds on an idle machine. This allows for a crowded one.
LOG_TAIL_LINES = 20
_LACKS_LIBRARY = re.compile(r"UnsatisfiedLinkError: no opensearchknn_")
_USE_LUCENE = (
    "A vector field uses the faiss or nmslib engine, whose native libraries the local OpenSearch lacks. "
    "faiss is also the default for a knn_vector field that names no engine. Start the engine again, and map the "
    'field with "method": {"name": "hnsw", "engine": "lucene"}. If you keep its data with --data, use a new folder'
)


@dataclass(frozen=True)
class Workspace:
    install: Path
    work: Path  # Holds config/, logs/ and tmp/.
    data: Path
    account: dict[str, Any]  # `Popen`'s arguments for the user who runs the engine.


def prepare(folder: Path, install: Path, data: Path | None, files: Mapping[str, bytes] | None = None) -> Workspace:
    """Fills `folder`, which is new and private. `data` is where to keep the indices, if anywhere."""
    work = folder / "work"
    shutil.copytree(install / "home/config", work / "config")
    for name, content in (files or {}).items():
        (work / "config" / name).write_bytes(content)
    for name in ("logs", "tmp", "data"):
        (work / name).mkdir()
    if os.geteuid() != 0:
        return Workspace(install, work, data or work / "data", {})

    import pwd  # Not on Windows, where `demo --url` still imports this module.

    nobody = pwd.getpwnam("nobody")
    account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    # Root's cache is usually behind a private home. Hard links lead past it and change no permission.
    shutil.copytree(install, folder / "install", symlinks=True, copy_function=_link_or_copy)
    for path in (*work.rglob("*"), work):
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    os.chown(folder, -1, nobody.pw_gid)
    folder.chmod(0o750)
    _require_access(account, work, "Set TMPDIR to a folder that every user can enter")
    if data:
        fix = "Keep the data in a new folder, under one that every user can enter"
        _create_for(account, data, fix)
        _require_access(account, data, fix)
    return Workspace(folder / "install", work, data or work / "data", account)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system.
        shutil.copy2(source, target)


def _create_for(account: dict[str, Any], folder: Path, fix: str) -> None:
    """Creates `folder` for the account. Folders that exist keep their owner and mode."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    if missing:
        _require_access(account, missing[-1].parent, fix, "-x")
        for path in reversed(missing):
            path.mkdir()
            path.chmod(0o755)
        os.chown(folder, account["user"], account["group"], follow_symlinks=False)


def _require_access(account: dict[str, Any], folder: Path, fix: str, test: str = "-w") -> None:
    if subprocess.run(["test", test, folder], **account).returncode:
        raise EsfusionError(f"as root, the engine runs as the user nobody, who cannot use {folder}. {fix}")


@dataclass
class EngineProcess:
    """A running engine."""

    recipe: Distribution
    process: "subprocess.Popen[bytes]"  # The supervisor, which ends when the engine does.
    log: IO[bytes]  # Held open, so that it can be read after the supervisor has removed it.
    url: str = ""

    def wait(self) -> NoReturn:
        """Blocks while the engine runs, and raises if it stops."""
        raise self.failure(f"stopped with status {self.process.wait()}")

    def lacked_a_library(self) -> bool:
        return bool(_LACKS_LIBRARY.search(self._log_text()))

    def _log_text(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace")

    def failure(self, what: str) -> EsfusionError:
        if self.lacked_a_library():
            return EsfusionError(f"{self.recipe.title} {what}. {_USE_LUCENE}")
        lines = self._log_text().splitlines()
        # Stack frames would push the cause out of view.
        tail = [line for line in lines if line.strip() and not line.startswith(("\tat ", "\t..."))]
        shown = "\n".join(f"  {line[:400]}" for line in tail[-LOG_TAIL_LINES:])
        return EsfusionError(f"{self.recipe.title} {what}. Its log ends:\n{shown}")


@contextmanager
def run_engine(
    name: str, port: int | None = None, data: Folder | None = None, settings: Settings = None, files: Files = None
) -> Iterator[str]:
    """Yields the URL of a new engine, which stops when the block or this process ends.

    Without `port` it takes a free one. With `data` its indices are kept in `data/name`, and without it they
    are deleted. `settings` are the engine's own, as given to `-E`. `files` go into its config folder, which is the
    only place where it may read certificates and users.
    """
    with start_engine(name, port, data, settings, files) as engine:
        try:
            yield engine.url
        except Exception as error:  # The caller sees only a broken connection, and has no log to read.
            if engine.lacked_a_library():
                error.add_note(f"{engine.recipe.title} stopped. {_USE_LUCENE}")
            raise


@contextmanager
def start_engine(
    name: str, port: int | None = None, data: Folder | None = None, settings: Settings = None, files: Files = None
) -> Iterator[EngineProcess]:
    """`run_engine`, for a caller that also wants the engine's log or to wait on it."""
    if name not in ENGINES:
        raise EsfusionError(f"unknown engine {name!r}; {choices(name, ENGINES)}")
    if os.name != "posix":
        raise EsfusionError("local engines do not run on Windows: use WSL, or a cluster of your own")
    recipe = ENGINES[name]
    if port:
        _require_free(port)
    installed = install(recipe)
    with ExitStack() as stack:
        try:
            folder = Path(tempfile.mkdtemp(prefix="esfusion-engine-"))
            # From here on the supervisor owns the folder, and removes it whatever becomes of this process.
            engine = stack.enter_context(_supervised(recipe, folder))
            # A folder for each engine: one version would upgrade or reject another's files.
            space = prepare(folder, installed, None if data is None else Path(data).absolute() / name, files)
        except OSError as error:
            raise EsfusionError(f"could not set up the folders of {recipe.title}: {error}") from error
        _launch(engine, space, {**_settings(recipe, space, port), **(settings or {})})
        has_tls = str((settings or {}).get("xpack.security.http.ssl.enabled")).lower() == "true"
        engine.url = _wait_until_ready(engine, space, "https" if has_tls else "http")
        yield engine


def _require_free(port: int) -> None:
    """Fails now, not after a download and half a start."""
    try:
        socket.create_server((HOST, port)).close()
    except (OSError, OverflowError) as error:
        reason = os.strerror(error.errno or 0) if isinstance(error, OSError) else "Ports run from 1 to 65535"
        raise EsfusionError(f"cannot listen on {HOST}:{port}: {reason}. Choose another port") from error


def _settings(recipe: Distribution, space: Workspace, port: int | None) -> dict[str, object]:
    return {
        "cluster.name": "esfusion-local",
        "node.name": "local",
        "discovery.type": "single-node",  # It neither looks for other nodes nor lets them join.
        "network.host": HOST,
        # The engine picks free ports itself and writes them down, so nothing can take one in between.
        "http.port": port or 0,
        "transport.port": 0,
        "node.portsfile": True,
        "path.data": space.data,
        "path.logs": space.work / "logs",
        # A nearly full disk would turn the indices read-only.
        "cluster.routing.allocation.disk.threshold_enabled": False,
        **({} if recipe.is_opensearch else {"xpack.security.enabled": False}),
    }


@contextmanager
def _supervised(recipe: Distribution, folder: Path) -> Iterator[EngineProcess]:
    with (folder / "engine.log").open("a+b") as log:
        # In its own session, a terminal's Ctrl-C or a kill of our process group cannot stop it half-way.
        process = subprocess.Popen(
            [sys.executable, "-I", supervisor.__file__, folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        assert process.stdin
        try:
            yield EngineProcess(recipe, process, log)
        finally:
            process.stdin.close()
            process.terminate()  # A fork of this process may still hold the pipe open.
            process.wait()
            shutil.rmtree(folder, ignore_errors=True)  # If the signal came before the supervisor was up.


def _launch(engine: EngineProcess, space: Workspace, settings: Mapping[str, object]) -> None:
    command, environment = engine.recipe.launch(space.install, space.work)
    command += [f"-E{key}={json.dumps(v) if isinstance(v, bool) else v}" for key, v in settings.items()]
    order = {"args": command, "env": environment, "cwd": str(space.work), **space.account}
    assert engine.process.stdin
    engine.process.stdin.write(json.dumps(order).encode() + b"\n")


def _wait_until_ready(engine: EngineProcess, space: Workspace, scheme: str) -> str:
    deadline = time.monotonic() + START_SECONDS
    ports = space.work / "logs/http.ports"
    # The engine is our own and is sent no secret, so its certificate does not matter here.
    http = urllib3.PoolManager(retries=False, timeout=40, cert_reqs="CERT_NONE")
    with http, warnings.catch_warnings(action="ignore", category=urllib3.exceptions.InsecureRequestWarning):
        while engine.process.poll() is None:
            if time.monotonic() > deadline:
                raise engine.failure(f"was not ready after {START_SECONDS} s")
            with suppress(FileNotFoundError, urllib3.exceptions.HTTPError):
                url = f"{scheme}://{ports.read_text().split()[0]}"
                # Yellow: kept indices can be searched.
                health = http.request("GET", f"{url}/_cluster/health?wait_for_status=yellow&timeout=30s")
                # 401: `settings` turned security on. 408: an index stays red, which the user may mend.
                if health.status in (200, 401, 408):
                    return url
            time.sleep(0.05)
    raise engine.failure(f"failed to start, with status {engine.process.returncode}")
