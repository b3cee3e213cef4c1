import json
import random
import shutil

import ir_measures
import pytest
from playwright.sync_api import expect, sync_playwright

from esfusion.cli import main
from esfusion.clients.cluster import Cluster
from esfusion.corpus.fields import read_fields
from esfusion.corpus.load import load
from esfusion.corpus.staging import delete_index
from esfusion.relevance.serving import NativeSearcher, NoNativeFusion
from tests.engines import unavailable

INDEX = "test-compare"
MARKUP = '</script><img src=x onerror="document.title=1">'
MATCH = {"match": {"text": "{{query}}"}}
KNN = {"field": "embedding", "query_vector": "{{vector}}", "k": 100, "num_candidates": 100}
NEAREST = {"knn": {"embedding": {"vector": "{{vector}}", "k": 100}}}
TEMPLATES = [
    {"query": MATCH, "knn": KNN},
    {"query": {"hybrid": {"queries": [MATCH, NEAREST]}}},
    {"retriever": {"rrf": {"retrievers": [{"standard": {"query": MATCH}}, {"knn": KNN}]}}},
]
pytestmark = pytest.mark.usually_on("opensearch", "elasticsearch")


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Ten topics of ten documents. A video shares no word with its query, and is nearest to its vector."""
    folder, rng = tmp_path_factory.mktemp("beir"), random.Random(0)
    documents, queries, qrels = [], [], ["query-id\tcorpus-id\tscore", "q 0\tgone\t1"]
    for topic in range(10):
        axis = [float(place == topic) for place in range(10)]
        queries.append({"_id": f"q {topic}", "text": f"topic{topic} {MARKUP * (topic == 0)}", "vector": axis})
        qrels += [f"q {topic}\td {topic} {n}\t{grade}" for n, grade in ((0, 2), (1, 1), (2, 0))]
        for n in range(10):
            text = f"topic{topic} {'filler ' * n}" if n else f"clip{topic} {MARKUP * (topic == 0)}"
            vector = [x + rng.uniform(0, 0.1 * n) for x in axis]
            documents.append(
                {"_id": f"d {topic} {n}", "text": text, "kind": "page" if n else "video", "vector": vector}
            )
    write_lines(folder / "corpus.jsonl", documents)
    write_lines(folder / "queries.jsonl", queries)
    (folder / "qrels").mkdir()
    (folder / "qrels" / "test.tsv").write_text("\n".join(qrels))
    return folder


@pytest.fixture(scope="module")
def cluster(engine, folder):
    cluster = Cluster(engine.url)
    load(cluster, INDEX, folder, replace=True)
    yield cluster
    delete_index(cluster, INDEX)


@pytest.fixture
def compare(cluster, folder, tmp_path, capsys):
    def compare(profiles, *options, data=folder, template=None, status=0):
        if template:
            (tmp_path / "template.json").write_text(json.dumps(template))
            options = (*options, "--template", tmp_path / "template.json")
        words = ["compare", data, "--url", cluster.url, "--index", INDEX, "--profiles", profiles, "--json", *options]
        found = main(list(map(str, words)))
        out, err = capsys.readouterr()
        assert found == status, err
        return json.loads(out) if status == 0 else err

    return compare


def fuses(cluster):
    try:
        NativeSearcher(cluster, INDEX).require_fusion()
    except NoNativeFusion:
        return False
    return True


def ranked(path):
    """Each query's ids, in order."""
    return [(line.split()[0], line.split()[2]) for line in path.read_text().splitlines()]


def test_the_figures_are_those_of_ir_measures_and_the_hits_those_of_serving(compare, cluster, tmp_path):
    result = compare("compat,rrf", "--runs", tmp_path)
    qrels = list(ir_measures.read_trec_qrels(str(tmp_path / "judgments.qrels")))
    for name, arm in (result["profiles"] | result["legs"]).items():
        run = list(ir_measures.read_trec_run(str(tmp_path / f"{name.replace(' ', '-')}.run")))
        for label in ("nDCG@10", "MRR@10", "MAP@10", "Recall@10", "P@10", "Judged@10"):
            assert arm[label] == pytest.approx(ir_measures.parse_measure(label).calc_aggregate(qrels, run), abs=1e-6)
        assert 0 < arm["p50_ms"] <= arm["p95_ms"]
    body = read_fields(cluster, INDEX).hybrid_body("topic1", [0, 1] + [0] * 8, 10) | {"fusion": "rrf"}
    served = [hit["_id"].replace(" ", "%20") for hit in cluster.search(INDEX, body)["hits"]["hits"]]
    assert [id_ for query, id_ in ranked(tmp_path / "rrf.run") if query == "q%201"] == served
    assert len(set(served)) == 10
    assert "lacks 1 of the 31 judged documents, such as 'gone'" in " ".join(result["diagnoses"])


@pytest.mark.parametrize("template", [None, *TEMPLATES[1:]])
def test_native_is_the_clusters_fusion_or_the_user_is_sent_to_compat(compare, cluster, template):
    if fuses(cluster):
        assert compare("native", template=template)["profiles"]["native"]["Recall@10"] > 0.5
    else:
        assert "Use the profile compat" in compare("native", template=template, status=2)


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_leg_runs_alone_in_any_syntax(compare, template):
    def scores(result):
        return {name: leg["nDCG@10"] for name, leg in result["legs"].items()}

    assert scores(compare("rrf", template=template)) == scores(compare("rrf"))


def test_a_pipelines_filter_holds_in_every_arm(compare):
    pipeline = {"request_processors": [{"filter_query": {"query": {"term": {"kind": "none"}}}}]}
    result = compare("rrf", template=TEMPLATES[1] | {"search_pipeline": pipeline})
    assert [arm["Judged@10"] for arm in (result["profiles"] | result["legs"]).values()] == [0, 0, 0]


def test_the_indexs_default_pipeline_is_the_users(compare, cluster):
    if not (cluster.engine.has_search_pipelines and fuses(cluster)):
        pytest.skip("needs OpenSearch's own fusion")
    only_vectors = {"normalization-processor": {"combination": {"parameters": {"weights": [0.0, 1.0]}}}}
    cluster.call("PUT", f"/_search/pipeline/{INDEX}", {"phase_results_processors": [only_vectors]})
    cluster.call("PUT", f"/{INDEX}/_settings", {"index.search.default_pipeline": INDEX})
    try:
        assert compare("native")["legs"]["knn alone"]["RBO@10"] == pytest.approx(1)
    finally:
        cluster.call("PUT", f"/{INDEX}/_settings", {"index.search.default_pipeline": None})
        cluster.call("DELETE", f"/_search/pipeline/{INDEX}")


def test_empty_and_constant_legs_are_named(compare):
    legs = [MATCH, {"constant_score": {"filter": MATCH}}, {"match": {"absent": "{{query}}"}}]
    notes = " ".join(compare("rrf", template={"query": {"hybrid": {"queries": legs}}})["diagnoses"])
    assert "lexical_2 alone gives all its hits the same score for 10 of 10" in notes
    assert "lexical_3 alone finds nothing for 10 of 10" in notes


def test_a_buried_kind_and_a_short_depth_are_named(compare, tmp_path):
    (tmp_path / "c.yaml").write_text("profiles: {shallow: {method: rrf, depth: 1}}")
    notes = compare("rrf", "--cutoff", 3, "--group-by", "kind")["diagnoses"]
    assert [note.split(":")[0] for note in notes if "buries" in note] == [
        "Fusion buries documents whose kind is 'video'"
    ]
    knn = KNN | {"k": 1}
    template = {"query": {"match_none": {}}, "knn": knn}
    assert "beyond the depth of 1" in " ".join(
        compare("shallow", "--config", tmp_path / "c.yaml", template=template)["diagnoses"]
    )


def test_a_failed_search_counts_as_zero_and_is_reported(compare, folder, tmp_path):
    queries = [json.loads(line) for line in (folder / "queries.jsonl").read_text().splitlines()[1:3]]
    write_lines(tmp_path / "q.jsonl", [queries[0], queries[1] | {"vector": [1]}])
    options = ("--judgments", folder / "qrels" / "test.tsv")
    result = compare("combsum", *options, data=tmp_path / "q.jsonl", template=TEMPLATES[0])
    assert (result["legs"]["knn alone"]["MRR@10"], result["profiles"]["combsum"]["failed"]) == (0.5, 1)
    assert "searches failed" in result["verdict"]


def test_without_judgments_the_rankings_are_held_against_each_other(compare, folder):
    result = compare("rrf,combsum", data=folder / "queries.jsonl")
    assert result["profiles"]["rrf"]["Overlap@10"] == 1
    assert result["most_different"][0]["RBO"] <= result["profiles"]["combsum"]["RBO@10"] < 1
    assert "only judgments" in result["verdict"]


def test_a_low_score_fails_a_build_and_a_wrong_profile_is_named(compare):
    assert "below 0.99 for rrf" in compare("combsum,rrf", "--fail-below", 0.99, status=1)
    compare("rrf", "--fail-below", 0.1)
    assert "did you mean auto" in compare("atuo", status=2)


def test_the_report_shows_markup_as_text_in_a_real_browser(compare, engine, tmp_path):
    if engine.is_opensearch:
        pytest.skip("the page is the same for every engine")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        unavailable("needs chromium on PATH")
    result = compare("rrf,combsum", "--html", tmp_path / "report.html")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page, problems, fetched = browser.new_page(), [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        expect(page.locator("#summary")).to_contain_text(f"{result['profiles']['rrf']['nDCG@10']:.4f}")
        expect(page.locator("#plot circle")).to_have_count(4)
        expect(page.locator("#list button")).to_have_count(10)
        page.select_option("#right", label="knn alone")
        page.fill("#find", "topic0")
        expect(page.locator("#query")).to_contain_text(MARKUP)
        expect(page.locator("#sides > div").last.locator(".hit.relevant").first).to_contain_text(MARKUP)
        expect(page.locator(".hit")).to_have_count(20)
        assert (page.locator("img").count(), page.title(), problems, len(fetched)) == (0, "esfusion comparison", [], 1)
