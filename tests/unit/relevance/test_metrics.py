import random

import ir_measures
import pytest

from esfusion.relevance.compare.comparison import Result
from esfusion.relevance.compare.outputs import run_files, trec_id
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.inputs.searches import Hit
from esfusion.relevance.serving import Answer
from esfusion.stats.metrics import METRICS, measure, overlap, rank_biased_overlap

IDS = [*map(str, range(20)), "a b", "a%20b", "a\tb", "a\u00a0b", '"quoted" é', "line\nbreak"]


@pytest.mark.parametrize("cutoff", [1, 3, 10])
def test_every_metric_equals_ir_measures_on_exported_runs_with_tied_scores_and_odd_ids(tmp_path, cutoff):
    rng, ours = random.Random(cutoff), {}
    with run_files(tmp_path, ["my/arm"]) as write:
        for number in range(200):
            query = Query(f"query {number}", "text")
            grades = {id_: rng.randint(-1, 3) for id_ in rng.sample(IDS, rng.randint(1, 15))}
            answer = Answer([Hit("help", id_, 1.0) for id_ in rng.sample(IDS, rng.randint(0, 12))])
            write(Result(query, grades, {"my/arm": answer}, {}))
            ours[trec_id(query.id)] = measure([hit.id for hit in answer.hits], grades, cutoff)
    qrels = list(ir_measures.read_trec_qrels(str(tmp_path / "judgments.qrels")))
    run = list(ir_measures.read_trec_run(str(tmp_path / "my%2Farm.run")))
    for name in METRICS:
        found = ir_measures.iter_calc([ir_measures.parse_measure(f"{name}@{cutoff}")], qrels, run)
        assert {each.query_id: each.value for each in found} == pytest.approx({q: v[name] for q, v in ours.items()})


def test_a_run_that_fails_leaves_the_last_files_whole(tmp_path):
    (tmp_path / "a.run").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), run_files(tmp_path, ["a"]):
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.run", "earlier")]


def test_rank_biased_overlap_weighs_the_top_most():
    assert rank_biased_overlap("abc", "abc") == pytest.approx(1) == rank_biased_overlap("", "")
    assert rank_biased_overlap("abc", "xyz") == 0 == rank_biased_overlap("abc", "")
    assert rank_biased_overlap("abc", "bac") == pytest.approx(0.1 * (0 + 0.9 + 0.81) + 0.729)
    assert rank_biased_overlap("abc", "acb") == pytest.approx(0.1 * (1 + 0.45 + 0.81) + 0.729)
    assert overlap("abcd", "ba") == 0.5
