import re
import shlex
import tomllib
from pathlib import Path

import pytest

from esfusion.cli import COMMANDS, main, parser_for


def printed_by(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(words)
    return capsys.readouterr().out


def test_the_version_is_the_packages(capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert printed_by(["--version"], capsys) == f"esfusion {project['version']}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_has_an_example_on_one_line_that_parses(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    example = re.search(r"example:\n  esfusion (.*)\n\n", printed_by([name, "--help"], capsys))[1]
    assert parser_for(name).parse_args(shlex.split(example)).run.__module__ == f"esfusion.cli.commands.{name}"
