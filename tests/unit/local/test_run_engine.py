"""The life of an engine's process, with a shell script for the engine."""

import errno
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from esfusion.errors import EsfusionError
from esfusion.local.engine import run_engine, start_engine

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root hands the engine to another user")


class Healthy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200)
        self.end_headers()


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts the script in a private cache, as Elasticsearch. Like the real one, it has a child process."""
    home = tmp_path / "engines/elasticsearch-8.19.21/home"
    for name in ("bin", "config"):
        (home / name).mkdir(parents=True)
    tmp_path.chmod(0o700)
    script = home / "bin/elasticsearch"
    with HTTPServer(("127.0.0.1", 0), Healthy) as server, tempfile.TemporaryDirectory() as shared:
        script.write_text(
            "#!/bin/sh\n"
            "sleep 600 & echo $! > child\n"
            'id -u > user; printf "%s\\n" "$@" > arguments\n'
            f"echo 127.0.0.1:{server.server_port} > ports; mv ports logs/http.ports\n"
            "wait\n"
        )
        temp = Path(shared, "temp")
        temp.mkdir()
        for path in (temp.parent, temp, *tmp_path.rglob("*")):
            path.chmod(0o755)
        monkeypatch.setenv("ESFUSION_CACHE_DIR", str(tmp_path))
        monkeypatch.setenv("TMPDIR", str(temp))
        monkeypatch.setattr(tempfile, "tempdir", None)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield SimpleNamespace(
            script=script,
            temp=temp,
            data=temp.parent / "kept/here",
            url=f"http://127.0.0.1:{server.server_port}",
            wrote=lambda name: next(temp.glob(f"*/work/{name}")).read_text().split(),
        )
        server.shutdown()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def ended(pid):
    try:
        return "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_leaving_the_block_ends_every_process_and_removes_the_data(stand_in):
    with run_engine("elasticsearch") as url:
        assert url == stand_in.url
        [child] = stand_in.wrote("child")
    assert eventually(lambda: ended(child))
    assert list(stand_in.temp.iterdir()) == []


def test_an_engine_outlives_the_thread_that_started_it(stand_in):
    block, started = start_engine("elasticsearch"), []
    thread = threading.Thread(target=lambda: started.append(block.__enter__()))
    thread.start()
    thread.join()
    try:
        with pytest.raises(subprocess.TimeoutExpired):
            started[0].process.wait(0.3)
    finally:
        block.__exit__(None, None, None)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_the_engine_ends_with_the_command(stand_in, number, status):
    main = "import sys, esfusion.cli; sys.exit(esfusion.cli.main())"
    command = [sys.executable, "-c", main, "engine", "elasticsearch", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            said = "".join(process.stdout.readline() for _ in range(6))
            [child] = stand_in.wrote("child")
        finally:
            process.send_signal(number)
            process.communicate()
    assert process.returncode == status
    assert f"ready at {stand_in.url}" in said
    assert "deleted on exit" in said
    assert "8.x Python client" in said
    assert eventually(lambda: ended(child))
    assert eventually(lambda: not any(stand_in.temp.iterdir()))


def test_settings_reach_the_engine_and_replace_the_defaults(stand_in):
    with run_engine("elasticsearch", settings={"xpack.security.enabled": True, "node.attr.rack": 7}):
        arguments = stand_in.wrote("arguments")
    assert {"-Expack.security.enabled=true", "-Enode.attr.rack=7", "-Enetwork.host=127.0.0.1"} <= {*arguments}
    assert "-Expack.security.enabled=false" not in arguments


def test_a_failed_start_shows_the_cause_from_the_log(stand_in):
    frames = "for n in $(seq 50); do printf '\\tat frame\\n'; done"
    stand_in.script.write_text(f"#!/bin/sh\necho unknown setting >&2\n{frames}\nexit 3\n")
    with pytest.raises(EsfusionError, match=r"status 3\. Its log ends:\n  unknown setting$"):
        run_engine("elasticsearch").__enter__()
    assert list(stand_in.temp.iterdir()) == []


def test_an_engine_that_dies_later_is_reported(stand_in):
    with start_engine("elasticsearch") as engine:
        os.kill(int(stand_in.wrote("child")[0]), signal.SIGKILL)
        with pytest.raises(EsfusionError, match="stopped with status"):
            engine.wait()


# As OpenSearch 2.19.1 logs it, on the first write to a `knn_vector` field that does not name `lucene`.
NO_FAISS = "java.lang.UnsatisfiedLinkError: no opensearchknn_faiss_avx2 in java.library.path: /usr/lib"


def test_an_engine_that_dies_for_lack_of_faiss_says_what_to_map(stand_in):
    stand_in.script.write_text(stand_in.script.read_text() + f"echo '{NO_FAISS}'; exit 1\n")
    with start_engine("elasticsearch") as engine:
        os.kill(int(stand_in.wrote("child")[0]), signal.SIGKILL)
        with pytest.raises(EsfusionError, match=r'status 1\. A vector field uses the faiss .*"engine": "lucene"'):
            engine.wait()


def test_a_caller_whose_connection_broke_is_told_of_faiss_too(stand_in):
    stand_in.script.write_text(stand_in.script.read_text().replace("sleep", f"echo '{NO_FAISS}'; sleep"))
    with pytest.raises(ConnectionError, match='"engine": "lucene"'), run_engine("elasticsearch"):
        raise ConnectionError


def test_a_busy_port_is_named(stand_in):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with pytest.raises(EsfusionError, match=f"{port}: Address already in use"):
            run_engine("elasticsearch", port=port).__enter__()


def test_an_impossible_port_is_refused(stand_in):
    with pytest.raises(EsfusionError, match="from 1 to 65535"):
        run_engine("elasticsearch", port=70000).__enter__()


def test_an_unknown_engine_suggests_the_nearest():
    with pytest.raises(EsfusionError, match="did you mean opensearch-3"):
        run_engine("opensearch3").__enter__()


@as_root
def test_root_runs_the_engine_as_nobody_and_loosens_no_folder(stand_in, tmp_path):
    with run_engine("elasticsearch", data=stand_in.data):
        [user] = stand_in.wrote("user")
    assert (stand_in.data / "elasticsearch").stat().st_uid == int(user) != 0
    assert stand_in.data.stat().st_uid == 0
    assert tmp_path.stat().st_mode & 0o777 == 0o700


@as_root
def test_root_is_told_when_nobody_cannot_reach_the_data(stand_in, tmp_path):
    with pytest.raises(EsfusionError, match="nobody, who cannot use"):
        run_engine("elasticsearch", data=tmp_path / "data").__enter__()
    assert not (tmp_path / "data").exists()
    assert list(stand_in.temp.iterdir()) == []


@as_root
def test_root_can_run_from_a_cache_on_another_file_system(stand_in, monkeypatch):
    def link(source, target):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", link)
    with run_engine("elasticsearch") as url:
        assert url == stand_in.url
