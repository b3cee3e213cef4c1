"""`tune`, `calibrate` and `drift`, from the command line to the proxy."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import esfusion
from benchmarks.proxy import running_proxy
from esfusion.cli import main
from esfusion.clients.cluster import Cluster
from esfusion.config.file import load_config
from esfusion.corpus.fields import read_fields
from esfusion.ranking.recording import Documents
from esfusion.relevance.inputs.dataset import read_dataset
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.inputs.searches import Searches
from esfusion.tuning import record as latency
from esfusion.tuning.record import Recorder
from esfusion.tuning.study import Choice, Study
from tests.entries import Failed, http
from tests.indices import hits, ids, knn, knn_query, match, scores, summed, vector_field

ON_ONE_ENGINE = pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
TOPICS, EACH, DIMS = 80, 6, 16


def collection():
    """Each topic has its words and its direction. Of its documents, those with a high price are the best."""
    rng = random.Random(0)
    centres = [[rng.gauss() for _ in range(DIMS)] for _ in range(TOPICS)]

    def text(topic, length):
        return " ".join(
            f"w{(topic * 3 + rng.randrange(9)) % 240 if rng.random() < 0.6 else rng.randrange(240)}"
            for _ in range(length)
        )

    def near(topic):
        return [round(x + rng.gauss(0, 0.8), 3) for x in centres[topic]]

    docs = [
        {"_id": f"d{t}-{n}", "text": text(t, 12), "vec": near(t), "price": n}
        for t in range(TOPICS)
        for n in range(EACH)
    ]
    queries = [{"_id": f"q{t}", "text": text(t, 6), "vector": near(t)} for t in range(TOPICS)]
    return docs, queries


@pytest.fixture
def index(engine, make_index):
    return make_index(engine, collection()[0], shared="topics", dims=DIMS, space="cosine")


@pytest.fixture
def command(engine, index, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(latency, "_WARM_UP", 0)
    monkeypatch.setattr(latency, "_TIMED", 1)

    def command(name, *more, queries=None, grade=lambda n: 1, shuffle=False, status=0):
        queries = queries or collection()[1]
        topics = [int(query["_id"][1:]) for query in queries]
        judged = random.Random(1).sample(topics, len(topics)) if shuffle else topics
        (tmp_path / "queries.jsonl").write_text("".join(json.dumps(query) + "\n" for query in queries))
        arguments = [
            name,
            tmp_path / "queries.jsonl",
            "--url",
            engine.url.replace("//", "//user:secret@"),
            "--index",
            index,
            *more,
        ]
        if grade:
            lines = [f"q{q} 0 d{t}-{n} {grade(n)}\n" for q, t in zip(topics, judged, strict=True) for n in range(EACH)]
            (tmp_path / "qrels").write_text("".join(lines))
            arguments += ["--judgments", tmp_path / "qrels"]
        assert (
            main([*map(str, arguments), "--config" if name == "drift" else "--out", str(tmp_path / "out.yaml")])
            == status
        )
        printed = capsys.readouterr()
        return printed.out + printed.err

    return command


def tuned(folder):
    return yaml.safe_load((folder / "out.yaml").read_text())["profiles"]["tuned"]


def body(query, **more):
    return summed(query["text"], query["vector"], k=100, **more)


@ON_ONE_ENGINE
@pytest.mark.thorough
def test_shuffled_judgments_or_nine_queries_keep_auto(command, tmp_path):
    assert "Keeping auto: no leg ranks the relevant documents first" in command("tune", shuffle=True)
    assert tuned(tmp_path) == {"profile": "auto"}
    assert "Keeping auto: 9 judged queries are too few" in command("tune", queries=collection()[1][:9])
    assert tuned(tmp_path) == {"profile": "auto"}


SERVING = "profiles:\n  tuned: {method: rrf}\n  calibrated: {method: rrf}\n"


@ON_ONE_ENGINE
@pytest.mark.parametrize(
    ("name", "how", "cause"),
    [
        ("tune", {"grade": lambda n: 0}, "no document is judged relevant"),
        ("tune", {"shuffle": True}, "no leg ranks the relevant documents first"),
        ("tune", {"queries": collection()[1][:9]}, "9 judged queries are too few"),
        ("calibrate", {"shuffle": True}, "relevant"),
    ],
)
def test_a_fit_that_failed_replaces_no_profile(command, tmp_path, name, how, cause):
    (tmp_path / "out.yaml").write_text(SERVING)
    assert cause in command(name, status=2, **how)
    assert {path.name: path.read_text() for path in tmp_path.glob("out*")} == {"out.yaml": SERVING}


@ON_ONE_ENGINE
@pytest.mark.parametrize("config", [SERVING, "rules: [{index: '*', profile: rrf}]"], ids=["profile", "rule"])
def test_a_fit_that_failed_replaces_no_profile_in_a_copy_of_the_config(command, tmp_path, config):
    (tmp_path / "c.yaml").write_text(config)
    assert "too few" in command("tune", "--config", tmp_path / "c.yaml", queries=collection()[1][:9], status=2)
    assert not list(tmp_path.glob("out*"))


@ON_ONE_ENGINE
def test_judgments_with_other_ids_are_an_error_that_shows_both_kinds(command, tmp_path):
    (tmp_path / "skus").write_text("".join(f"q{topic} 0 SKU-{topic} 1\n" for topic in range(TOPICS)))
    printed = command("tune", "--judgments", tmp_path / "skus", grade=None, status=2)
    assert "judgments have ids such as 'SKU-0', and the hits such as 'd" in printed
    assert not list(tmp_path.glob("out*"))


@ON_ONE_ENGINE
def test_a_calibration_that_predicts_nothing_replaces_no_profile(command, tmp_path):
    rng = random.Random(0)
    judged = (f"q{q} 0 {doc['_id']} 1\n" for q in range(TOPICS) for doc in rng.sample(collection()[0], 100))
    (tmp_path / "random").write_text("".join(judged))
    (tmp_path / "out.yaml").write_text(SERVING)
    assert "no better than" in command("calibrate", "--judgments", tmp_path / "random", grade=None, status=2)
    assert (tmp_path / "out.yaml").read_text() == SERVING


@ON_ONE_ENGINE
@pytest.mark.thorough
def test_a_leg_of_noise_is_turned_down_wherever_it_stands(command, engine, index, tmp_path):
    rng = random.Random(2)
    noisy = [query | {"text": " ".join(f"w{rng.randrange(240)}" for _ in range(6))} for query in collection()[1][:50]]
    printed = command("tune", queries=noisy[:20])
    assert "Using one weight: lexical:text counts 0." in printed
    assert "likely that it should count less" in printed
    few = tuned(tmp_path)["weights"]["lexical:text"]
    assert "Using" in command("tune", queries=noisy)
    assert tuned(tmp_path)["weights"]["lexical:text"] <= few < tuned(tmp_path)["weights"]["knn:vec"] == 1
    cluster, query = Cluster(engine.url, tmp_path / "out.yaml"), noisy[0]
    as_auto = ids(cluster.search(index, body(query, fusion="auto")))
    swapped = {"query": {"hybrid": {"queries": [knn_query(query["vector"], 100), match(query["text"])]}}}
    assert ids(cluster.search(index, body(query))) == ids(cluster.search(index, swapped)) != as_auto


@pytest.mark.usually_on("opensearch")
@pytest.mark.thorough
def test_the_ranking_that_was_scored_is_the_ranking_that_the_proxy_serves(command, engine, index, tmp_path):
    best_are_dear = {"grade": lambda n: 3 * (n >= 4)}
    assert "Using learned" in command("tune", "--feature", "price", **best_are_dear)
    first = {path.name: path.read_bytes() for path in tmp_path.glob("out*") if path.suffix != ".svg"}
    assert (len(first), b"secret" in b"".join(first.values())) == (2, False)
    assert "<svg" in (tmp_path / "out.tuned.svg").read_text()
    if engine.name == "opensearch":
        command("tune", "--feature", "price", **best_are_dear)
        assert {path.name: path.read_bytes() for path in tmp_path.glob("out*") if path.suffix != ".svg"} == first

    moved = shutil.copytree(tmp_path, tmp_path.with_name(tmp_path.name + "-moved"))
    cluster, queries = Cluster(engine.url), read_dataset(tmp_path / "queries.jsonl").queries[:25]
    recorder = Recorder(cluster, index, Searches(read_fields(cluster, index)))
    study = Study(recorder.record(queries, Documents(fields=["price"]), lambda *_: None), [{"d0-0": 1}] * 25)
    others = [study.fit_weighting(np.arange(25), Choice({"profile": "auto"})), *map(Choice, study.grid()[::3])]
    with running_proxy("--config", moved / "out.yaml") as proxy:
        learned = load_config(moved / "out.yaml").profiles["tuned"]
        for place, query in enumerate(queries):
            assert ids(http(proxy.url, "POST", f"/{index}/_search", recorder.body(query))) == study.served(
                learned, place
            )
        other_legs = {"query": {"match": {"colour": "red"}}, "knn": knn([0.5] * DIMS), "fusion": "tuned"}
        with pytest.raises(
            Failed, match="fitted for knn:vec and lexical:text, but this search has knn:vec and lexical:colour"
        ):
            http(proxy.url, "POST", f"/{index}/_search", other_legs)
    for choice in others:
        profile = choice.profile()
        for place, query in enumerate(queries[:8]):
            assert ids(recorder.cluster.run(recorder.prepared(query).fused(profile))) == study.served(profile, place), (
                choice.settings
            )


@ON_ONE_ENGINE
@pytest.mark.thorough
def test_a_latency_budget_leaves_out_what_is_too_slow(command, monkeypatch, tmp_path):
    monkeypatch.setattr(latency, "median_times", lambda _, __, shapes, ___: {shape: sum(shape) for shape in shapes})
    assert "auto cut down to the budget" in command("tune", "--budget-ms", 45)
    assert tuned(tmp_path)["depth"] + tuned(tmp_path).get("refine", 0) <= 45
    assert "the quickest settings take 20.0 ms" in command("tune", "--budget-ms", 1, status=2)


@ON_ONE_ENGINE
@pytest.mark.parametrize("more", [(), ("--quantile", "uniform"), ("--quantile", "gaussian")])
@pytest.mark.thorough
def test_a_calibrated_score_is_a_chance_and_can_say_that_nothing_is_good(command, engine, index, tmp_path, more):
    printed = command("calibrate", *more)
    assert float(printed.partition("calibration error: ")[2][:5]) < 0.08
    cluster, queries = Cluster(engine.url, tmp_path / "out.yaml"), collection()[1]
    sure = [
        (hit, query)
        for query in queries
        for hit in hits(cluster.search(index, body(query, min_score=0.6, fusion="calibrated")))
    ]
    assert np.mean([hit["_id"].startswith(f"d{query['_id'][1:]}-") for hit, query in sure]) > 0.6
    nonsense = {"text": "nothing like it", "vector": [1, -1] * (DIMS // 2)}
    assert cluster.search(index, body(nonsense, min_score=0.6, fusion="calibrated"))["hits"]["total"]["value"] == 0
    assert all(0 <= score <= 1 for score in scores(cluster.search(index, body(queries[0]))))


@ON_ONE_ENGINE
@pytest.mark.thorough
def test_drift_shows_in_the_command_and_in_the_proxy(command, index, tmp_path):
    assert "calibration error" not in command("calibrate", grade=None)
    assert "No drift" in command("drift", grade=None, queries=collection()[1][::2])
    rng = random.Random(3)
    other_model = [query | {"vector": [rng.gauss() for _ in range(DIMS)]} for query in collection()[1]]
    rows = command("drift", grade=None, queries=other_model, status=1).splitlines()
    assert [row.split()[-1] for row in rows if row.startswith("calibrated")] == ["YES", "no"]
    with running_proxy("--config", tmp_path / "out.yaml") as proxy:
        for query in other_model[:40]:
            http(proxy.url, "POST", f"/{index}/_search", body(query))
        metrics = http(proxy.url, "GET", "/_esfusion/metrics")
    assert 'esfusion_score_drifted{leg="knn:vec",profile="calibrated"} 1.0\n' in metrics
    assert 'esfusion_score_drifted{leg="lexical:text",profile="calibrated"} 0.0\n' in metrics


def test_explain_shows_a_querys_class_and_weights(entry, five):
    fusion = {"method": "rrf", "weights": {"knn": 2, "lexical": 1}, "explain": True, "classes": True}
    for text, name, weights in (("fox E4012", "navigational", [3, 2]), ("why fox", "informational", [1, 2])):
        about = entry.search(five, summed(text, fusion=fusion))["fusion"]
        assert (about["class"], about["weights"]) == (name, weights)
    own = fusion | {"classes": {"transactional": {"patterns": ["fox"], "weights": {"knn": 0}}}}
    assert ids(entry.search(five, summed(fusion=own))) == list("43215")


@pytest.mark.parametrize(
    "fusion", [{"fitted": "/etc/hostname"}, {"method": "learned"}, {"normalize": "calibrated"}, {"probability": True}]
)
def test_a_request_cannot_name_a_file_or_do_without_one(entry, five, fusion):
    error = entry.refusal(five, summed(fusion=fusion))
    assert (error.status, f"fusion.{next(iter(fusion))}" in str(error)) == (400, True)


def test_fields_inside_objects_are_recorded_as_they_are_served(engine, make_index):
    docs, queries = collection()
    docs = [doc | {"about": {"price": doc["price"], "name": f"item {doc['_id']}"}} for doc in docs[:60]]
    index, cluster = make_index(engine, docs, dims=DIMS, space="cosine"), Cluster(engine.url)
    template = {"query": {"match": {"about.name": "{{query}}"}}, "knn": knn(queries[0]["vector"], 100)}
    recorder, query = Recorder(cluster, index, Searches(None, template)), Query("q", "item d7-3")
    study = Study(
        recorder.record([query], Documents(fields=["about.price"]), lambda *_: None), [{}], 10, ["about.price"]
    )
    served = ids(cluster.search(index, recorder.body(query) | {"fusion": "auto"}))
    assert (served[0], served) == ("d7-3", study.served(Choice({"profile": "auto"}).profile(), 0))


LEGS = [{"standard": {"query": match("{{query}}")}}, {"knn": knn([0.5] * DIMS, 100)}]
RESCORE = {"window_size": 100, "query": {"rescore_query": match("w1"), "rescore_query_weight": 10}}


@ON_ONE_ENGINE
@pytest.mark.parametrize(
    "retriever",
    [
        {"rrf": {"retrievers": LEGS, "min_score": 0.9}},
        {"rescorer": {"retriever": {"rrf": {"retrievers": LEGS}}, "rescore": RESCORE}},
    ],
)
def test_what_applies_after_fusion_is_scored_by_live_searches(engine, index, retriever):
    cluster, query = Cluster(engine.url), Query("q", "w3 w4")
    recorder, auto = Recorder(cluster, index, Searches(None, {"retriever": retriever})), Choice({"profile": "auto"})
    assert not recorder.shows_fused_list([query])
    recordings = recorder.record([query], Documents(), lambda *_: None)
    replayed, live = (Study(recordings, [{}], live=each) for each in (None, recorder.live([query])))
    served = ids(cluster.search(index, recorder.body(query) | {"fusion": "auto"}))
    assert replayed.served(auto.profile(), 0) != live.served(auto.profile(), 0) == served


@ON_ONE_ENGINE
def test_a_leg_that_finds_nothing_cannot_be_calibrated(command, tmp_path):
    legs = [LEGS[0], {"standard": {"query": {"match": {"absent": "{{query}}"}}}}]
    (tmp_path / "t.json").write_text(json.dumps({"retriever": {"rrf": {"retrievers": legs}}}))
    assert "lexical:absent finds nothing" in command("calibrate", "--template", tmp_path / "t.json", status=2)


def by_topic(texts):
    known = {query["text"]: query["vector"] for query in collection()[1]}
    return [known.get(text, [1] * DIMS) for text in texts]


@ON_ONE_ENGINE
@pytest.mark.parametrize(
    ("name", "profile"), [("calibrate", "calibrated"), pytest.param("tune", "tuned", marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("out", [pytest.param("new.yaml", marks=pytest.mark.thorough), "config.yaml"])
def test_a_fit_follows_the_rule_and_serving_it_keeps_text_searches_hybrid(
    engine, make_index, tmp_path, name, profile, out
):
    docs, queries = collection()
    more = {"properties": {"other": vector_field(engine, DIMS)}, "dims": DIMS, "space": "cosine"}
    index = make_index(engine, [doc | {"notes": "more text"} for doc in docs], shared="noted", **more)
    rule = {"index": f"{index}*", "text_fields": ["text"], "vector_field": "vec", "embedder": "topics"}
    embedders = {"topics": {"function": "tests.live.test_tuning:by_topic"}}
    config, out = tmp_path / "config.yaml", tmp_path / out
    config.write_text(yaml.safe_dump({"embedders": embedders, "rules": [rule]}))
    queries = queries[:32]
    (tmp_path / "q.jsonl").write_text("".join(json.dumps({"_id": q["_id"], "text": q["text"]}) + "\n" for q in queries))
    (tmp_path / "qrels").write_text("".join(f"q{t} 0 d{t}-{n} 1\n" for t in range(32) for n in range(EACH)))
    words = [name, tmp_path / "q.jsonl", "--judgments", tmp_path / "qrels", "--url", engine.url, "--index", index]
    assert main([*map(str, [*words, "--out", out, *(["--config", config] if out != config else [])])]) == 0

    served = load_config(out)
    if stored := served.profiles[profile].stored:
        assert list(stored.fitted.legs) == ["knn:vec", "lexical:text"]
    assert served.rule_for([index]).profile == (None if out == config else profile)
    chosen, query = {"fusion": profile} if out == config else {}, queries[0]
    with esfusion.OpenSearch(engine.url, fusion_config=out) as client:
        text_only = client.search(index=index, body={"query": match(query["text"])} | chosen)
        assert ids(text_only) == ids(client.search(index=index, body=body(query, fusion=profile)))
        assert ids(text_only) != ids(http(engine.url, "POST", f"/{index}/_search", {"query": match(query["text"])}))


KEPT = {
    "vector_field": "vec",
    "floor": {"lexical": 0.5, "knn": "none"},
    "dedup_by": "pair",
    "max_per": {"price": 3},
    "rerank": {"with": "length", "top": 2},
    "on_leg_failure": "degrade",
}


def by_chance(texts):
    return [[random.Random(f"{text}{n}").gauss() for n in range(DIMS)] for text in texts]


@ON_ONE_ENGINE
@pytest.mark.parametrize("way", ["tune", "calibrate"])
@pytest.mark.thorough
def test_a_fit_keeps_the_rules_other_settings_and_is_made_on_its_vectors(engine, make_index, tmp_path, capsys, way):
    """The rule's own vectors are noise, and its profile searches the good ones."""
    docs, queries = collection()
    docs = [doc | {"noise": by_chance([doc["_id"]])[0], "pair": n // 2} for n, doc in enumerate(docs)]
    more = {"properties": {"noise": vector_field(engine, DIMS)}, "dims": DIMS, "space": "cosine"}
    index, texts = make_index(engine, docs, shared="two-models", **more), [query["text"] for query in queries]
    rule = {"index": index, "text_fields": ["text"], "vector_field": "noise", "embedder": "by_chance"}
    config = {
        "upstream": engine.url,
        "embedders": {name: {"function": f"{__name__}:{name}"} for name in ("by_topic", "by_chance")},
        "rerankers": {"length": {"function": "tests.embedders:noting_reranker"}},
        "profiles": {"mine": {"method": "rrf", **KEPT}},
        "rules": [rule | {"profile": "mine", "also": [{"embedder": "by_topic", "vector_field": "vec"}]}],
    }
    given, out = tmp_path / "config.yaml", tmp_path / "out.yaml"
    given.write_text(yaml.safe_dump(config))
    # What is relevant is what only the good vectors can tell: each query's nearest documents.
    nearest = {"method": "rrf", "weights": [0, 1], "vector_field": "vec", "floor": "none"}
    cluster = Cluster(engine.url, given)
    texts = texts[: 32 if way == "calibrate" else 12]
    best = {text: ids(cluster.search(index, {"query": match(text), "fusion": nearest})) for text in texts}

    rows = [json.dumps({"query": text, "doc_id": id, "rating": 1}) for text in texts for id in best[text]]
    (tmp_path / "j.jsonl").write_text("\n".join(rows))
    assert main([*map(str, [way, tmp_path / "j.jsonl", "--index", index, "--config", given, "--out", out])]) == 0

    served = load_config(out)
    profile = served.profiles[served.rule_for([index]).profile]
    assert (profile.name != "mine", {key: profile.stated.get(key) for key in KEPT}) == (True, KEPT)
    if way == "calibrate":
        assert list(profile.stored.fitted.legs) == ["knn:vec", "lexical:text"]
    else:
        assert profile.rule.weights["lexical:text"] < profile.rule.weights["knn:vec"]
    # A fitted file does not suit a search of other fields, for which `auto` stands in.
    others = [{"multi_match": {"query": texts[0], "fields": ["text", "colour"]}}] * (way == "calibrate")
    for query in match(texts[0]), *others:
        response = Cluster(engine.url, out).search(index, {"query": query})
        assert len({hit["_source"]["pair"] for hit in hits(response)}) == len(hits(response)) == 10
    if way == "calibrate":
        capsys.readouterr()
        main(["doctor", "--config", str(out)])
        assert f"ok    profile calibrated on {index}: a fused search returns" in capsys.readouterr().out


@ON_ONE_ENGINE
def test_a_study_scores_with_the_cut_off_that_will_be_served(engine, index):
    cluster, query = Cluster(engine.url), Query("q", "w3 w4", collection()[1][1]["vector"])
    recorder = Recorder(cluster, index, Searches(read_fields(cluster, index)))
    recordings, floor = recorder.record([query], Documents(), lambda *_: None), {"knn": 0.99}
    served = ids(cluster.search(index, recorder.body(query) | {"fusion": {"profile": "auto", "floor": floor}}))
    grades, auto = [{id: 10 - rank for rank, id in enumerate(served)}], Choice({"profile": "auto"})
    without, cut = (
        Study(recordings, grades, admits={"floor": each}).score(auto, np.arange(1))[0] for each in (None, floor)
    )
    assert without < cut == pytest.approx(1)


@ON_ONE_ENGINE
def test_profiles_that_version_0_1_fitted_rank_as_they_did(engine, index):
    folder = Path(__file__).parents[1] / "fixtures" / "fitted-v1"
    cluster = Cluster(engine.url, folder / "config.yaml")
    for profile, pages in json.loads((folder / "rankings.json").read_text()).items():
        for query, page in zip(collection()[1], pages, strict=False):
            response = cluster.search(index, body(query, fusion=profile))
            assert ids(response) == list(page), profile
            assert scores(response) == pytest.approx(list(page.values()), abs=1e-4)
