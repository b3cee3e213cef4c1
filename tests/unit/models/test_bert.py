import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from esfusion.config.models import EmbedderSpec
from esfusion.errors import EsfusionError
from esfusion.models.embedder import Embedder
from esfusion.models.network import ModelFiles

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"


def test_a_checkpoint_gives_the_vectors_of_its_published_onnx_export(tmp_path):
    # In a folder, because the hub may also offer this model as ONNX.
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        (tmp_path / file).symlink_to(ModelFiles(CHECKPOINT).get(file))
    texts = ["tea", "", "How many people live in Berlin?", "a long sentence " * 200]
    expected = Embedder(EmbedderSpec(model="Xenova/all-MiniLM-L6-v2", precision="full")).embed(texts)
    np.testing.assert_allclose(
        Embedder(EmbedderSpec(model=str(tmp_path), precision="full")).embed(texts), expected, atol=1e-5
    )
    assert 0.95 < (Embedder(str(tmp_path)).embed(texts) * expected).sum(axis=1).min() < 0.9999


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mpnet"}, "model_type is 'mpnet'.*export the model to ONNX"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type is 'alibi'"),
        ({}, "lacks the tensor embeddings.word_embeddings.weight"),
    ],
)
def test_a_checkpoint_of_another_architecture_is_refused(tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", **change}))
    save_file({"other": np.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(EsfusionError, match=message):
        Embedder(str(tmp_path))
