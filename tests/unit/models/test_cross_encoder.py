import math
import subprocess
import sys
from dataclasses import replace

import pytest

from esfusion.config.models import RerankerSpec
from esfusion.errors import EsfusionError
from esfusion.models.base import CORES
from esfusion.models.cross_encoder import CrossEncoder
from esfusion.models.embedder import Embedder
from esfusion.models.network import Network
from esfusion.models.pool import Models
from esfusion.wire import Rerank

SPEC = RerankerSpec(model="cross-encoder/ms-marco-MiniLM-L6-v2", timeout=120)
QUERY = "How many people live in Berlin?"
ANSWER = "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers."
OTHER = "Berlin is well known for its museums."


@pytest.fixture(scope="module")
def score():
    models = Models()
    models.preload([SPEC])
    return lambda query, texts: models.submit(Rerank(SPEC, query, texts)).result(120)


@pytest.mark.parametrize(("precision", "least_error", "most_error"), [("full", 0, 1e-4), ("auto", 1e-4, 0.5)])
def test_scores_are_the_sigmoid_of_the_logits_in_the_model_card(precision, least_error, most_error):
    scores = CrossEncoder(replace(SPEC, precision=precision)).score(QUERY, [OTHER, ANSWER], lambda: 1)
    errors = [abs(math.log(p / (1 - p)) - logit) for p, logit in zip(scores, [-4.320078, 8.607138], strict=True)]
    assert least_error <= max(errors) < most_error


def test_a_long_text_loses_its_end_and_the_query_stays_whole(score):
    text = ANSWER + " and so on" * 200
    cut, longer = score(QUERY, [text, text + " more" * 1_000_000])
    assert cut == pytest.approx(longer)
    assert cut > 0.5 > score("How many people live in Lima?", [text])[0]


def test_any_text_gets_a_score(score):
    scores = score("why " * 2000, ["", "cut \ud83d", "[SEP] [CLS] \0"])
    assert [0 < each < 1 for each in scores] == [True] * 3


def test_a_run_stops_between_texts_when_its_time_is_up(monkeypatch):
    model, runs, run = CrossEncoder(SPEC), [], Network.run
    monkeypatch.setattr(Network, "run", lambda *args: runs.append(1) or run(*args))

    def time_left():
        if runs:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        model.score(QUERY, [ANSWER] * 200, time_left)
    assert len(runs) <= CORES


def test_the_wrong_kind_of_model_is_refused():
    with pytest.raises(EsfusionError, match="is it an embedder"):
        Models().preload([RerankerSpec(model="Xenova/all-MiniLM-L6-v2")])
    with pytest.raises(EsfusionError, match="is it a reranker"):
        Embedder(SPEC.model)


@pytest.mark.not_quick
def test_a_process_exits_cleanly_in_the_middle_of_a_run():
    code = f"""
from esfusion.config.models import RerankerSpec
from esfusion.models.pool import Models
from esfusion.wire import Rerank
models, spec = Models(), RerankerSpec(model={SPEC.model!r}, timeout=600)
first = models.submit(Rerank(spec, "q", ["a"]))
models.submit(Rerank(spec, "q", ["a " * 600] * 500))
first.result()
import time; time.sleep(0.5)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
