"""`esfusion embed`: what it embeds, and that it harms no document."""

import json
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import urllib3

from esfusion.corpus import backfill
from tests.clocks import Clock
from tests.entries import Failed
from tests.indices import vector_field

one_engine = pytest.mark.usually_on("elasticsearch")
two_engines = pytest.mark.usually_on("elasticsearch", "opensearch")
THREE = {"1": "kerosene heater", "2": "garden hose", "3": "wool socks"}


def once(action):
    """Returns a hook for the model that does something while the first document is being embedded."""
    pending = [action]
    return lambda texts: texts != ["a"] and pending and pending.pop()() and None


def test_it_adds_the_fields_and_then_embeds_only_what_has_changed(shop, model):
    many = {str(n): f"item {n}" for n in range(150)}
    mappings = {"dynamic": "strict", "properties": {"text": {"type": "text"}, "price": {"type": "integer"}}}
    shop.create(many | {"empty": {"price": 1}}, {"number_of_shards": 2}, mappings)
    assert "Would embed 150 documents of 151, with 1,090 characters" in shop.embed("--dry-run")
    assert (model.texts, "vec" in json.dumps(shop.call("GET", "_mapping"))) == ([], False)

    printed = shop.embed()
    assert "Embedded 150 documents, of 151 examined" in printed
    assert " left" in printed
    shop.call("POST", "_forcemerge", max_num_segments=1)
    assert shop.states() == dict.fromkeys(many, "fresh") | {"empty": "missing"}
    assert sorted(model.texts) == sorted(["a", *many.values()])

    model.reset()
    shop.call("POST", "_update/1", {"doc": {"price": 5}})
    shop.embed()
    assert model.texts == []
    shop.call("POST", "_update/1", {"doc": {"text": "Pink Garden Flamingo"}})
    shop.call("POST", "_update/2", {"doc": {"text": None}})
    shop.call("POST", "_update/3", {"doc": {"vec": None}})
    shop.embed()
    assert sorted(model.texts) == ["Pink Garden Flamingo", "item 3"]
    assert [shop.states()[id_] for id_ in "123"] == ["fresh", "missing", "fresh"]


@one_engine
def test_another_model_or_prefix_makes_every_vector_stale(shop, model):
    shop.create(THREE)
    shop.embed()
    shop.rule["embedder"] = "two"
    shop.embed()
    assert shop.is_all_fresh(model="two")
    shop.embedders["two"]["document_prefix"] = "passage: "
    shop.embed()
    assert shop.is_all_fresh(model="two", text=lambda source: "passage: " + source["text"])
    model.reset()
    shop.embedders["two"] |= {"query_prefix": "query: ", "timeout": 9, "url": model.url + "?moved"}
    shop.embed()
    assert model.texts == []


@two_engines
def test_a_document_keeps_its_bytes_routing_and_external_version(shop):
    shop.create(settings={"number_of_shards": 3}, mappings={"dynamic": False, "_routing": {"required": True}})
    values = [
        '"text":"caf\\u00e9 \\ud83d"',
        '"price":1.10',
        '"big":123456789012345678901234567890',
        '"z":{ "a" :\n1e400}',
    ]
    shop.call("PUT", "_doc/a%2Fb", f"{{{','.join(values)}}}".encode(), routing="r", version=7, version_type="external")
    shop.embed()
    stored = urllib3.request("GET", f"{shop.engine.url}/{shop.name}/_doc/a%2Fb?routing=r").data.decode()
    assert ",".join(values).replace("\n", " ") + ',"vec":[' in stored
    assert json.loads(stored)["_version"] == 7
    shop.call("PUT", "_doc/a%2Fb", {"text": "next"}, routing="r", version=8, version_type="external")


@two_engines
@pytest.mark.parametrize("gc_deletes", ["60s", "0s"])
def test_what_is_written_or_deleted_while_the_model_works_stands(shop, model, gc_deletes):
    shop.create(THREE | {"4": "old"}, {"gc_deletes": gc_deletes})

    def meanwhile():
        shop.call("PUT", "_doc/1", {"text": "flamingo"})
        shop.call("POST", "_update/2", {"doc": {"price": 5}})
        shop.call("DELETE", "_doc/3")
        shop.call("PUT", "_doc/4", {"text": "same version"}, version=1, version_type="external_gte")

    model.before = once(meanwhile)
    shop.embed()
    found = {id_: (source["text"], source.get("price")) for id_, source in shop.sources().items()}
    assert found == {"1": ("flamingo", None), "2": ("garden hose", 5), "4": ("same version", None)}
    assert shop.is_all_fresh()
    assert model.texts.count("garden hose") == 1


@one_engine
@pytest.mark.parametrize("forgets_deletes", [False, True])
def test_so_does_what_comes_between_the_last_look_and_the_write(shop, tap, forgets_deletes):
    shop.create(THREE)

    def meanwhile(seen):
        if b"external_gte" in seen.body:
            tap.before = None
            if forgets_deletes:  # as if the command had been suspended for a minute
                shop.call("PUT", "_settings", {"gc_deletes": "0s"})
            shop.call("PUT", "_doc/1", {"text": "flamingo"})
            shop.call("DELETE", "_doc/2")
            time.sleep(0.3 if forgets_deletes else 0)

    tap.before = meanwhile
    shop.embed("--url", tap.url)
    assert {id_: source["text"] for id_, source in shop.sources().items()} == {"1": "flamingo", "3": "wool socks"}
    assert shop.is_all_fresh()


@one_engine
def test_a_refused_text_is_reported_and_stops_nothing(shop, model):
    shop.create({str(n): f"item {n}" for n in range(40)})
    shop.embed()
    for id_, text in {"7": "poison", "8": "new", "9": "newer"}.items():
        shop.call("POST", f"_update/{id_}", {"doc": {"text": text}})
    status, printed = shop.command("embed")
    assert status == 1
    assert "id '7', has no vector: embedder [one] answered with status 400" in printed
    assert shop.states() == {str(n): "missing" if n == 7 else "fresh" for n in range(40)}


@one_engine
def test_an_outage_is_waited_out_as_asked_and_else_ends_the_command(shop, model):
    shop.create(THREE)
    shop.embed()
    shop.call("POST", "_update/1", {"doc": {"text": "flamingo"}})
    model.go_down()
    status, printed = shop.command("embed")
    assert (status, printed.count("Trying again")) == (2, 2)
    calls = []
    model.before = lambda texts: calls.append(time.monotonic()) or (len(calls) == 1 and (429, {"Retry-After": "0.3"}))
    shop.embed()
    assert calls[1] - calls[0] >= 0.3
    assert shop.is_all_fresh()


@one_engine
def test_a_model_of_other_dimensions_changes_nothing(shop):
    shop.create(THREE)
    shop.embed()
    shop.embedders["one"] = {"function": "tests.embedders:near_origin"}
    status, printed = shop.command("embed")
    assert status == 2
    assert "makes vectors of 2 dimensions, and vec holds 16" in printed
    assert shop.is_all_fresh()


@one_engine
@pytest.mark.parametrize(
    ("mappings", "reason"),
    [
        ({"_source": {"excludes": ["secret"]}}, "leaves fields out of `_source`"),
        ({"_source": {"includes": ["text"]}}, "leaves fields out of `_source`"),
        ({"_source": {"enabled": False}}, "leaves fields out of `_source`"),
        ({"properties": {"vec": {"type": "text"}}}, "vec is of type text"),
        ({"properties": {"vec_fingerprint": {"type": "long"}}}, "vec_fingerprint is of type long"),
    ],
)
def test_an_index_that_a_rewrite_would_harm_is_refused_before_any_is_written(shop, model, mappings, reason):
    shop.create(THREE, name=f"{shop.name}-a")
    shop.create(THREE, mappings=mappings, name=f"{shop.name}-b")
    before = shop.call("GET", f"/{shop.name}-*")
    status, printed = shop.command("embed", "--index", f"{shop.name}-*")
    assert (status, reason in printed) == (2, True)
    assert (model.texts, shop.call("GET", f"/{shop.name}-*")) == ([], before)


@pytest.mark.usually_on("opensearch")
def test_an_ingest_pipeline_does_not_run_again(shop):
    append = {"processors": [{"append": {"field": "runs", "value": "x"}}]}
    shop.call("PUT", f"/_ingest/pipeline/{shop.name}", append)
    try:
        shop.create(THREE, {"default_pipeline": shop.name})
        shop.embed()
        assert [source["runs"] for source in shop.sources().values()] == [["x"]] * 3
        shop.call("PUT", "_settings", {"final_pipeline": shop.name})
        assert f"its final_pipeline [{shop.name}] would run again" in shop.command("embed")[1]
    finally:
        shop.call("DELETE", f"/_ingest/pipeline/{shop.name}")


@one_engine
def test_an_alias_is_followed_with_its_filter_and_text_is_found_where_the_mapping_takes_it_from(shop):
    fields = {
        "all": {"type": "text", "fields": {"plain": {"type": "text"}}},
        "item": {"properties": {"name": {"type": "keyword", "copy_to": "all"}}},
    }
    docs = {"1": {"item": {"name": "hose"}, "all": ["green", "long"], "ours": True}, "2": {"all": "theirs"}}
    aliases = {shop.name: {"filter": {"term": {"ours": True}}}}
    shop.create(docs, mappings={"properties": fields}, name=f"{shop.name}-1", aliases=aliases)
    shop.rule |= {"index": shop.name, "text_fields": ["all.plain"], "vector_field": "item.vec"}
    shop.embed()
    assert shop.model.texts == ["a", "hose green\nlong"]
    assert shop.sources()["1"]["item"].keys() == {"name", "vec", "vec_fingerprint"}
    shop.embed()
    assert len(shop.model.texts) == 2


@pytest.mark.usually_on("opensearch")
def test_a_data_stream_and_its_writes_after_a_rollover(shop, connect):
    template = {"settings": {"index.knn": True, "number_of_replicas": 0}}
    shop.call(
        "PUT", f"/_index_template/{shop.name}", {"index_patterns": [shop.name], "data_stream": {}, "template": template}
    )
    try:
        shop.call("POST", "_doc", {"@timestamp": 1, "text": "first"})
        shop.embed()
        shop.rule["embed_writes"] = True
        entry = connect("sync", shop.engine.url, True, shop.config, keep=False)
        for text in ("second", "third"):
            entry.request("POST", f"/{shop.name}/_doc", {"@timestamp": 2, "text": text})
            shop.call("POST", "_rollover")
        assert list(shop.states().values()) == ["fresh"] * 3
    finally:
        shop.call("DELETE", f"/_data_stream/{shop.name}")
        shop.call("DELETE", f"/_index_template/{shop.name}")


@one_engine
@pytest.mark.parametrize("copies", [2, 3])
def test_slices_share_the_documents_out(shop, model, copies):
    docs = {str(n): f"item {n}" for n in range(40)}
    shop.create(docs, {"number_of_shards": 2})
    for copy in range(1, copies + 1):
        before = len(model.texts)
        shop.embed("--slice", f"{copy}/{copies}")
        assert 1 < len(model.texts) - before < 35
    assert sorted(model.texts) == sorted(["a", *docs.values()])


@one_engine
def test_the_rate_is_kept(shop, monkeypatch):
    shop.create({str(n): f"item {n}" for n in range(12)})
    monkeypatch.setattr(backfill, "time", SimpleNamespace(monotonic=Clock(), sleep=(pauses := []).append))
    shop.embed("--rate", 4)
    assert [round(pause) for pause in pauses] == [0, 1, 1]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@one_engine
def test_following_reads_only_the_changes_and_stops_cleanly(shop, tap):
    shop.create({str(n): f"item {n}" for n in range(100)})
    command = [sys.executable, "-m", "esfusion", "embed", "--config", shop.config_file, "--url", tap.url]
    with subprocess.Popen([*command, "--index", shop.name, "--follow"], stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: len(shop.model.texts) > 100 and shop.is_all_fresh())
            read = []
            tap.after = lambda seen, answer: read.extend(hit["_id"] for hit in answer.get("hits", {}).get("hits", ()))
            shop.call("PUT", "_doc/7", {"text": "flamingo"})
            wait_until(shop.is_all_fresh)
        finally:
            process.terminate()
        assert process.wait(30) == 0
    assert read == ["7"]


@one_engine
def test_a_dry_run_tells_of_vectors_that_would_be_replaced(shop):
    shop.create({"1": {"text": "x", "vec": [1] * 16}}, mappings={"properties": {"vec": vector_field(shop.engine, 16)}})
    assert "replace the vectors of 1 document, which have no fingerprint" in shop.embed("--dry-run")


@pytest.mark.usually_on("opensearch", "opensearch-3")
@pytest.mark.parametrize("is_alias", [False, True])
def test_an_opensearch_index_without_knn_is_copied_only_when_asked(shop, is_alias):
    if not shop.engine.is_opensearch:
        pytest.skip("Elasticsearch has no such setting")
    old = f"{shop.name}-1" if is_alias else shop.name
    aliases = {f"{shop.name}-red": {"filter": {"term": {"text": "red"}}}} | ({shop.name: {}} if is_alias else {})
    shop.create(
        THREE, {"index.knn": False, "number_of_shards": 2, "max_result_window": 7777}, name=old, aliases=aliases
    )
    shop.call("PUT", "_doc/4", {"text": "red"}, version=9, version_type="external", routing="r")
    shop.rule["index"] = shop.name
    status, printed = shop.command("embed")
    assert (status, "--copy" in printed) == (2, True)
    printed = shop.embed("--dry-run")
    assert "Would embed 4 documents" in printed
    assert (printed.count("you will need --copy"), "Embedding" in printed) == (1, False)

    kept = old if is_alias else f"{old}-before-knn"
    assert f"The old index is kept as {kept}" in shop.embed("--copy")
    assert list(shop.states().values()) == ["fresh"] * 4
    ((name, copy),) = shop.call("GET", flat_settings="true").items()
    assert (name, copy["aliases"]) == (f"{old}-knn", aliases | {shop.name: {}})
    assert [copy["settings"][f"index.{key}"] for key in ("max_result_window", "number_of_replicas")] == ["7777", "0"]
    assert (
        shop.call("PUT", "_doc/4", {"text": "x"}, version=10, version_type="external", routing="r")["result"]
        == "updated"
    )
    assert shop.call("GET", f"/{kept}/_count")["count"] == 4
    with pytest.raises(Failed, match="cluster_block"):
        shop.call("PUT", f"/{kept}/_doc/5", {"text": "would be lost"})


@pytest.mark.usually_on("opensearch")
def test_a_copy_that_fails_leaves_the_index_as_it_was(shop, tap):
    shop.create(THREE, {"index.knn": False})
    tap.before = lambda seen: seen.path == "/_aliases" and (403, {"error": "no"})
    assert shop.command("embed", "--copy", "--url", tap.url)[0] == 2
    assert list(shop.call("GET", f"/{shop.name}*")) == [shop.name]
    shop.call("PUT", "_doc/4", {"text": "writes work"})


@one_engine
def test_doctor_and_the_metrics_show_the_share_of_fresh_vectors(shop, connect):
    shop.create(THREE | {"4": "hat"})
    shop.rule["index"] = shop.name
    assert "`esfusion embed` can also add it" in shop.command("doctor")[1]
    shop.embed()
    assert "100% of the documents have a fresh vector in vec (4 of 4)" in shop.command("doctor")[1]
    shop.call("POST", "_update/1", {"doc": {"text": "flamingo"}}, refresh="true")
    status, printed = shop.command("doctor")
    assert (status, "75% of the documents" in printed) == (0, True)
    metrics = connect("proxy", shop.engine.url, False, shop.config).request("GET", "/_esfusion/metrics")
    assert f'esfusion_fresh_vectors{{field="vec",index="{shop.name}"}} 0.75' in metrics

    shop.embedders["one"]["document_prefix"] = "passage: "
    status, printed = shop.command("doctor")
    assert (status, " 0% of the documents" in printed) == (1, True)
    shop.rule["embedder"] = "two"
    status, printed = shop.command("doctor")
    assert (status, "4 vectors in vec are from another model" in printed) == (1, True)


@one_engine
def test_what_load_writes_under_a_rule_is_fresh(shop, model, tmp_path):
    (file := tmp_path / "docs.csv").write_text(f"id,title,text\n1,Hose,green\n2,Long,{'word ' * 400}\n")
    shop.rule["vector_field"] = "embedding"
    status, printed = shop.command("load", file)
    assert (status, "1 of the texts were cut short" in printed) == (0, True)
    assert "Hose green" in model.texts
    model.reset()
    shop.embed()
    assert model.texts == []

    shop.rule |= {"passages": True, "vector_field": "parts"}
    status, printed = shop.command("load", file, "--replace")
    assert (status, "cut short" in printed) == (0, False)
    assert [len(source["parts"]) > 2 for source in shop.sources().values()] == [False, True]
    model.reset()
    shop.embed()
    assert model.texts == []
