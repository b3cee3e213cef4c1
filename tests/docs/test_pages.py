"""Every example in README.md and docs/ runs, and every link leads somewhere.

| A block of            | Is                                                                                    |
| --------------------- | ------------------------------------------------------------------------------------- |
| `sh`, `console`       | Run. It must exit with 0, or with `status=N`. Output under a `$` line is compared     |
| `python`, `diff`      | Executed, with the names that the page's earlier blocks made                          |
| `yaml`                | Loaded as a config, and kept as config.yaml. Its PEM files and `${NAME}`s are made up |
| `json`                | Sent through the proxy as a search of `docs`, or of `index=NAME`. It must find hits   |
| `text`, `json output` | Compared with what the example before it gave. `varies` masks the figures             |
| any, `title=FILE`     | Saved as that file                                                                    |

Such marks follow the language on the fence's line. What a page takes for granted is made in set_ups.py.
"""

import argparse
import re
import runpy
import shlex
import sys
import tomllib
from urllib.parse import unquote, urlsplit

import pytest

from esfusion.config.file import load_config
from tests.docs import set_ups
from tests.docs.pages import NOT_RUN, PAGES, ROOT, Example, examples, holds, shows, tokens
from tests.docs.reader import Reader

EXAMPLES = [example for page in PAGES.values() for example in examples(page)]


@pytest.fixture
def reader(engines, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Reader(engines, monkeypatch) as reader:
        yield reader


@pytest.mark.parametrize("name", PAGES)
def test_a_reader_can_follow_the_page(name, reader):
    getattr(set_ups, name.removesuffix(".md").replace("-", "_").lower(), set_ups.usual)(reader)
    reader.follow(examples(PAGES[name]))


@pytest.mark.usually_on("elasticsearch")
def test_the_steps_from_an_index_without_vectors_work_on_each_engine(engine, reader):
    reader.use(engine.name)
    steps = list(examples(PAGES["vectors.md"]))
    reader.follow(steps[: next(place for place, step in enumerate(steps) if "passages:" in step.text)])


def test_every_block_is_run_or_has_a_reason_not_to_be():
    assert [example.where for example in EXAMPLES if not (example.kind or example.is_excused)] == []
    assert [start for start in NOT_RUN if not any(re.match(start, example.text) for example in EXAMPLES)] == []


def test_a_file_that_a_page_shows_is_used_by_a_later_example():
    for page in PAGES.values():
        later = ""
        for example in reversed(list(examples(page))):
            assert example.kind != "file" or example.marks["title"] in later, example.where
            later += example.text


@pytest.mark.parametrize(
    ("language", "text", "shown"),
    [
        ("sh", "esfusion search fox --url http://127.0.0.1:9200 --index help", None),
        ("sh", "curl http://127.0.0.1:9200/help/_search", None),
        ("console", "echo 1", "2"),
        ("yaml", "profile: auto", None),
        ("python", "assert False", None),
        ("text", "Output of nothing", None),
    ],
)
def test_a_wrong_example_fails(reader, language, text, shown):
    reader.use("opensearch")
    with pytest.raises(Exception, match="in the example at here"):
        reader.follow([Example("here", language, {}, text, shown)])


def test_a_config_gets_the_files_and_variables_that_it_names(reader):
    reader.use("opensearch")
    text = "tls: {cert: proxy.pem, key: proxy-key.pem}\nusers: {ann: '${ANN}'}\nupstream_tls: {ca: ca.pem}\n"
    reader.follow([Example("here", "yaml", {}, text)])
    load_config("config.yaml").tls.context()


def test_output_may_differ_only_where_the_page_says_so():
    assert shows("a  1\n...\nLog: .../x", "a 1\nb\nc\nLog: /tmp/x\n")
    assert shows("a 1.5 <0.001\nc", "a -20 0.3\nb\nc", varies=True)
    assert not shows("a 1", "a 2")
    assert not shows("a", "a\nb")
    assert not shows("a 1 2", "a 1", varies=True)
    assert not shows("a 1", "b 1", varies=True)
    assert holds({"hits": [{"a": 1, "b": [2]}]}, {"b": [2]})
    assert not holds({"hits": [{"a": 1, "b": [2]}]}, {"b": [3]})


def test_the_extras_and_make_targets_that_the_pages_name_exist():
    text = "".join(page.read_text() for page in PAGES.values())
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name for names in re.findall(r'(?:"\.|`)\[([a-z,]+)\]', text) for name in names.split(",")} <= set(extras)
    targets = {example.text.split()[1] for example in EXAMPLES if example.text.startswith("make ")}
    assert targets <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def test_the_benchmarks_take_the_arguments_that_the_pages_give_them(monkeypatch):
    class Parsed(Exception):
        pass

    def parse_and_stop(parser):
        assert parser.parse_known_args()[1] == []
        raise Parsed

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    lines = [
        re.sub(r'make benchmark ARGS="(.*)"', r"python -m benchmarks.storefront \1", each.text) for each in EXAMPLES
    ]
    commands = [shlex.split(line, comments=True)[2:] for line in lines if line.startswith("python -m benchmarks.")]
    assert commands
    for words in commands:
        monkeypatch.setattr(sys, "argv", words)
        path = ROOT / words[0].replace(".", "/")
        with pytest.raises(Parsed):
            runpy.run_path(str(path / "__main__.py" if path.is_dir() else f"{path}.py"), run_name="__main__")


def anchors(page):
    """As GitHub makes them from headings."""
    found = tokens(page)
    titles = [found[place + 1].content for place, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_relative_link_and_anchor_resolves():
    broken = []
    for page in {*PAGES.values(), *ROOT.glob("*.md"), *ROOT.glob("deploy/**/*.md")}:
        for part in (part for token in tokens(page) for part in token.children or ()):
            link = urlsplit(part.attrs.get("href") or part.attrs.get("src") or "")
            target = page.parent / unquote(link.path) if link.path else page
            if not link.scheme and not (target.exists() and (not link.fragment or link.fragment in anchors(target))):
                broken.append(f"{page.name}: {link.geturl()}")
    assert broken == []
