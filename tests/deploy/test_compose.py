import shutil
from base64 import b64decode

import pytest

from esfusion.local.install import ENGINES
from tests.deploy.files import DEPLOY, DOCKERFILE, compose, planted
from tests.deploy.tools import Refused, run
from tests.tap import tapping


@pytest.fixture(scope="module", params=["elasticsearch", "opensearch"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def services(name):
    return compose(DEPLOY / f"compose/{name}.yaml")["services"]


def test_the_proxy_is_built_here_and_waits_for_a_tested_engine(name, services):
    proxy = services["esfusion"]
    assert f"{proxy['build']['context']}/{proxy['build']['dockerfile']}" == str(DOCKERFILE)
    assert proxy["environment"]["ESFUSION_UPSTREAM"] == f"http://{name}:9200"
    assert proxy["depends_on"][name]["condition"] == "service_healthy"
    assert services[name]["image"].endswith(f"{name}:{ENGINES[name].version}")


def test_only_the_proxy_is_published_and_only_on_loopback(services):
    ports = [(key, port.get("host_ip"), port["target"]) for key in services for port in services[key].get("ports", [])]
    assert ports == [("esfusion", "127.0.0.1", 9201)]


def test_there_is_no_default_password(name):
    with pytest.raises(Refused, match="ENGINE_PASSWORD is missing a value"):
        compose(DEPLOY / f"compose/{name}.yaml", password="")


def test_the_engines_health_check_signs_in_with_the_password_as_it_is(name, services, engines):
    password = 'a "b" $c `d`'
    variable = next(key for key in services[name]["environment"] if "PASSWORD" in key)
    _, script = services[name]["healthcheck"]["test"]
    with tapping(engines(name)) as tap:
        script = script.replace("$$", "$").replace("http://127.0.0.1:9200", tap.url)
        check = ["env", f"{variable}={password}", "sh", "-c", script]
        assert "cluster_name" in run(*check)
        assert b64decode(tap.seen[0].headers["authorization"].split()[1]).decode().endswith(f":{password}")
        tap.before = lambda seen: (401, {})
        with pytest.raises(Refused, match="401"):
            run(*check)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("healthcheck:", "health_check:", "health_check"),
        ("data:/usr", "dta:/usr", "undefined volume"),
        ("start_period: 3m", "start_period: soon", "soon"),
    ],
)
def test_compose_finds_a_planted_mistake(name, tmp_path, right, wrong, complaint):
    path = shutil.copytree(DEPLOY / "compose", tmp_path / "compose") / f"{name}.yaml"
    path.write_text(planted(path, right, wrong))
    with pytest.raises(Refused, match=complaint):
        compose(path)
