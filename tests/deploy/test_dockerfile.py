import re
import tomllib

import pytest

from tests.deploy.files import DOCKERFILE, ROOT, instructions, planted, proxy_pod
from tests.deploy.tools import Refused, run, tool


def hadolint(text):
    return run(tool("hadolint"), "--no-color", "--failure-threshold", "style", "-", input=text)


def test_hadolint_finds_nothing():
    assert hadolint(DOCKERFILE.read_text()) == ""


@pytest.mark.parametrize(
    ("right", "wrong", "rule"),
    [
        ("USER 10001:10001", "USER root", "DL3002"),
        ('ENTRYPOINT ["esfusion", "serve",', "ENTRYPOINT esfusion serve", "DL3025"),
        ("--from=build", "--from=built", "DL3022"),
    ],
)
def test_hadolint_finds_a_planted_mistake(right, wrong, rule):
    with pytest.raises(Refused, match=rule):
        hadolint(planted(DOCKERFILE, right, wrong))


def test_the_user_is_a_number_other_than_roots():
    assert re.fullmatch(r"[1-9]\d*:[1-9]\d*", instructions("USER")[-1])


def test_the_build_is_sent_what_it_copies_and_nothing_else():
    copied = {source for line in instructions("COPY") if "--from" not in line for source in line.split()[:-1]}
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied
    assert all((ROOT / source).exists() for source in copied)


@pytest.mark.parametrize("name", ["service", "sidecar"])
def test_the_manifests_name_this_versions_image(name):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert proxy_pod(name)[1]["image"] == f"esfusion:{version}"
