import hashlib
import os
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from jgo.maven import PythonResolver

from esfusion.errors import EsfusionError, MissingExtra
from esfusion.local import download
from esfusion.local.install import Archive, Distribution, install


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """A tiny engine in place of both registries. `during` runs half-way through its install."""
    archive = tmp_path / "engine.zip"
    with zipfile.ZipFile(archive, "w") as zipped:
        script = zipfile.ZipInfo("elasticsearch-1.0/bin/elasticsearch")
        script.external_attr = 0o755 << 16
        zipped.writestr(script, "")
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    remote = SimpleNamespace(
        recipe=Distribution("Elasticsearch", "1.0", ("openjdk",), (Archive("test:engine:1.0", digest),)),
        archive=archive,
        engines=tmp_path / "cache/engines",
        fetches=0,
        during=lambda: None,
    )

    def fetch_packages(specs, prefix, cache):
        remote.fetches += 1
        (prefix / "lib/jvm").mkdir(parents=True)
        remote.during()
        (prefix / "lib/jvm/release").touch()

    monkeypatch.setenv("ESFUSION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "fetch_packages", fetch_packages)
    monkeypatch.setattr(PythonResolver, "download", lambda self, artifact: archive)
    return remote


def raising(error):
    def fail(*args, **keywords):
        raise error

    return fail


def left_in(folder):
    return {path.name for path in folder.iterdir()} - {"lock"}


def test_an_engine_is_fetched_once(remote):
    assert install(remote.recipe) == install(remote.recipe) == remote.engines / "elasticsearch-1.0"
    assert remote.fetches == 1


def test_an_install_is_readable_by_all_whatever_the_umask(remote):
    before = os.umask(0o077)
    try:
        folder = install(remote.recipe)
    finally:
        os.umask(before)
    paths = ("home", "home/bin/elasticsearch", "lib/jvm/release")
    assert [(folder / path).stat().st_mode & 0o777 for path in paths] == [0o755, 0o755, 0o644]


def test_an_interrupted_install_leaves_nothing_and_the_next_one_works(remote):
    remote.during = raising(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        install(remote.recipe)
    assert left_in(remote.engines) == set()
    remote.during = lambda: None
    assert (install(remote.recipe) / "lib/jvm/release").exists()


def test_what_a_killed_install_left_is_not_used(remote):
    (remote.engines / "partial/built/stale").mkdir(parents=True)
    assert left_in(install(remote.recipe)) == {"home", "lib"}
    assert left_in(remote.engines) == {"elasticsearch-1.0"}


def test_a_second_installer_waits_for_the_first(remote, monkeypatch):
    waiting = threading.Event()
    stderr = SimpleNamespace(write=lambda text: text.startswith("Waiting") and waiting.set())
    monkeypatch.setattr(sys, "stderr", stderr)
    remote.during = lambda: waiting.wait(30)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(install, [remote.recipe] * 2)
    assert waiting.is_set()
    assert first == second
    assert remote.fetches == 1


def test_an_archive_with_the_wrong_checksum_is_not_installed(remote):
    remote.archive.write_bytes(remote.archive.read_bytes()[:-1])
    with pytest.raises(EsfusionError, match=r"test:engine:1\.0 failed its checksum"):
        install(remote.recipe)
    assert left_in(remote.engines) == set()


def test_a_failed_download_names_what_was_wanted(remote, monkeypatch):
    monkeypatch.setattr(PythonResolver, "download", raising(ConnectionError("no route")))
    with pytest.raises(EsfusionError, match=r"could not download test:engine:1\.0 from Maven Central: no route"):
        install(remote.recipe)


def test_an_unusable_cache_names_the_setting(remote, monkeypatch):
    monkeypatch.setenv("ESFUSION_CACHE_DIR", str(remote.archive))
    with pytest.raises(EsfusionError, match="Set ESFUSION_CACHE_DIR"):
        install(remote.recipe)


def test_a_missing_package_names_the_extra(remote, monkeypatch):
    monkeypatch.setitem(sys.modules, "filelock", None)
    with pytest.raises(MissingExtra, match=r"\[engine\] extra"):
        install(remote.recipe)
