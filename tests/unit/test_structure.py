"""Rules of the repository's shape that no linter holds."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENGINES = {"elasticsearch", "opensearch"}
# The dialects, the syntaxes, and the commands that set up an engine or an index.
MAY_TEST_THE_ENGINES_KIND = ("engines/", "request/", "local/", "corpus/load.py", "cli/commands/engine.py")


def names_an_engine(node):
    """Tells whether an expression holds a dialect's class or an engine's name. `official.OpenSearch` is a client."""
    names = [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
    texts = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    return any(word.lower() in ENGINES for word in (*names, *texts))


def is_test_of_kind(node):
    if isinstance(node, ast.Attribute):
        return node.attr in ("is_opensearch", "is_elasticsearch")
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "isinstance":
        return names_an_engine(node.args[1])
    if isinstance(node, ast.Compare):  # a call such as `job.version_of(OpenSearch)` gives a version, not a kind
        return any(names_an_engine(side) for side in (node.left, *node.comparators) if not isinstance(side, ast.Call))
    return False


def lines_that_test_the_kind(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if is_test_of_kind(node)]


@pytest.mark.parametrize(
    "source",
    [
        "engine.is_opensearch",
        "isinstance(engine, OpenSearch)",
        "type(engine) is Elasticsearch",
        "engine.name == 'OpenSearch'",
        "engine.name.lower() in ('opensearch',)",
    ],
)
def test_each_way_to_test_the_engines_kind_is_seen(source):
    assert lines_that_test_the_kind(source) == [1]


def test_other_code_asks_the_dialect():
    package = ROOT / "esfusion"
    found = [
        f"{name}:{line}"
        for path in package.rglob("*.py")
        if not (name := path.relative_to(package).as_posix()).startswith(MAY_TEST_THE_ENGINES_KIND)
        for line in lines_that_test_the_kind(path.read_text())
    ]
    assert found == []
