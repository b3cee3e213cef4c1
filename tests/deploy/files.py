"""Reads the files in deploy/."""

import json
import re
from pathlib import Path

import yaml

from tests.deploy.tools import run, tool

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
DOCKERFILE = DEPLOY / "Dockerfile"


def planted(path, right, wrong):
    """A file's text with a mistake in it."""
    text = path.read_text()
    assert right in text
    return text.replace(right, wrong, 1)


def instructions(name):
    """The arguments of each of the Dockerfile's instructions of this name."""
    return re.findall(rf"^{name} (.*)", DOCKERFILE.read_text(), re.MULTILINE)


def compose(path, password="Any-password-1"):
    """A Compose file as Docker Compose understands it."""
    command = [tool("docker-compose"), "--env-file", "/dev/null", "-f", path, "config", "--format", "json"]
    return json.loads(run(*command, env={"ENGINE_PASSWORD": password}))


def manifest(name):
    """A Kubernetes file's objects, by kind."""
    return {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text())}


def proxy_pod(name):
    """The pod's spec, and the proxy's container in it."""
    pod = manifest(name)["Deployment"]["spec"]["template"]["spec"]
    return pod, next(each for each in pod["containers"] + pod.get("initContainers", []) if each["name"] == "esfusion")
