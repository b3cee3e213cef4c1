"""Django's search libraries, with nothing changed but the URL."""

import re
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from benchmarks.proxy import running_proxy
from esfusion.cli import main
from tests.applications.applications import HERE, check_application, own_indices, with_django_libraries


@pytest.mark.parametrize(
    ("library", "searched", "loosen", "embedded"),
    [
        ("wagtail", "{}-wagtailcore_page", False, ["title", "pages_productpage__about"]),
        ("haystack", "{}", True, ["text"]),
        ("opensearch-dsl", "{}", False, ["name", "about"]),
    ],
    ids=["wagtail", "haystack", "opensearch-dsl"],
)
def test_a_site_gains_hybrid_search_and_keeps_its_look_ups(engines, tmp_path, library, searched, loosen, embedded):
    command = [sys.executable, "-S", HERE / "django_site/main.py", library]
    rule = check_application(command, engines("opensearch"), tmp_path, searched, loosen, env=with_django_libraries())
    assert rule.get("embed_fields", rule["text_fields"]) == embedded


# Each of these asserts that a search finds nothing by meaning, such as The Fellowship of the Ring for "hobbit".
FIND_MORE = {
    "test_filter_on_related_fields_one_to_many",
    "test_filter_on_related_fields_one_to_one",
    "test_search_on_related_fields_reverse_one_to_one",
}


@pytest.mark.thorough
def test_wagtails_own_backend_tests_pass_through_the_proxy(engines, tmp_path):
    # `modelsearch` ships these tests without their data, most of which Wagtail shipped until it split them off.
    subprocess.run([sys.executable, "-m", "pip", "download", "--no-deps", "-d", tmp_path, "wagtail==7.1"], check=True)
    fixture = ZipFile(next(tmp_path.glob("*.whl"))).extract("wagtail/test/search/fixtures/search.json", tmp_path)
    url, config = engines("opensearch"), str(tmp_path / "config.yaml")

    def failures(url):
        places = {"SEARCH_URL": url, "SEARCH_PREFIX": f"{name}-", "SEARCH_FIXTURES": str(Path(fixture).parent)}
        command = [sys.executable, "-S", "-m", "django", "test", "modelsearch.tests.test_opensearch3_backend"]
        environment = with_django_libraries() | places | {"DJANGO_SETTINGS_MODULE": "wagtail_suite"}
        said = subprocess.run(command, cwd=HERE / "django_site", env=environment, capture_output=True, text=True).stderr
        assert int(re.search(r"Ran (\d+) tests", said)[1]) > 100
        return set(re.findall(r"(?m)^(?:FAIL|ERROR): (\w+)", said))

    with own_indices(url) as name:
        without = failures(url)
        assert main(["init", "--url", url, "--index", f"{name}-*", "--config", config]) == 0
        assert main(["embed", "--config", config]) == 0
        with running_proxy("--config", config) as proxy:
            assert failures(proxy.url) - without <= FIND_MORE
            assert proxy.metric("outcomes_total", outcome="fused") > 50
