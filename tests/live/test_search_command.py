import uuid

import pytest

from esfusion.cli import main
from esfusion.clients.cluster import Cluster

LONG_ID = "https://example.org/help/articles/how-long-an-order-takes-to-arrive"
TABLE = f"""ID;Title;Text
007;Refunds;We return your money within 14 days.
008;Error E4012;[/red] \x1b[2J :smile: The printer is out of paper.
{LONG_ID};Delivery;Parcels arrive within three working days.
"""

pytestmark = pytest.mark.usually_on("opensearch", "elasticsearch")


@pytest.fixture(scope="module")
def loaded():
    indices = {}
    yield indices
    for url, index in indices.items():
        Cluster(url).call("DELETE", f"/{index}")


@pytest.fixture
def search(engine, loaded, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    if engine.url not in loaded:
        index, path = f"load-{uuid.uuid4().hex[:8]}", tmp_path / "help.csv"
        path.write_text(TABLE)
        words = ["--url", engine.url, "--index", index, "--embedder", "Xenova/all-MiniLM-L6-v2"]
        assert main(["load", str(path), *words]) == 0
        loaded[engine.url] = index
        capsys.readouterr()

    def search(text, *options):
        status = main(["search", text, "--url", engine.url, "--index", loaded[engine.url], *options])
        return status, "".join(capsys.readouterr())

    return search


def test_each_leg_is_shown_beside_the_fused_list_in_80_columns(search):
    status, out = search("refunds", "--size", "1")
    heading, first = out.splitlines()[:2]
    assert status == 0
    assert heading.split() == ["Lexical", "Vector", "Fused", "(auto)"]
    assert first.split()[1::2] == ["007", "007", "007"]
    assert max(map(len, out.splitlines())) <= 80


def test_a_paraphrase_is_found_and_a_long_id_stays_whole_when_piped(search):
    _, out = search("shipping time", "--size", "1", "--profile", "rrf")
    assert out.splitlines()[1].split() == ["1", LONG_ID, LONG_ID]
    assert "No document holds the query's words" in out


def test_text_is_not_read_as_markup_or_terminal_codes(search):
    _, out = search("E4012")
    assert r"Error E4012 [/red] \x1b[2J :smile: The printer" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(("options", "cause"), [(["--profile", "atuo"], "atuo"), (["--index", "load-no"], "load-no")])
def test_a_mistake_is_named(search, options, cause):
    status, out = search("refunds", *options)
    assert status == 2
    assert cause in out
