"""`compare`, `tune` and `calibrate` on the text requests that an application sends, held against a real proxy."""

import json
from statistics import fmean

import ir_measures
import pytest
import yaml

from benchmarks.proxy import running_proxy
from esfusion.clients.cluster import Cluster
from esfusion.config import Config
from esfusion.config.profile import BUILT_IN
from esfusion.corpus.fields import IndexFields
from esfusion.ranking.recording import Documents
from esfusion.relevance.inputs.queries import Query, fill
from esfusion.relevance.inputs.searches import Searches
from esfusion.stats.metrics import ndcg
from esfusion.tuning.record import Recorder
from esfusion.tuning.study import Study
from tests.entries import http
from tests.indices import hits
from tests.reports.shop import BOOSTED, FILTERED, MATCH, NAMES, QUERIES

ON_ONE_ENGINE = pytest.mark.usually_on("opensearch")
FEW = [*QUERIES[:5], "sturdy", "xqzv wkjh", "???"]  # the last two are beyond the cut-off, and have no words
TEMPLATES = {
    "filtered": {"query": FILTERED, "aggs": {"makers": {"terms": {"field": "maker"}}}, "_source": ["title"]},
    "boosted": {"query": BOOSTED, "post_filter": {"range": {"price": {"gt": 5}}}},
    "sorted": {"query": FILTERED, "sort": [{"price": "desc"}, "maker"]},
    "collapsed": {"query": MATCH, "collapse": {"field": "maker"}, "min_score": 0.5},
}


@pytest.fixture(scope="module")
def proxy(shop):
    with running_proxy("--config", shop.config()) as proxy:
        yield proxy.url


def answered(url, shop, template, text):
    """Returns a search's hits as (index, id)."""
    response = http(url, "POST", f"/{shop.both}/_search", fill(template, {"query": text}))
    return [(hit["_index"], hit["_id"]) for hit in hits(response)]


def in_run(path, query):
    lines = [line.split() for line in path.read_text().splitlines()]
    return [line[2].rpartition("/")[2] for line in lines if line[0] == query.replace(" ", "%20")]


@ON_ONE_ENGINE
@pytest.mark.parametrize("kind", TEMPLATES)
def test_lexical_is_the_clusters_answer_and_auto_the_proxys_query_by_query(shop, engine, proxy, tmp_path, kind):
    template, queries = TEMPLATES[kind], shop.save(".txt", "\n".join(FEW))
    result = shop.compare(queries, "--profiles", "lexical,auto", "--runs", tmp_path, template=template)
    served = {}
    for name, url in (("lexical", engine.url), ("auto", proxy)):
        served[name] = [[id_ for _, id_ in answered(url, shop, template, text)] for text in FEW]
        assert [in_run(tmp_path / f"{name}.run", text) for text in FEW] == served[name]
    assert served["lexical"][:5] != served["auto"][:5]
    assert [arm["failed"] for arm in (result["profiles"] | result["legs"]).values()] == [0, 0, 0]
    notes = " ".join(result["diagnoses"])
    assert "auto is not fused for 1 of 8 queries, such as '???'" in notes
    assert ("The request has a sort" in notes, "the same score" in notes) == (kind == "sorted", False)


@ON_ONE_ENGINE
def test_on_a_text_rule_the_default_is_lexical_against_what_the_rule_serves(shop):
    judgments = shop.judgments(queries=QUERIES[:12])
    result = shop.compare(judgments)
    assert (list(result["profiles"]), list(result["legs"])) == (["lexical", "auto"], ["knn alone"])
    assert result["headline"] == "auto is better than lexical"

    config = yaml.safe_load(shop.config().read_text())
    config["rules"][0]["profile"] = "rrf"
    config["experiments"] = {"on": {"type": "shadow", "index": "*", "arms": ["auto", "combsum"], "log": "on.jsonl"}}
    assert list(shop.compare(judgments, config=shop.config(**config))["profiles"]) == ["lexical", "rrf"]
    assert not (shop.folder / "on.jsonl").exists()


@ON_ONE_ENGINE
def test_without_a_template_compat_is_still_the_engines_fusion_and_with_one_it_adds_no_leg(shop):
    queries, options = shop.save(".txt", "\n".join(QUERIES[:3])), ("--profiles", "lexical,compat")
    assert shop.compare(queries, *options)["profiles"]["compat"]["Overlap@10"] < 1
    result = shop.compare(queries, *options, template={"query": MATCH})
    assert result["profiles"]["compat"]["Overlap@10"] == 1
    assert "compat leaves a text search as it is" in " ".join(result["diagnoses"])


@ON_ONE_ENGINE
def test_a_rank_eval_request_is_run_whole_under_a_text_rule(shop):
    only_old = {"bool": {"must": {"match": {"body": NAMES[0]}}, "filter": {"exists": {"field": "headline"}}}}
    ratings = [{"_index": f"{shop.name}-new", "_id": "0-3", "rating": 1}]
    data = shop.save(".json", {"requests": [{"id": "a", "request": {"query": only_old}, "ratings": ratings}]})
    assert shop.compare(data, "--cutoff", 30)["profiles"]["auto"]["Recall@30"] == 0
    assert shop.compare(data, "--cutoff", 30, template={"query": MATCH})["profiles"]["auto"]["Recall@30"] == 1


@ON_ONE_ENGINE
@pytest.mark.parametrize("command", ["compare", "tune"])
def test_a_request_that_gains_no_leg_is_refused_with_the_reason(shop, command):
    words = [command, shop.judgments(queries=QUERIES[:2]), *(["--out", shop.save(".yaml")] * (command == "tune"))]
    by_maker = {"query": {"term": {"maker": "{{query}}"}}}
    assert "ranks by no free text in the rule's text_fields" in shop.run(*words, template=by_maker, status=2)
    no_rule = shop.config(rules=[])
    assert "give --config a rule" in shop.run(*words, template={"query": MATCH}, config=no_rule, status=2)


@ON_ONE_ENGINE
def test_a_judgment_counts_only_in_its_index(shop, tmp_path):
    def recall(index, *options):
        result = shop.compare(shop.judgments(index, (1, 1, 1), QUERIES[:3]), *options, template=old)
        return result["profiles"]["lexical"]["Recall@10"], " ".join(result["diagnoses"])

    old = {"query": {"bool": {"must": MATCH, "filter": {"exists": {"field": "headline"}}}}}
    assert recall(f"{shop.name}-old")[0] == recall("")[0] == 1
    assert recall(f"{shop.name}.latest")[0] == recall(f"{shop.name}-new", "--runs", tmp_path)[0] == 0
    qrels = ir_measures.read_trec_qrels(str(tmp_path / "judgments.qrels"))
    assert (ir_measures.R @ 10).calc_aggregate(qrels, ir_measures.read_trec_run(str(tmp_path / "lexical.run"))) == 0
    share, notes = recall("test-rebuilt-since")
    assert (share, "matched by their ids alone" in notes) == (1, True)

    both = shop.save(".csv", f"query,index,doc_id,rating\n{NAMES[0]},{shop.name}-old,0-0,1\n{NAMES[0]},test-gone,0-1,1")
    result = shop.compare(both)
    assert result["profiles"]["lexical"]["Recall@10"] == 0.5
    assert "No search can find what is judged in 'test-gone'" in result["diagnoses"][0]


@ON_ONE_ENGINE
def test_recorded_legs_have_the_cut_off_that_is_served(shop):
    cluster = Cluster(config=shop.config())
    fields = IndexFields(("body",), "vec", None, None)
    recorder = Recorder(
        cluster, shop.both, Searches(fields, {"query": FILTERED}, 20, rule=cluster.config.rules[0].text)
    )
    queries = [Query(text, text) for text in FEW[:-1]]
    assert recorder.why_unfused(queries[-1]) is None
    study = Study(recorder.record(queries, Documents(), lambda *_: None), [{}] * len(queries))
    serve = recorder.live(queries)
    for settings in ({}, {"floor": "none"}, *study.grid()[::6]):
        profile = Config().profile(settings, BUILT_IN["auto"])
        for place, recording in enumerate(study.recordings):
            assert [key[:2] for key in recording.ranking(profile)][:20] == serve(profile, place), (settings, place)


@ON_ONE_ENGINE
@pytest.mark.parametrize("kind", ["filtered", "boosted"])
def test_tune_scores_what_the_cluster_and_the_proxy_answer(shop, engine, proxy, kind):
    template, grades, out = TEMPLATES[kind], (3, 0, 1, 1, 2, 3), shop.save(".yaml")
    judgments = shop.judgments(grades=grades, queries=[*QUERIES[:3], "???"])
    printed = shop.run("tune", judgments, "--out", out, template=template)
    for name, url in (("lexical", engine.url), ("auto", proxy)):
        scores = [
            ndcg(
                answered(url, shop, template, text),
                {(f"{shop.name}-new", f"{q}-{n}"): g for n, g in enumerate(grades)},
                10,
            )
            for q, text in enumerate(QUERIES[:3])
        ]
        assert [name, f"{fmean(scores):.4f}"] in [line.split()[:2] for line in printed.splitlines()]
    assert "Left out for lack of a kNN leg: 1 queries, such as '???'" in printed


@pytest.mark.usually_on
def test_a_fit_on_some_of_the_rules_fields_is_served_and_keeps_other_searches_hybrid(shop):
    out, template = shop.save(".yaml"), {"query": {"match": {"body": "{{query}}"}}}
    assert "Using fixed settings" in shop.run("tune", shop.judgments(), "--out", out, template=template)
    cluster = Cluster(config=out)
    assert cluster.config.rules[0].profile == "tuned"
    for query in (template["query"], MATCH):
        reply = cluster.answer("POST", f"/{shop.both}/_search", fill({"query": query}, {"query": NAMES[5]}))
        assert "5-5" in [hit["_id"] for hit in hits(reply.body)]


@ON_ONE_ENGINE
def test_calibrate_and_drift_take_a_text_request_with_later_steps(shop):
    out, template, judgments = shop.save(".yaml"), TEMPLATES["collapsed"], shop.judgments(queries=QUERIES[:30])
    printed = shop.run("calibrate", judgments, "--out", out, template=template)
    assert "calibration error" in printed
    assert "min_score is a threshold on the calibrated score" in printed
    (fitted,) = shop.folder.glob(f"{out.stem}.calibrated.*.json")
    assert list(json.loads(fitted.read_text())["legs"]) == ["knn:vec", "lexical:body,title"]
    assert "No drift" in shop.run("drift", judgments, config=out, template=template)
