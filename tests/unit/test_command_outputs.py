"""No command writes over a file that it reads, or writes two outputs to one file."""

import os
from pathlib import Path

import pytest

from esfusion.cli import main

CONFIG = """
profiles: {learned: {fitted: "${MODEL_FILE:-model.json}"}}
experiments: {trial: {log: logs/trial.jsonl}}
upstream_tls: {ca: ca.pem}
embedders: {local: {model: ./encoder}}
"""
OTHERS = (
    *("j.csv", "q.txt", "t.json", "model.json", "logs/trial.jsonl", "ca.pem", "encoder/onnx/model.onnx"),
    *("beir/corpus.jsonl", "beir/queries.jsonl", "beir/queries.npy", "beir/qrels/test.tsv", "beir/report.html"),
    *("runs/judgments.qrels", "runs/auto.run"),
)


@pytest.fixture
def error_of(tmp_path, monkeypatch, capsys):
    """Runs a command among files that are all empty, so that it stops before it needs a cluster."""
    monkeypatch.chdir(tmp_path)
    for path in map(Path, OTHERS):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    Path("c.yaml").write_text(CONFIG)
    Path("soft.html").symlink_to("j.csv")
    Path("linked.tuned.svg").symlink_to("j.csv")
    Path("here").symlink_to(".")
    os.link("j.csv", "hard.html")

    def error_of(command):
        assert main([*command.split(), *([] if command.startswith("report") else ["--index", "docs"])]) == 2
        return capsys.readouterr().err

    return error_of


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare j.csv --html j.csv", "--html would overwrite j.csv, which is DATA"),
        ("compare j.csv --html beir/../j.csv", "which is DATA"),
        ("compare j.csv --html soft.html", "which is DATA"),
        ("compare soft.html --html j.csv", "which is DATA"),
        ("compare j.csv --html hard.html", "which is DATA"),
        ("compare q.txt --judgments j.csv --html here/j.csv", "which is --judgments"),
        ("compare j.csv --template t.json --html t.json", "which is --template"),
        ("compare j.csv --config c.yaml --html c.yaml", "which is --config"),
        *((f"compare beir --html {name}", "which is part of DATA") for name in OTHERS[7:11]),
        *((f"compare j.csv --config c.yaml --html {name}", "which is named in c.yaml") for name in OTHERS[3:7]),
        ("compare q.txt --judgments runs/judgments.qrels --runs runs", "--runs would overwrite runs/judgments.qrels"),
        ("compare runs/auto.run --runs runs", "--runs would overwrite runs/auto.run"),
        ("compare j.csv --runs new --html new/rrf.run", "which is written by --runs"),
        ("compare j.csv --runs new --html new", "which is written by --runs"),
        ("tune j.csv --out c.yaml --html c.yaml", "which is written by --out"),
        ("tune j.csv --out new.yaml --html here/new.yaml", "which is written by --out"),
        ("tune j.csv --out new.yaml --html new.tuned.svg", "which is written by --out"),
        ("tune j.csv --out c.yaml --html model.json", "which is named in c.yaml"),
        ("tune j.csv --out new.yaml --config c.yaml --html c.yaml", "which is --config"),
        ("tune j.csv --out linked.yaml", "--out would overwrite linked.tuned.svg"),
        ("tune logs/trial.jsonl --clicks --out logs/trial.jsonl", "--out would overwrite"),
        ("calibrate q.txt --out q.txt", "--out would overwrite q.txt"),
        ("report j.csv --html hard.html", "which is one of the logs"),
    ],
)
def test_an_output_is_refused_if_its_file_has_another_use(error_of, command, message):
    assert message in error_of(command)


@pytest.mark.parametrize(
    "command",
    [
        "calibrate q.txt --config c.yaml --out here/c.yaml",
        "compare beir --html beir/report.html --runs beir",
        "compare q.txt --runs runs --html runs/report.html",
    ],
)
def test_a_fit_may_edit_its_config_and_a_report_may_lie_beside_the_data(error_of, command):
    assert "overwrite" not in error_of(command)
