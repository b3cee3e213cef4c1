"""Django's search libraries, with nothing changed but the URL."""

import sys

import pytest

from tests.applications.applications import HERE, check_application, with_django_libraries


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
