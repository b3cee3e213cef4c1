"""The oldest and the newest official clients that esfusion supports. `make clients` installs each set in a folder.

Two versions of a library cannot share a process, so the tests that depend on the client run again in a child.
"""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.engines import unavailable, url_variable
from tests.tap import tapping

ROOT = Path(__file__).parents[2]
FOLDER = Path(os.environ.get("ESFUSION_TEST_CLIENTS") or Path(sys.prefix, "clients"))
REPEATED = [
    "tests/contract/test_clients.py",
    "tests/contract/test_profiles.py",
    "tests/contract/test_search.py",
    "tests/contract/test_proxy.py::test_either_official_client_works_on_either_engine",
    "tests/faults/test_upstream.py::test_a_clients_timeout_covers_all_trips",
]


@pytest.fixture(params=["oldest", "newest"])
def clients(request):
    folder = FOLDER / request.param
    if not folder.is_dir():
        unavailable(f"{folder} is missing: run `make clients`")
    return folder


def speak_as_version_8(seen):
    """The local Elasticsearch is 8.19, which refuses the media types of a 9.x client."""
    for name in {"accept", "content-type"} & seen.headers.keys():
        seen.headers[name] = seen.headers[name].replace("compatible-with=9", "compatible-with=8")


@pytest.mark.parametrize("engine", ["elasticsearch", "opensearch"], indirect=True)
@pytest.mark.thorough
def test_the_clients_pass_their_tests(clients, engine, tmp_path):
    chosen = "(not proxy or official_client)"
    if clients.name == "oldest":
        chosen += " and not numpy"  # their own serializers fail on NumPy 2
    options = ["--thorough", f"--only-engine={engine.name}", "-k", chosen, f"--basetemp={tmp_path}"]
    with tapping(engine.url) as relay:
        relay.before = speak_as_version_8
        url = engine.url if engine.is_opensearch else relay.url
        env = os.environ | {"PYTHONPATH": str(clients), url_variable(engine.name): url}
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options, *REPEATED]
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    if not engine.is_opensearch:
        agent = f"elasticsearch-py/{version_in(clients, 'elasticsearch')}"
        assert any(agent in seen.headers.get("user-agent", "") for seen in relay.seen)


def version_in(folder, name):
    (found,) = distributions(name=name, path=[str(folder)])
    return Version(found.version)


@pytest.mark.parametrize("extra", ["elasticsearch", "opensearch"])
def test_they_are_the_ends_of_the_range_that_the_package_claims(clients, extra):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (claimed,) = map(Requirement, extras[extra])
    bounds = {bound.operator: Version(bound.version) for bound in claimed.specifier}
    tested = version_in(clients, claimed.name)
    if clients.name == "oldest":
        assert tested == bounds[">="]
    else:
        assert tested.major == bounds["<"].major - 1
