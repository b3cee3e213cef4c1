import json
import uuid

import pytest

from esfusion.cli import main
from esfusion.clients.cluster import Cluster
from esfusion.corpus.fields import rank_three_ways, read_fields
from esfusion.corpus.load import load
from esfusion.errors import EsfusionError

MODEL = "Xenova/all-MiniLM-L6-v2"
TEA = {"id": "007", "title": "Tea", "text": "hot", "vector": [1, 0], "price": 2, "kind": "soft drink"}
JUICE = {"id": 8, "title": "Juice", "text": "cold", "vector": [0, 1], "price": 2.5}
pytestmark = pytest.mark.usually_on("opensearch", "elasticsearch")


@pytest.fixture
def cluster(engine):
    return Cluster(engine.url)


@pytest.fixture
def index(cluster):
    name = f"load-{uuid.uuid4().hex[:8]}"
    yield name
    for each in indices(cluster, name):
        cluster.call("DELETE", f"/{each}")


@pytest.fixture
def write(tmp_path):
    def write(*records):
        path = tmp_path / "docs.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    return write


def ids(cluster, index, **body):
    return [hit["_id"] for hit in cluster.search(index, body)["hits"]["hits"]]


def indices(cluster, index):
    return list(cluster.call("GET", f"/{index}*"))


def test_documents_can_be_searched_filtered_and_added_to_at_once(cluster, index, write):
    load(cluster, index, write(TEA, JUICE), shards=2)
    fields = read_fields(cluster, index)
    assert (fields.text, fields.vector) == (("text",), "embedding")
    found = rank_three_ways(cluster, index, fields, "tea", [0.1, 1], size=5, profile="rrf")
    assert ([hit.id for hit in found.lexical], [hit.id for hit in found.vector]) == (["007"], ["8", "007"])
    assert ids(cluster, index, query={"range": {"price": {"gt": 2.2}}}) == ["8"]
    assert ids(cluster, index, query={"term": {"kind": "soft drink"}}) == ["007"]
    assert cluster.call("GET", f"/{index}/_doc/007")["_source"]["text"] == "hot"
    assert cluster.call("PUT", f"/{index}/_doc/9", {"text": "new"})["result"] == "created"
    health = cluster.call("GET", f"/_cluster/health/{index}")
    assert (health["status"], health["active_primary_shards"]) == ("green", 2)
    assert indices(cluster, index) == [index]


def test_numbers_are_compared_as_numbers_in_a_table_and_at_any_depth(cluster, index, write, tmp_path):
    (table := tmp_path / "docs.csv").write_text("id,text,price,area\na,tea,100,01234\nb,tea,20.25,98765\nc,tea,,1\n")
    load(cluster, index, table)
    assert ids(cluster, index, query={"range": {"price": {"gte": 100}}}) == ["a"]
    assert ids(cluster, index, query={"prefix": {"area": "012"}}) == ["a"]

    cheap = {"id": "a", "text": "tea", "metadata": {"price": 10}, "sizes": [{"litres": [1]}], "weight": "9"}
    dear = {"id": "b", "text": "tea", "metadata": {"price": 10.9}, "sizes": [{"litres": [1, 1.5]}], "weight": 10}
    load(cluster, f"{index}-json", write(cheap, dear))
    for field, above in (("metadata.price", 10.5), ("sizes.litres", 1.2), ("weight", 9.5)):
        assert ids(cluster, f"{index}-json", query={"range": {field: {"gt": above}}}) == ["b"]


def test_an_index_is_replaced_only_when_asked_and_keeps_its_aliases(cluster, index, write):
    load(cluster, index, write(TEA))
    cluster.call("PUT", f"/{index}/_alias/{index}-alias")
    with pytest.raises(EsfusionError, match="--replace"):
        load(cluster, index, write(JUICE))
    with pytest.raises(EsfusionError, match="is an alias"):
        load(cluster, f"{index}-alias", write(JUICE), replace=True)
    with pytest.raises(EsfusionError, match="not an index name"):
        load(cluster, f"{index}*", write(JUICE), replace=True)
    assert ids(cluster, index) == ["007"]
    load(cluster, index, write(JUICE), replace=True)
    assert ids(cluster, f"{index}-alias") == ["8"]


def test_a_refused_document_names_its_line_and_changes_nothing(cluster, index, write):
    bad = (TEA | {"year": 2020}, JUICE | {"year": "unknown"})
    with pytest.raises(EsfusionError, match=r"line 2 \(id '8'\).*year"):
        load(cluster, index, write(*bad))
    assert indices(cluster, index) == []
    load(cluster, index, write(JUICE))
    with pytest.raises(EsfusionError, match="refused"):
        load(cluster, index, write(*bad), replace=True)
    assert (indices(cluster, index), ids(cluster, index)) == ([index], ["8"])


def test_an_interrupted_load_leaves_nothing(cluster, index, write):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(cluster, index, write(TEA), progress=interrupt)
    assert indices(cluster, index) == []


def test_vectors_from_another_model_are_noticed(cluster, index, write):
    with pytest.raises(EsfusionError, match=r"have 2 dimensions, but .* makes 384"):
        load(cluster, index, write(TEA), embedder=MODEL)
    loaded = load(cluster, index, write(TEA | {"vector": [1] * 384}, JUICE | {"vector": None}), embedder=MODEL)
    assert "do not look like" in loaded.warnings[0]
    found = rank_three_ways(cluster, index, read_fields(cluster, index), "tea", [1] * 384, size=5, profile="rrf")
    assert len(found.vector) == 2


def test_the_command_says_when_there_are_no_vectors(engine, index, write, capsys):
    assert main(["load", str(write({"text": "tea"})), "--url", engine.url, "--index", index]) == 0
    out, err = capsys.readouterr()
    assert f"Loaded 1 document into {index}" in out
    assert "lexical search only" in err
