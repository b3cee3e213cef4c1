"""The vector index on a secured cluster, with the rights that the manual names and with fewer."""

import esfusion
from esfusion.cli import main
from tests.indices import ids, match
from tests.security.secured import serving, write_config

INDEX = "kept-secured"
KEEPER = ("read", "view_index_metadata", "monitor", "maintenance")
SEARCH = {"query": match("absent"), "fusion": {"floor": "none"}}


def test_the_keeper_only_reads_and_callers_of_the_proxy_need_no_new_right(secured, tmp_path, monkeypatch, capsys):
    def key(rights, on_vectors=()):
        indices = {INDEX: rights, "esfusion-vectors-*": on_vectors}
        role = {"indices": [{"names": [name], "privileges": each} for name, each in indices.items() if each]}
        return secured.admin("POST", "/_security/api_key", {"name": "k", "role_descriptors": {"k": role}})["encoded"]

    def embed(rights, on_vectors, *more):
        with monkeypatch.context() as patch:
            patch.setenv("ESFUSION_API_KEY", key(rights, on_vectors))
            return main(["embed", "--config", str(path), *more])

    def footprint():
        return secured.admin("GET", f"/{INDEX}"), secured.admin("GET", f"/{INDEX}/_doc/1")

    rule = {"index": INDEX, "text_fields": ["text"], "embedder": "e", "embed_writes": True}
    config = {"upstream": secured.url, "upstream_tls": {"ca": secured.authority.ca}, "rules": [rule]}
    path = write_config(tmp_path, config := config | {"embedders": {"e": {"function": "tests.embedders:near_origin"}}})
    secured.admin("PUT", f"/{INDEX}/_doc/1", {"text": "heater"})
    before = footprint()

    assert embed(KEEPER, ["read"]) == embed(KEEPER, ["read"], "--dry-run") == 2
    assert "esfusion-vectors-" in capsys.readouterr().err
    assert embed(KEEPER, ["all"]) == embed(KEEPER, ["all"]) == 0
    assert footprint() == before

    def client(*rights):
        options = {"ca_certs": secured.authority.ca, "fusion_config": path}
        return esfusion.Elasticsearch(secured.url, api_key=key(*rights), **options)

    assert ids(client(["read"], ["read"]).search(index=INDEX, body=SEARCH)) == ["1"]
    assert client(["read"]).search(index=INDEX, body=SEARCH).meta.headers["x-esfusion"] == "degraded; reason=no_vectors"
    assert client(["write"]).index(index=INDEX, id="2", document={"text": "hose"}, refresh=True)["result"] == "created"

    monkeypatch.setenv("ESFUSION_VECTOR_API_KEY", key([], ["all"]))
    with serving(tmp_path, config) as proxy:
        reader, writer = ({"authorization": f"ApiKey {key(each)}"} for each in (["read"], ["write", *KEEPER[:2]]))
        assert proxy.call("PUT", f"/{INDEX}/_doc/3?refresh", {"text": "socks"}, writer).status == 201
        assert sorted(ids(proxy.call("POST", f"/{INDEX}/_search", SEARCH, reader).body)) == ["1", "3"]
        assert proxy.call("POST", f"/{INDEX}/_search", SEARCH, {}).status == 401

        (name,) = secured.admin("GET", f"/esfusion-vectors-{INDEX}*?expand_wildcards=all")
        fused = {"retriever": {"rrf": {"retrievers": [{"standard": {}}] * 2}}}
        assert [proxy.call("POST", f"/{name}/_search", body, reader).status for body in (SEARCH, fused)] == [403, 403]
