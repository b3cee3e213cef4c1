"""`esfusion embed`: what it embeds and what it sweeps, and that it leaves the application's index as it is."""

import base64
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import urllib3
import yaml

from esfusion.cli import main
from esfusion.corpus import backfill
from esfusion.vectors import making, sweep
from tests.clocks import Clock
from tests.deploy.files import DEPLOY
from tests.indices import hits, ids, match
from tests.vectors.common import THREE, one_engine, same_text, two_engines, wait_until


def test_it_embeds_only_what_has_changed_and_writes_nothing_to_the_index(shop, model):
    many = {str(n): f"item {n}" for n in range(150)}
    mappings = {"dynamic": "strict", "properties": {"text": {"type": "text"}, "price": {"type": "integer"}}}
    shop.create(many | {"empty": {"price": 1}}, {"number_of_shards": 2}, mappings, aliases={f"{shop.name}-alias": {}})
    shop.call("PUT", "_block/write")
    before = shop.footprint()
    assert "Would embed 150 documents of 151, with 1,090 characters" in shop.embed("--dry-run")
    assert (model.texts, shop.entries()) == ([], [])
    assert "Embedded 150 documents, of 151 examined" in shop.embed()
    assert shop.footprint() == before
    assert shop.states() == dict.fromkeys(many, "fresh") | {"empty": "missing"}
    assert sorted(model.texts) == sorted(many.values())

    model.reset()
    shop.call("PUT", "_settings", {"blocks.write": False})
    for id_, change in {
        "1": {"text": "Pink Flamingo"},
        "2": {"text": None},
        "3": {"price": 5},
        "4": {"text": "item 5"},
    }.items():
        shop.call("POST", f"_update/{id_}", {"doc": change})
    assert "Set aside the vectors of 3 documents" in shop.embed()
    assert model.texts == ["Pink Flamingo"]
    assert [shop.states()[id_] for id_ in "1234"] == ["fresh", "missing", "fresh", "fresh"]


def test_the_vector_index_is_hidden_holds_no_text_and_can_be_deleted(shop, open_entry):
    shop.create(THREE)
    shop.rule["vector_index"] = {"name": f"{shop.name}-ours", "shards": 2, "replicas": 0}
    shop.embed()
    name, entry = shop.vector_index(), open_entry()
    assert name.startswith(f"esfusion-vectors-{shop.name}-ours-")
    assert name not in shop.call("GET", "/*/_settings/index.uuid")
    assert shop.call("GET", f"/{name}/_search")["_shards"]["total"] == 2
    stored = [value for each in shop.entries() for (value,) in each.hit["fields"].values()]
    assert b"heater" not in b"".join(base64.b64decode(each + "==") for each in stored)
    assert ids(entry.find(same_text("garden hose"))) == ["2"]

    shop.call("DELETE", f"/{name}")
    for _ in range(2):
        response = entry.find({"query": match("hose")})
        assert (ids(response), response["fusion"]["failed_legs"]) == (["2"], ["knn"])
    shop.embed()
    assert ids(entry.find(same_text("garden hose"))) == ["2"]


@one_engine
def test_another_model_gets_an_index_of_its_own_and_another_prefix_new_entries(shop, model):
    shop.create(THREE)
    shop.embed()
    first, shop.rule["embedder"] = shop.vector_index(), "two"
    shop.embed()
    assert shop.vector_index() != first
    assert shop.is_all_fresh(model="two")
    shop.embedders["two"]["document_prefix"] = "passage: "
    shop.embed()
    assert shop.is_all_fresh(model="two", text=lambda source: "passage: " + source["text"])
    assert sum(not each.gone_at for each in shop.entries()) == 3
    model.reset()
    shop.embedders["two"] |= {"query_prefix": "query: ", "timeout": 9, "url": model.url + "?moved"}
    del shop.rule["vector_field"]
    shop.embed()
    assert model.texts == []


def test_a_rebuild_is_fused_at_once_and_makes_no_model_call(shop, model, open_entry, way):
    shop.rule["index"] = shop.name
    shop.create(THREE, name=f"{shop.name}-1", aliases={shop.name: {}})
    shop.embed()
    entry = open_entry(way)
    assert ids(entry.find(same_text("wool socks"))) == ["3"]

    shop.create(THREE, {"number_of_shards": 2}, name=f"{shop.name}-2")
    swap = [{"add": {"index": f"{shop.name}-2", "alias": shop.name}}, {"remove_index": {"index": f"{shop.name}-1"}}]
    shop.call("POST", "/_aliases", {"actions": swap})
    response = entry.find(same_text("wool socks"))
    assert ([(hit["_index"], hit["_id"]) for hit in hits(response)], "fusion" in response) == (
        [(f"{shop.name}-2", "3")],
        False,
    )

    model.reset()
    shop.call("DELETE", f"/{shop.name}-2")
    shop.create()  # for a minute it is empty, and all its vectors are set aside
    assert "Set aside the vectors of 3 documents" in shop.embed()
    shop.call("PUT", "_doc/3", {"text": "wool socks"})
    shop.call("PUT", "_doc/new", {"text": "garden hose"}, refresh="true")
    assert ids(entry.find(same_text("wool socks"))) == ["3"]
    assert "Copied the vectors of 2 documents" in shop.embed()
    assert (model.texts, shop.states()) == ([], {"3": "fresh", "new": "fresh"})


@two_engines
def test_an_entry_is_erased_after_its_grace_but_not_while_an_index_is_closed(shop, monkeypatch):
    shop.create(THREE, name=f"{shop.name}-a")
    shop.create({"4": "hat"}, name=f"{shop.name}-b")
    shop.rule["index"] = f"{shop.name}-*"
    arguments = ("--index", f"{shop.name}-*")
    shop.embed(*arguments)
    shop.call("DELETE", f"/{shop.name}-a/_doc/1")
    shop.call("POST", f"/{shop.name}-b/_close")
    assert "did not sweep" in shop.embed(*arguments)
    assert not any(each.gone_at for each in shop.entries())
    shop.call("POST", f"/{shop.name}-b/_open", wait_for_active_shards=1)
    for _ in range(2):
        shop.embed(*arguments)
        assert {each.id: bool(each.gone_at) for each in shop.entries()} == {
            "1": True,
            "2": False,
            "3": False,
            "4": False,
        }
    monkeypatch.setattr(sweep, "GRACE_SECONDS", 0)
    shop.embed(*arguments)
    assert sorted(each.id for each in shop.entries()) == ["2", "3", "4"]


@two_engines
def test_odd_documents_and_an_index_that_cannot_be_read_stop_nothing_else(shop, model, monkeypatch):
    shop.create(THREE, {"blocks.read": False}, name=f"{shop.name}-blocked")
    shop.call("PUT", f"/{shop.name}-blocked/_settings", {"blocks.read": True})
    shop.create(settings={"number_of_shards": 3}, mappings={"dynamic": False, "_routing": {"required": True}})
    odd = [b'\xef\xbb\xbf{"text":"marked"}', b'{"text":"a\xc0\x80b"}', b'{"text":"half \\ud83d","z":1e400}']
    for number, source in enumerate(odd):
        shop.call("PUT", f"_doc/a%2F{number}", source, routing="r")
    status, printed = shop.command("embed", "--index", f"{shop.name}*")
    assert (status, f"{shop.name}-blocked" in printed) == (2, True)
    assert sorted(each.id for each in shop.entries()) == ["a/0", "a/1", "a/2"]
    shop.call("PUT", f"/{shop.name}-blocked/_settings", {"blocks.read": False})


@one_engine
def test_a_text_of_too_many_passages_is_refused_before_the_model_reads_it(shop, model, monkeypatch):
    monkeypatch.setattr(making, "MOST_PASSAGES", 5)
    shop.rule["passages"] = {"characters": 80}
    shop.create({"1": "A short text.", "2": "It goes on and on. " * 19, "3": "It goes on. " * 1000})
    status, printed = shop.command("embed")
    assert (status, printed.count("passages"), model.texts) == (1, 2, ["A short text."])


@one_engine
def test_a_cluster_without_sequence_numbers_is_an_error_in_a_dry_run_too(shop, tap):
    shop.create(THREE)
    tap.before = lambda seen: "/_stats" in seen.path and (404, {})
    for more in ((), ("--dry-run",)):
        status, printed = shop.command("embed", "--url", tap.url, *more)
        assert (status, "no sequence numbers" in printed) == (2, True)


@pytest.mark.usually_on("opensearch")
def test_changes_are_read_from_primaries_since_a_replica_of_segments_may_lag(shop, tap):
    shop.create(THREE, {"replication.type": "SEGMENT"} if shop.engine.is_opensearch else {})
    for _ in range(2):
        shop.embed("--url", tap.url)
    reads = [seen.params.get("preference", "") for seen in tap.seen if seen.path.endswith("/_search")]
    assert len(reads) > 2
    assert all(each.endswith("_primary") == shop.engine.is_opensearch for each in reads)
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
def test_a_model_that_changes_its_dimensions_is_named(shop, model, monkeypatch):
    shop.create(THREE)
    shop.embed()
    shop.call("PUT", "_doc/4", {"text": "hat"})
    monkeypatch.setattr("benchmarks.embedding_service.DIMENSIONS", 8)
    status, printed = shop.command("embed")
    assert (status, "does not take the vectors of [one]" in printed) == (2, True)


@one_engine
def test_an_alias_is_followed_with_its_filter_and_text_is_found_where_the_mapping_takes_it_from(shop, open_entry):
    fields = {
        "all": {"type": "text", "fields": {"plain": {"type": "text"}}},
        "item": {"properties": {"name": {"type": "keyword", "copy_to": "all"}}},
    }
    docs = {"1": {"item": {"name": "hose"}, "all": ["green", "long"], "ours": True}, "2": {"all": "theirs"}}
    aliases = {shop.name: {"filter": {"term": {"ours": True}}}}
    shop.create(docs, mappings={"properties": fields}, name=f"{shop.name}-1", aliases=aliases)
    shop.rule |= {"index": shop.name, "text_fields": ["all.plain"]}
    shop.embed()
    assert shop.model.texts == ["hose green\nlong"]
    assert ids(open_entry().find({"query": {"match": {"all.plain": "red"}}, "fusion": {"floor": "none"}})) == ["1"]


@two_engines
def test_an_applications_own_field_of_that_name_is_left_alone(shop, open_entry):
    shop.create({"1": {"text": "hose", "vec": "ours"}})
    shop.embed()
    assert [hit["_source"] for hit in hits(open_entry().find(same_text("hose")))] == [{"text": "hose", "vec": "ours"}]


@pytest.mark.usually_on("opensearch")
def test_a_data_stream_and_its_writes_after_a_rollover(shop, open_entry):
    if not shop.engine.is_opensearch:
        pytest.skip("the local Elasticsearch cannot delete a data stream")
    template = {"index_patterns": [shop.name], "data_stream": {}, "template": {"settings": {"number_of_replicas": 0}}}
    shop.call("PUT", f"/_index_template/{shop.name}", template)
    try:
        shop.call("POST", "_doc", {"@timestamp": 1, "text": "first"})
        shop.embed()
        shop.rule["embed_writes"] = True
        entry = open_entry()
        for text in ("second", "third"):
            entry.request("POST", f"/{shop.name}/_doc", {"@timestamp": 2, "text": text}, {"refresh": "true"})
            shop.call("POST", "_rollover")
        shop.embed()
        assert (list(shop.states().values()), shop.model.texts) == (["fresh"] * 3, ["first", "second", "third"])
        assert len(hits(entry.find(same_text("third")))) == 1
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
    assert sorted(model.texts) == sorted(docs.values())


@one_engine
def test_the_rate_is_kept(shop, monkeypatch):
    shop.create({str(n): f"item {n}" for n in range(12)})
    monkeypatch.setattr(backfill, "time", SimpleNamespace(monotonic=Clock(), sleep=(pauses := []).append))
    shop.embed("--rate", 4)
    assert [round(pause) for pause in pauses] == [0, 1, 1]


@one_engine
def test_two_followers_keep_up_with_all_that_happens_and_stop_cleanly(shop):
    """The index maps its sub-field only at the first write."""
    shop.rule["text_fields"] = ["text.plain"]
    template = {"texts": {"match": "text", "mapping": {"type": "text", "fields": {"plain": {"type": "text"}}}}}
    shop.create({"0": {"other": 1}}, mappings={"properties": {}, "dynamic_templates": [template]})
    with shop.following() as first, shop.following() as second:
        wait_until(lambda: shop.model.texts)
        for number in range(20):
            shop.call("PUT", f"_doc/{number}", {"text": f"item {number}"})
        wait_until(shop.is_all_fresh)
        second.kill()
        shop.call("DELETE", "_doc/7")
        wait_until(lambda: [each.id for each in shop.entries() if each.gone_at] == ["7"])
        shop.call("DELETE", f"/{shop.vector_index()}")
        wait_until(shop.is_all_fresh)
    assert first.returncode == 0


@one_engine
def test_doctor_and_the_metrics_show_the_share_of_fresh_vectors(shop, connect):
    shop.create(THREE | {"4": "hat"})
    shop.rule["index"] = shop.name
    status, printed = shop.command("doctor")
    assert (status, "Run `esfusion embed`" in printed) == (1, True)
    shop.embed()
    status, printed = shop.command("doctor")
    assert (status, "100% of the documents have a fresh vector in esfusion-vectors-" in printed) == (0, True), printed
    assert "the embedder one made its vectors" in printed
    shop.call("POST", "_update/1", {"doc": {"text": "flamingo"}}, refresh="true")
    assert "75% of the documents" in shop.command("doctor")[1]
    metrics = connect("proxy", shop.engine.url, False, shop.config).request("GET", "/_esfusion/metrics")
    assert f'esfusion_fresh_vectors{{field="vec",index="{shop.name}"}} 0.75' in metrics
    shop.embedders["one"]["document_prefix"] = "passage: "
    status, printed = shop.command("doctor")
    assert (status, " 0% of the documents" in printed) == (1, True)


@one_engine
def test_the_pods_of_the_backfill_job_embed_all_documents_between_them(shop):
    shop.create(docs := {str(n): f"item {n}" for n in range(40)})
    (job,) = yaml.safe_load_all((DEPLOY / "kubernetes/backfill.yaml").read_text())
    *shell, script = job["spec"]["template"]["spec"]["containers"][0]["command"]
    command = [*shell, script.replace("/etc/esfusion/config.yaml", shop.config_file)]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = [{"PATH": path, "JOB_COMPLETION_INDEX": str(number)} for number in range(job["spec"]["completions"])]
    pods = [subprocess.Popen(command, env=os.environ | each) for each in variables]
    assert [pod.wait() for pod in pods] == [0] * 4
    assert (shop.is_all_fresh(), sorted(set(shop.model.texts) - {"a"})) == (True, sorted(docs.values()))


@one_engine
def test_a_document_that_the_cluster_cannot_read_is_listed(shop):
    if shop.engine.is_opensearch:
        pytest.skip("OpenSearch does not take such a document")
    shop.create(THREE)
    urllib3.request(
        "PUT", f"{shop.engine.url}/{shop.name}/_doc/4", body=b"text: hat", headers={"content-type": "application/yaml"}
    )
    shop.call("PUT", "_doc/5", {"text": "lamp"})
    status, printed = shop.command("embed")
    assert (status, "id '4', has no vector" in printed, "No text" in printed) == (1, True, False), printed
    assert sorted(each.id for each in shop.entries()) == list("1235")


@one_engine
def test_rules_that_share_a_vector_index_keep_each_others_entries(shop, open_entry):
    """`tune` splits a rule in this way."""
    shop.create(THREE)
    shop.create({"1": "hat"}, name=f"{shop.name}-other")
    shop.rule["vector_index"] = {"name": shop.name}
    shop.embed("--index", shop.rule["index"])
    shop.more = {"rules": [shop.rule | {"index": shop.name}, shop.rule]}
    assert ids(open_entry().find(same_text("garden hose"))) == ["2"]
    shop.embed()
    assert [each.gone_at for each in shop.entries()] == [None] * 4


@one_engine
def test_an_index_that_two_of_a_rules_aliases_lead_to_is_embedded_once(shop, model, capsys):
    aliases = [f"{shop.name}-read", f"{shop.name}-write"]
    shop.rule["index"] = aliases
    shop.create(THREE, aliases={name: {} for name in aliases})
    assert main(["embed", "--config", shop.config_file]) == 0
    assert "Embedded 3 documents, of 3 examined" in capsys.readouterr().out
    assert len(model.texts) == 3


@one_engine
def test_after_a_quota_the_counts_are_right_and_an_hours_wait_is_not_sat_out(shop, model):
    shop.create({"empty": ""} | {str(number): f"text {number}" for number in range(200)})
    model.before = lambda texts: (429, {"retry-after": "3600"})
    shop.embedders["one"]["model"] = shop.name  # which this process then leaves alone
    assert shop.command("embed")[0] == 2
    shop.embedders["one"]["model"] = "one"
    refusals = iter([(429, {"retry-after": "0.05"})] * 4)
    model.before = lambda texts: next(refusals, None) if "text 0" in texts else None
    printed = shop.embed()
    assert "Embedded 200 documents, of 201 examined" in printed
    assert "No text in 1 document\n" in printed
