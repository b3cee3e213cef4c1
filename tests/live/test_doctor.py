"""`esfusion doctor` on open clusters. tests/security has it on secured ones."""

import json
import random
import socket
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from tests.embedders import CONFIG
from tests.engines import LiveEngine
from tests.indices import FIVE, vector_field
from tests.security.doctor import diagnose
from tests.security.secured import Authority
from tests.tap import tapping

MODELS = {"embedders": CONFIG["embedders"], "rerankers": {"length": {"function": "tests.security.secured:by_length"}}}
TEXT = {"text_fields": ["text"], "vector_field": "vec", "embedder": "origin"}
SCORES = {"best": [0, 1], "queries": 9, "mean": 0.5, "deviation": 1, "quantiles": [0, 1]}


@pytest.fixture
def opensearch(engines):
    return LiveEngine("opensearch", engines("opensearch"), True)


@pytest.fixture
def index(opensearch, make_index):
    return make_index(opensearch, FIVE, shared="five")


@pytest.fixture
def doctor(opensearch, tmp_path, capsys):
    return lambda config, *more, url=opensearch.url: diagnose(tmp_path, capsys, config, "--upstream", url, *more)


def fitted(folder, *legs):
    path = folder / f"{'-'.join(legs)}.json"
    path.write_text(json.dumps({"version": 1, "legs": dict.fromkeys(legs, SCORES)}))
    return {"method": "combsum", "normalize": "quantile", "fitted": str(path)}


def test_a_sound_config_passes_and_nothing_is_changed(doctor, engine, five, tap, tmp_path):
    profiles = {
        "rich": {"method": "rrf", "dedup_by": "product", "rerank": {"with": "length", "fields": ["te*"]}},
        "tuned": fitted(tmp_path, "lexical:text", "knn:vec"),
    }
    trial = {"type": "split", "index": five, "arms": ["tuned", "compat", "auto"], "log": "logs/trial.jsonl"}
    rules = [{"index": five, "profile": "rich", **TEXT}]
    found = doctor(MODELS | {"profiles": profiles, "rules": rules, "experiments": {"trial": trial}}, url=tap.url)
    assert found.status == 0
    # The local Elasticsearch has no `GET /`.
    assert found.subjects("warn") == ([] if engine.is_opensearch else ["engine"])
    assert found.says(
        "ok" if engine.is_opensearch else "warn", "engine", "OpenSearch" if engine.is_opensearch else "8."
    )
    assert found.says("ok", f"index {five}", "2 dimensions of the embedder origin")
    for name in ("rich", *trial["arms"]):
        assert found.says("ok", f"profile {name} on {five}", "a fused search returns")
    assert all(seen.method == "GET" or seen.path.endswith(("/_search", "/_msearch")) for seen in tap.seen)
    assert not list(tmp_path.rglob("logs"))


def test_native_is_a_problem_only_where_the_cluster_lacks_it_and_the_config_uses_it(doctor, engine, five):
    assert doctor({}, "--index", five, url=engine.url).says("ok", "native fusion", "the cluster")
    found = doctor({"rules": [{"index": five, "profile": "native"}]}, url=engine.url)
    if not engine.is_opensearch:
        assert found.says("warn", "native fusion", "licence: basic", f"the rule for {five}", "`compat`")
    elif found.status:  # the local OpenSearch 3 has no `hybrid`, and the official image has
        assert engine.name == "opensearch-3"
        assert found.says("fail", "native fusion", f"the rule for {five}", "neural-search")
    else:
        assert found.says("ok", f"profile native on {five}", "returns 5 hits")


@pytest.mark.parametrize(
    ("change", "level", "words"),
    [
        ({"vector_field": "vector"}, "fail", "or name its own vectors as `vector_field`: vec"),
        ({"vector_field": "price"}, "fail", "is of type integer"),
        ({"text_fields": ["text", "body"]}, "fail", "body, from `text_fields`, is no field"),
        ({"text_fields": ["price"]}, "fail", "is of type integer"),
        ({"text_fields": ["text", "colour"]}, "warn", "only its whole value matches"),
    ],
)
def test_a_rules_fields_must_exist_with_the_right_types(doctor, index, change, level, words):
    found = doctor(MODELS | {"rules": [{"index": index, **TEXT, **change}]})
    assert found.says(level, f"index {index}", words)
    assert found.status == (level == "fail")


def test_each_fault_of_a_profile_is_named(doctor, index, tmp_path):
    faults = {
        "dedup": ({"dedup_by": "sku"}, "sku, from `dedup_by`, is no field"),
        "dedup-text": ({"dedup_by": "text"}, "is of type text"),
        "rerank": ({"rerank": {"with": "length", "fields": ["body"]}}, "body, from `rerank.fields`"),
        "no-text": ({"rerank": {"with": "length", "fields": ["price"]}}, "no hit has text"),
        "refitted": (fitted(tmp_path, "lexical:text", "knn:embedding"), "there is no embedding"),
        "three-fitted": (fitted(tmp_path, "lexical:text", "knn:vec", "knn:vec#2"), "was fitted for"),
        "three-weights": ({"method": "rrf", "weights": [1, 2, 3]}, "3 weights for 2 legs"),
    }
    config = {
        "profiles": {name: settings for name, (settings, _) in faults.items()},
        "experiments": {"all": {"type": "split", "index": index, "arms": list(faults), "log": "log"}},
    }
    found = doctor(MODELS | config | {"rules": [{"index": index, **TEXT}]})
    assert found.status == 1
    for name, (_, words) in faults.items():
        assert found.says("fail", f"profile {name} on {index}", words)
    # Without the rule, the application may well send three legs.
    assert doctor(MODELS | config).says("warn", f"profile three-weights on {index}", "a search of your own")


def test_each_fault_of_an_index_is_named(doctor, opensearch, make_index, index):
    wide = make_index(opensearch, [], dims=3, settings={"max_result_window": 40})
    plain = make_index(opensearch, [], properties={"vec": {"type": "float"}})
    nested = {
        "parts": {"type": "nested", "properties": {"part": vector_field(opensearch, 2)}},
        "vec": {"type": "float"},
    }
    chunked = make_index(opensearch, [{"text": "fox", "parts": [{"part": [1, 2]}]}], properties=nested)
    rules = [{"index": wide, **TEXT}, {"index": "test-none-*", "profile": "rrf"}, {"index": wide, "profile": "rrf"}]
    named = ["test-missing", plain, chunked, f"{index},{plain}"]
    found = doctor(MODELS | {"rules": rules}, *(f"--index={name}" for name in named))
    assert found.says("fail", f"index {wide}", "vec has 3 dimensions, and the embedder origin makes 2")
    assert found.says("fail", f"profile auto on {wide}", "depth of 50", "max_result_window of 40")
    assert found.says("warn", f"index {wide}", "an earlier rule covers it")
    assert found.says("fail", "index test-none-*", "matches no index")
    assert found.says("fail", "index test-missing", "matches no index")
    assert found.says("fail", f"index {plain}", "has no indexed vector field")
    assert found.says("ok", f"profile auto on {chunked}", "returns 1 hit")
    assert found.says("warn", f"index {index},{plain}", f"vec is missing from {plain}")
    assert found.says("ok", f"profile auto on {index},{plain}", "returns 5 hits")


def test_fields_that_are_not_indexed_are_left_out_of_the_search(doctor, engines, make_index):
    engine = LiveEngine("elasticsearch", engines("elasticsearch"), False)
    unindexed = {"a": {"type": "dense_vector", "dims": 2, "index": False}, "b": {"type": "text", "index": False}}
    index = make_index(engine, FIVE, properties=unindexed)
    assert doctor({}, "--index", index, url=engine.url).says("ok", f"profile auto on {index}", "returns 5 hits")


def test_a_failure_that_a_profile_would_hide_is_not_a_success(doctor, opensearch, index):
    def lose_a_shard(seen, answer):
        for each in answer.get("responses", ()):
            each["_shards"] |= {"successful": 0, "failed": 1}

    with tapping(opensearch.url) as tap:
        tap.after = lose_a_shard
        assert doctor({}, "--index", index, url=tap.url).says("fail", f"profile auto on {index}", "only in part")


def test_rights_that_opensearch_keeps_apart_are_warnings(doctor, opensearch, index):
    with tapping(opensearch.url) as tap:
        kept = ("_msearch", "_search/pipeline", "_settings")
        tap.before = lambda seen: (
            (403, {"error": "no"}) if seen.path == "/" or any(map(seen.path.count, kept)) else None
        )
        found = doctor({}, "--index", index, url=tap.url)
    assert found.status == 0
    assert found.says("warn", "engine", "OpenSearch", "may not read its version")
    for right in ("use `_msearch`", "read search pipelines", "read index settings"):
        assert found.says("warn", "rights", f"may not {right}")
    assert found.says("ok", f"profile auto on {index}", "returns 5 hits")


def test_every_node_must_answer_and_belong_to_one_cluster(doctor, opensearch, engines, index):
    with tapping(opensearch.url) as twin, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{closed.getsockname()[1]}"
        found = doctor({}, "--index", index, url=f"{down},{opensearch.url},{twin.url}")
    assert found.subjects("fail") == [f"node {down}"]
    assert found.says("ok", "nodes", "one cluster")
    assert found.says("ok", f"profile auto on {index}", "returns")
    assert doctor({}, url=f"{opensearch.url},{engines('elasticsearch')}").says("fail", "nodes", "different clusters")
    secure = opensearch.url.replace("http:", "https:")
    assert doctor({}, url=secure).says("fail", f"node {secure}", "use http://")


@pytest.mark.parametrize("answer", [(200, {}), (200, []), (404, "no such page"), (400, {"error": "\x1b[2J\nok"})])
def test_a_server_that_is_no_cluster_fails(doctor, answer):
    with tapping(None) as tap:
        tap.before = lambda seen: answer
        found = doctor({}, url=tap.url)
    assert found.subjects("fail") == ["cluster"]
    assert "\x1b" not in found.text


def test_models_files_and_exposure_are_checked(doctor, index, tmp_path):
    authority, now = Authority(tmp_path), datetime.now(UTC)
    (tmp_path / "file").touch()
    config = {
        "listen": "0.0.0.0:9201",
        "forward_only": True,
        "upstream_tls": {"verify": False, "ca": authority.ca, **authority.issue(not_after=now + timedelta(days=3))},
        "embedders": {"lost": {"function": "no_such_module:embed"}},
        "rerankers": {"odd": {"function": "operator:add"}},
        "rules": [{"index": index, **TEXT, "embedder": "lost"}],
        "experiments": {
            "x": {"type": "shadow", "index": index, "arms": ["rrf", "auto"], "log": f"{tmp_path}/file/log"}
        },
    }
    found = doctor(config)
    assert found.subjects("warn") == ["listen", "upstream_tls", "forward_only", "upstream_tls.cert", f"index {index}"]
    assert found.subjects("fail") == ["experiment x", "embedder lost", "reranker odd"]
    assert found.says("ok", "upstream_tls.ca", "valid until")

    sound = doctor({"listen": "0.0.0.0:9201", "tls": authority.issue() | {"client_ca": authority.ca}}, "--index", index)
    assert sound.subjects("warn") == sound.subjects("fail") == []
    for tls, words in [
        (authority.issue(not_after=now - timedelta(days=1)), "expired on"),
        (authority.issue(not_before=now + timedelta(days=1)), "not valid until"),
        (authority.issue() | {"key": authority.issue()["key"]}, "cannot use"),
    ]:
        assert doctor({"tls": tls}).says("fail", "tls.cert", words)
    assert doctor({"upstream_tls": {"ca": "missing.pem"}}).subjects("fail") == ["upstream_tls.ca"]


def test_a_bad_config_or_url_exits_with_2(doctor):
    found = doctor({"profiles": {"p": {"method": "rff"}}})
    assert found.status == 2
    assert "did you mean rrf?" in found.text
    assert doctor({}, "--index", "").status == 2
    found = doctor({}, url="ftp://ann:hunter2@127.0.0.1")
    assert found.status == 2
    assert "hunter2" not in found.text


@pytest.mark.parametrize("shape", ["same name", "wider first", "narrower first", "overlap", "no text_fields", "native"])
def test_a_rule_that_cannot_make_text_searches_hybrid_fails(doctor, index, shape):
    start, end = f"{index[:-1]}*", f"*{index[1:]}"
    rules = {
        "same name": [{"index": index, "profile": "rrf"}, {"index": index, **TEXT}],
        "wider first": [{"index": start, "profile": "rrf"}, {"index": index, **TEXT}],
        "narrower first": [{"index": index, "profile": "rrf"}, {"index": start, **TEXT}],
        "overlap": [{"index": end, "profile": "rrf"}, {"index": start, **TEXT}],
        "no text_fields": [{"index": index, **TEXT, "text_fields": []}, {"index": index, **TEXT}],
        "native": [{"index": index, "profile": "native", **TEXT}],
    }
    found = doctor(MODELS | {"rules": rules[shape]})
    assert found.says("fail", f"index {index}", "hybrid search is off")
    assert len(found.subjects("fail")) == 1


def test_an_index_can_be_made_an_exception_to_a_wider_rule(doctor, index):
    for exception in ({"profile": "native"}, {**TEXT, "text_fields": []}, {**TEXT, "profile": "rrf"}):
        rules = [{"index": index, **exception}, {"index": f"{index[:-1]}*", **TEXT}]
        assert doctor(MODELS | {"rules": rules}).status == 0


def test_a_profile_that_was_fitted_for_other_fields_than_the_rules_fails(doctor, index, tmp_path):
    profiles = {"fit": fitted(tmp_path, "lexical:colour,text", "knn:vec")}
    found = doctor(MODELS | {"profiles": profiles, "rules": [{"index": index, "profile": "fit", **TEXT}]})
    assert found.says("fail", f"profile fit on {index}", "hybrid search is off")


def test_documents_without_vectors_are_counted(doctor, engine, make_index):
    none, some = make_index(engine, [{"text": "fox"}]), make_index(engine, [{"text": "fox"}, *FIVE])
    found = doctor(
        MODELS | {"rules": [{"index": none, **TEXT}]}, "--index", some, "--index", f"{none},{some}", url=engine.url
    )
    assert found.subjects("fail") == [f"index {none}", f"index {none},{some}"]
    assert found.says("fail", f"index {none}", f"no document of {none} has a vector in vec")
    assert found.says("warn", f"index {some}", "1 of 6 documents have no vector")


def bag_of_words(texts, model="one"):
    """A model that gives each word a direction of its own."""

    def direction(word):
        rng = random.Random(model + word)
        return [rng.gauss() for _ in range(64)]

    return [np.sum([direction(word) for word in text.split()], axis=0).tolist() for text in texts]


def another_model(texts):
    return bag_of_words(texts, "two")


@pytest.mark.parametrize("layout", ["plain", "with a title", "nested", "not in the source"])
def test_another_model_of_the_same_size_fails(doctor, engine, make_index, layout):
    rule, options = dict(TEXT), {}
    docs = [{"text": f"a{n} b{n}", "product": f"c{n} d{n} e{n}"} for n in range(40)]
    for doc in docs:
        (doc["vec"],) = bag_of_words([f"{doc['product']} {doc['text']}" if layout == "with a title" else doc["text"]])
        if layout == "nested":
            doc["parts"] = [{"words": doc["product"], "part": bag_of_words([doc["product"]])[0]}]
    if layout == "nested":
        options["properties"] = {"parts": {"type": "nested", "properties": {"part": vector_field(engine, 64)}}}
        rule["vector_field"] = "parts.part"
    if layout == "not in the source":
        options["mappings"] = {"_source": {"excludes": ["vec"]}}
    index = make_index(engine, docs, dims=64, **options)
    for function, level in (("bag_of_words", "ok"), ("another_model", "fail")):
        embedders = {"origin": {"function": f"tests.live.test_doctor:{function}"}}
        found = doctor({"embedders": embedders, "rules": [{"index": index, **rule}]}, url=engine.url)
        assert found.says(level, f"index {index}", "the embedder origin", "its vectors"), found.text
        assert found.status == (level == "fail")
