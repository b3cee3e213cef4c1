import json
import subprocess
import sys
from itertools import islice
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from esfusion.corpus.documents import Corpus
from esfusion.errors import EsfusionError
from esfusion.models.embedder import Embedder

MODEL = "Xenova/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def embedder():
    return Embedder(MODEL)


def test_it_reproduces_the_vectors_of_a_published_collection(embedder, data):
    documents = list(islice(Corpus(data / "datasets" / "scifact"), 12))
    assert max(len(document.text.split()) for document in documents) > 256
    vectors = embedder.embed([document.text for document in documents])
    np.testing.assert_allclose(vectors, [document.vector for document in documents], atol=1e-3)


def test_a_vector_has_length_one_and_does_not_depend_on_its_batch(embedder):
    texts = ["tea", "a long sentence " * 200, "", "a cup of coffee"]
    together = embedder.embed(texts)
    np.testing.assert_allclose(together, [embedder.embed([text])[0] for text in texts], atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), 1, atol=1e-5)
    assert embedder.embed([]).shape == (0, 384)


def test_a_model_that_was_fetched_once_needs_no_hub(embedder, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args: pytest.fail("asked the hub"))
    assert Embedder(MODEL).dimensions == 384


def test_a_folder_is_named_by_its_full_path(embedder, monkeypatch):
    folder = Path(huggingface_hub.try_to_load_from_cache(MODEL, "tokenizer.json")).parent
    monkeypatch.chdir(folder)
    local = Embedder(".")
    assert local.name == str(folder.resolve())
    np.testing.assert_allclose(local.embed(["tea"]), embedder.embed(["tea"]), atol=1e-6)


def test_a_folder_without_a_model_names_the_missing_file(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps({}))
    with pytest.raises(EsfusionError, match=r"model\.onnx is missing"):
        Embedder(str(tmp_path))


def test_a_missing_package_names_the_extra():
    code = "import sys; sys.modules['onnxruntime'] = None; import esfusion.models.embedder"
    assert "[embed] extra" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_a_prefix_goes_before_each_text(embedder):
    np.testing.assert_array_equal(embedder.embed(["tea", "a"], "query: "), embedder.embed(["query: tea", "query: a"]))
