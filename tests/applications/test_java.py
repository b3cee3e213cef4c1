"""Java's search libraries, with nothing changed but the URL."""

import os
import shutil
import subprocess

import pytest

from tests.applications.applications import HERE, check_application
from tests.engines import unavailable

pytestmark = pytest.mark.thorough


def built(name, folder):
    """Builds a copy of an application in the folder, and returns the command that starts it."""
    if not (shutil.which("mvn") and shutil.which("java")):
        unavailable("install Maven and Java 17 or later to build the Java applications")
    project = shutil.copytree(HERE / "java" / name, folder / name, ignore=shutil.ignore_patterns("target"))
    subprocess.run(
        ["mvn", "--batch-mode", "--quiet", "compile", "dependency:copy-dependencies"], cwd=project, check=True
    )
    path = os.pathsep.join(str(project / "target" / part) for part in ("classes", "dependency/*"))
    return ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-classpath", path, "shop.Shop"]


def test_spring_data_gains_hybrid_search_and_keeps_its_look_ups(engines, tmp_path):
    rule = check_application(built("spring-data", tmp_path), engines("opensearch"), tmp_path)
    assert set(rule.get("embed_fields", rule["text_fields"])) == {"name", "about"}


def test_hibernate_search_gains_hybrid_search_and_keeps_its_look_ups(engines, tmp_path):
    rule = check_application(built("hibernate-search", tmp_path), engines("opensearch"), tmp_path, searched="{}-read")
    assert set(rule.get("embed_fields", rule["text_fields"])) == {"name", "about"}
