import json
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from esfusion.config.models import EmbedderSpec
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
    texts, published = [document.text for document in documents], [document.vector for document in documents]
    np.testing.assert_allclose(Embedder(EmbedderSpec(model=MODEL, precision="full")).embed(texts), published, atol=1e-3)
    assert 0.98 < (embedder.embed(texts) * published).sum(axis=1).min() < 0.9999  # so it runs in 8 bits


def test_a_vector_has_length_one_and_does_not_depend_on_its_batch(embedder):
    texts = ["tea", "a long sentence " * 200, "", "a cup of coffee"]
    together = embedder.embed(texts)
    np.testing.assert_array_equal(together, [embedder.embed([text])[0] for text in texts])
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
    code = "import sys; sys.modules['onnxruntime'] = None; import esfusion.models.encoder"
    assert "[embed] extra" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_a_prefix_goes_before_each_text(embedder):
    prefixed = Embedder(EmbedderSpec("e", MODEL, query_prefix="query: ", document_prefix="passage: "))
    np.testing.assert_array_equal(prefixed.embed(["tea", "a"]), embedder.embed(["query: tea", "query: a"]))
    np.testing.assert_array_equal(prefixed.embed(["tea"], documents=True), embedder.embed(["passage: tea"]))


def test_a_models_own_files_say_how_to_pool_and_where_to_cut(embedder, tmp_path):
    for name in ("tokenizer.json", "onnx/model.onnx"):
        (tmp_path / Path(name).name).symlink_to(huggingface_hub.try_to_load_from_cache(MODEL, name))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(
        '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}'
    )
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    text = "one two three four five six seven eight nine"
    stated = Embedder(str(tmp_path)).embed([text])
    np.testing.assert_array_equal(stated, Embedder(EmbedderSpec("e", MODEL, pooling="cls")).embed([text[:27]]))
    assert stated[0] @ embedder.embed([text[:27]])[0] < 0.9
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_max_tokens": true}')
    with pytest.raises(EsfusionError, match="pools by max_tokens"):
        Embedder(str(tmp_path))


def test_a_limit_that_the_model_cannot_take_is_refused_at_once():
    with pytest.raises(EsfusionError, match="cannot load the embedder"):
        Embedder(EmbedderSpec("e", MODEL, max_tokens=600))


@pytest.mark.parametrize("result", [None, [], [[]], [[1], [2]], [[float("nan")]], [["a"]], [1.0], {"a": 1}])
def test_what_is_no_vector_is_refused(result):
    with pytest.raises(EsfusionError, match=r"embedder \[mine\] did not give one vector"):
        Embedder(EmbedderSpec("mine", function=lambda texts: result)).embed(["a"])


def test_a_function_that_raises_is_a_clear_error_for_the_commands():
    with pytest.raises(EsfusionError, match=r"embedder \[mine\] raised ZeroDivisionError.*by zero"):
        Embedder(EmbedderSpec("mine", function=lambda texts: 1 / 0)).embed(["fox"])


def test_onnxruntime_is_told_to_send_no_telemetry():
    code = "import esfusion.models.network, os; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "1\n"
