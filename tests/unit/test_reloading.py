from dataclasses import replace

import pytest

from esfusion.errors import EsfusionError
from esfusion.proxy import server as reloading
from esfusion.proxy.server import ConfigFile, check_reload

SECTIONS = [
    "upstream: https://node.example:9243\n",
    "upstream_tls:\n  ca: ca.pem\n  cert: proxy.pem\n",
    "sigv4:\n  region: eu-west-1\n  service: aoss\n",
    "tls:\n  cert: own.pem\n  client_ca: callers.pem\n",
    "users:\n  shop: ${THE_PASSWORD_OF_THE_SHOP}\n",
    "playground: false\n",
]
WHOLE = "".join(SECTIONS)


@pytest.fixture
def reload(tmp_path, monkeypatch):
    """reload(before, after) gives both configs, or raises as the proxy would. The files that they name are not read."""
    monkeypatch.setenv("THE_PASSWORD_OF_THE_SHOP", "a-long-enough-password")
    monkeypatch.setattr(reloading, "Traffic", lambda config: None)
    path = tmp_path / "config.yaml"

    def reload(before, after, **options):
        file = ConfigFile(path)
        path.write_text(before)
        running = replace(file.load(), **options)
        path.write_text(after)
        check_reload(running, new := replace(file.load(), **options))
        return running, new

    return reload


@pytest.mark.parametrize("last", SECTIONS, ids=lambda section: section.partition(":")[0])
def test_a_file_is_refused_wherever_it_is_cut(reload, last):
    whole = WHOLE.replace(last, "") + last
    for length in range(len(whole) - 1):
        with pytest.raises(EsfusionError):
            reload(whole, whole[:length])
    running, new = reload(whole, whole[:-1])
    assert running == new


@pytest.mark.parametrize("line", WHOLE.splitlines(keepends=True))
def test_no_line_can_be_left_out(reload, line):
    with pytest.raises(EsfusionError):
        reload(WHOLE, WHOLE.replace(line, ""))


def test_a_new_variable_that_is_cut_off_does_not_become_the_password(reload):
    with pytest.raises(EsfusionError, match="seems cut off"):
        reload("users:\n  shop: an-earlier-password\n", "users:\n  shop: ${THE_PASSWORD_OF")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (WHOLE, WHOLE.replace("node.example", "other.example").replace("aoss", "es").replace("false", "true")),
        (WHOLE, WHOLE.replace("ca: ca.pem", "verify: false").replace("shop:", "till:")),
        ("upstream_tls: {verify: false}\nplayground: true\nforward_only: true\n", "version: 1"),
        ("upstream: http://127.0.0.1:9200\n", "access_log: true"),
        ("", ""),
    ],
)
def test_what_a_file_says_outright_or_makes_safer_is_taken(reload, before, after):
    running, new = reload(before, after)
    assert (running == new) == (before == after)


def test_an_upstream_from_the_command_line_needs_none_in_the_file(reload):
    _, new = reload("upstream: http://a.example\n", "access_log: true\n", upstream=("http://b.example",))
    assert new.access_log
