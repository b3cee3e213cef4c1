"""Runs `esfusion doctor`, and reads what it prints."""

import re
from dataclasses import dataclass

from esfusion.cli import main
from tests.security.secured import write_config


@dataclass
class Diagnosis:
    status: int
    lines: list
    text: str

    def subjects(self, level):
        return [subject for found, subject, _ in self.lines if found == level]

    def says(self, level, subject, *words):
        return any(line[:2] == (level, subject) and all(word in line[2] for word in words) for line in self.lines)


def diagnose(folder, capsys, config, *arguments):
    status = main(["doctor", "--config", str(write_config(folder, config)), *arguments])
    out, err = capsys.readouterr()
    lines = [re.fullmatch(r"(ok|warn|fail) +(.+?): (.+)", line).groups() for line in out.splitlines()]
    assert status == 2 or (status, err) == (any(level == "fail" for level, *_ in lines), "")
    return Diagnosis(status, lines, out + err)
