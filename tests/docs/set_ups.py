"""What each page takes for granted. A function has its page's name, and a page without one gets `usual`."""

import json
import os
import random
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np

from esfusion.config.experiment import read_experiment
from esfusion.experiments.log import ArmRun, Click, click_record, event_record, new_search_id, search_record
from esfusion.fusion.combine import COMBINERS
from esfusion.fusion.normalize import NORMALIZERS
from tests.docs.pages import PAGES, examples
from tests.engines import unavailable
from tests.entries import http
from tests.indices import FIVE, create_index, random_docs

CLUSTER = "--url http://127.0.0.1:9200"
QUESTIONS = [
    f"{start} {end}"
    for start in ("where is my", "cancel a", "return a", "pay for the", "print a", "send another")
    for end in ("parcel", "invoice", "refund", "label", "delivery", "email")
]


def usual(reader, engine="opensearch"):
    """The index `docs`, with five documents about a fox."""
    reader.use(engine)
    create_index(reader.engine, reader.ours("docs"), FIVE)


def with_help_index(reader):
    """The index `help`, as command-line.md loads it, and a file of queries for it."""
    reader.use("opensearch")
    reader.follow(list(examples(PAGES["command-line.md"]))[:2])
    Path("queries.txt").write_text("\n".join(QUESTIONS))


def readme(reader):
    reader.use("elasticsearch")
    reader.ours("docs")
    reader.follow([next(each for each in examples(PAGES["README.md"]) if "_bulk" in each.text)])


def clients(reader):
    usual(reader, "elasticsearch")


def proxy(reader):
    usual(reader)

    @reader.around("node search.mjs")
    def install_the_client():
        modules = Path(os.environ.get("ESFUSION_TEST_CLIENTS") or Path(sys.prefix, "clients"), "node", "node_modules")
        if not (shutil.which("node") and modules.exists()):
            unavailable("no Node client: run make node-client")
        Path("node_modules").symlink_to(modules)
        Path("search.mjs").write_text(reader.ours(Path("search.mjs").read_text()))
        yield


text = with_help_index


def comparing(reader):
    with_help_index(reader)
    reader.monkeypatch.syspath_prepend(Path.cwd())  # this process has already read PYTHONPATH


def vectors(reader):
    reader.use("opensearch")


def playground(reader):
    with_help_index(reader)
    reader.follow([next(examples(PAGES["text.md"]))])

    @reader.around("esfusion serve")
    def open_the_page():
        yield
        assert "esfusion playground" in http(reader.proxy, "GET", "/_esfusion/ui")


def configuration(reader):
    usual(reader)

    @reader.around("unknown value 'degarde'")
    def make_the_mistake():
        Path("config.yaml").write_text("profiles:\n  p:\n    method: rrf\n    on_leg_failure: degarde\n")
        assert reader.run("esfusion serve --config config.yaml") == 2
        yield


def fusion(reader):
    usual(reader)
    for registry in (COMBINERS, NORMALIZERS):
        reader.enter_context(mock.patch.dict(registry))


def compatibility(reader):
    reader.use("opensearch")
    create_index(reader.engine, reader.ours("articles"), random_docs(100))


def command_line(reader):
    reader.use("opensearch")


def write_lines(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_log(path, records):
    write_lines(path, msgspec.to_builtins(list(records)))


def experiments(reader):
    from benchmarks.experiments import traffic

    with_help_index(reader)

    @reader.around("esfusion report")
    def wait_for_users():
        reader.stop_proxy()  # which flushes the log
        log, chance = Path("logs/try-auto.jsonl"), random.Random(0)
        assert [json.loads(line)["record"] for line in log.read_text().splitlines()] == ["search", "click", "event"]
        records = list(traffic("split", "clearly better", 4000, 0))
        bought = [each for each in records if isinstance(each, Click) and chance.random() < 0.1]
        sales = [event_record(each.search_id, "purchase", value=round(chance.lognormvariate(3, 1))) for each in bought]
        write_log(log, records + sales)
        text = log.read_text().replace("split-0", "try-auto")
        log.write_text(text.replace("control", "lexical").replace("rival", "auto"))
        yield


def tuning(reader):
    """`cranfield` stands in as 60 topics. Both legs rank a topic's relevant documents third and fourth, which only
    `learned` can make use of."""
    with_help_index(reader)
    Path("recent-queries.txt").write_text("\n".join(QUESTIONS))

    folder, topics, places = Path(reader.ours("cranfield")), range(60), range(6)
    axes = np.eye(len(topics) + 1)
    corpus = [{"_id": f"d{t}-{n}", "text": f"w{t} " * (6 - n) + "pad " * n} for t in topics for n in places]
    write_lines(folder / "corpus.jsonl", corpus)
    write_lines(folder / "queries.jsonl", [{"_id": f"q{t}", "text": f"w{t}"} for t in topics])
    np.save(folder / "corpus.npy", [axes[t] + axes[-1] * (n + 1) / 6 for t in topics for n in places])
    np.save(folder / "queries.npy", axes[:-1])
    (folder / "qrels").mkdir()
    judged = "".join(f"q{t}\td{t}-{n}\t1\n" for t in topics for n in (2, 3))
    (folder / "qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\n" + judged)
    assert reader.run(f"esfusion load cranfield {CLUSTER} --index cranfield") == 0

    arms = ["auto", "rrf"]
    settings = {"type": "split", "index": "help", "arms": arms, "log": "-", "log_query_text": True}
    experiment, records = read_experiment("clicks", settings, arms, ()), []
    for question in QUESTIONS[:5]:
        search_id, run = new_search_id("clicks"), ArmRun("auto", 5.0, 2, (("help", "007"), ("help", "008")))
        records.append(search_record(experiment, search_id, answered="auto", arms=[run], key="a", query=question))
        records.append(click_record(search_id, "008"))
    write_log("logs/clicks.jsonl", records)


def frameworks(reader):
    from tests.docs.frameworks import fill_notes

    fill_notes(reader)


# The guides start from an empty engine.


def existing_index(reader):
    reader.use("opensearch")

    @reader.around("/_esfusion/feedback")
    def use_the_search_id_that_came():
        search_id, ours = json.loads(reader.printed)["fusion"]["search_id"], reader.ours
        with mock.patch.object(reader, "ours", lambda text: re.sub(r"try-auto\.\w+", search_id, ours(text))):
            yield

    @reader.around("esfusion report")
    def flush_the_log():
        reader.stop_proxy()
        yield


def rag(reader):
    reader.use("opensearch")


def rrf(reader):
    reader.use("elasticsearch")

    @reader.around("score-ranker-processor")
    def change_engine():
        reader.use("opensearch")
        yield
