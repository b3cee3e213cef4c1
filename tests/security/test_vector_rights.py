"""Keeping vectors on a secured cluster, with the rights that the manual names and with fewer."""

import pytest

import esfusion
from esfusion.cli import main
from tests.embedders import near_origin
from tests.security.secured import write_config

INDEX = "kept-secured"


def test_embed_and_embed_writes_have_only_their_callers_rights(secured, tmp_path, monkeypatch, capsys):
    def key(*rights):
        role = {"indices": [{"names": [INDEX], "privileges": rights}]}
        return secured.admin("POST", "/_security/api_key", {"name": "k", "role_descriptors": {"k": role}})["encoded"]

    def embed(*rights):
        monkeypatch.setenv("ESFUSION_API_KEY", key(*rights))
        return main(["embed", "--config", str(path)])

    def client(*rights):
        options = {"ca_certs": secured.authority.ca, "fusion_config": path}
        return esfusion.Elasticsearch(secured.url, api_key=key(*rights), **options)

    def vector():
        return secured.admin("GET", f"/{INDEX}/_doc/1")["_source"].get("vec")

    rule = {"index": INDEX, "text_fields": ["text"], "vector_field": "vec", "embedder": "e", "embed_writes": True}
    config = {"upstream": secured.url, "upstream_tls": {"ca": secured.authority.ca}, "rules": [rule]}
    path = write_config(tmp_path, config | {"embedders": {"e": {"function": "tests.embedders:near_origin"}}})
    secured.admin("PUT", f"/{INDEX}/_doc/1", {"text": "heater"})

    assert embed("read", "manage") == 2
    assert "the cluster refuses to update it" in capsys.readouterr().err
    assert "vec" not in secured.admin("GET", f"/{INDEX}/_mapping")[INDEX]["mappings"]["properties"]
    assert embed("read", "write", "manage") == 0
    assert vector() == pytest.approx(near_origin(["heater"])[0])
    assert client("read").search(index=INDEX)["hits"]["hits"][0]["_source"] == {"text": "heater"}

    client("write", "view_index_metadata").update(index=INDEX, id="1", doc={"text": "hose"})
    assert vector() == pytest.approx(near_origin(["hose"])[0])
    client("write").update(index=INDEX, id="1", doc={"text": "flamingo"})
    assert vector() is None
