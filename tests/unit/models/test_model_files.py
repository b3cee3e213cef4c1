"""A model runs as its own files say, or is refused by name. The graphs here are tiny, and the files as published."""

import json
import logging
import shutil
from functools import partial

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from esfusion.config.models import EmbedderSpec
from esfusion.errors import EsfusionError
from esfusion.models import network
from esfusion.models.embedder import Embedder
from esfusion.models.network import ModelFiles

rng = np.random.default_rng(0)
WORDS, PLACES, MIX, DENSE = (rng.normal(size=(rows, 16)).astype(np.float32) for rows in (30522, 600, 16, 16))
MODULES = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
MODULES += [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]


class Folder:
    def __init__(self, path):
        self.path = path
        (path / "onnx").mkdir(parents=True)
        shutil.copy(ModelFiles("Xenova/all-MiniLM-L6-v2").get("tokenizer.json"), path)
        settings = Tokenizer.from_file(str(path / "tokenizer.json"))
        settings.padding = settings.truncation = None
        self._tokenizer = settings.compile()
        self.graph()

    def graph(self, inputs=(), pooled=False, mix=MIX, **saving):
        nodes = [helper.make_node("Gather", ["words", "input_ids"], ["looked_up"])]
        if "position_ids" in inputs:
            nodes += [helper.make_node("Gather", ["places", "position_ids"], ["placed"])]
            nodes += [helper.make_node("Add", ["looked_up", "placed"], ["summed"])]
        nodes += [helper.make_node("MatMul", [nodes[-1].output[0], "mix"], ["token_embeddings"])]
        nodes += [
            helper.make_node("ReduceMax", ["token_embeddings"], ["sentence_embedding"], axes=[1], keepdims=0)
        ] * pooled
        given = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["texts", 2, "past", 8])
            if name.startswith("past")
            else helper.make_tensor_value_info(name, TensorProto.INT64, ["texts", "tokens"])
            for name in ("input_ids", *inputs)
        ]
        outputs = [
            helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None) for node in nodes[-1 - pooled :]
        ]
        tables = {"words": WORDS, "mix": mix} | ({"places": PLACES} if "position_ids" in inputs else {})
        graph = helper.make_graph(
            nodes, "tiny", given, outputs, [numpy_helper.from_array(table, name) for name, table in tables.items()]
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        onnx.save(model, self.path / "onnx/model.onnx", **saving)

    def write(self, name, content):
        (self.path / name).parent.mkdir(exist_ok=True)
        (self.path / name).write_text(json.dumps(content))

    def dense(self, activation):
        self.write("modules.json", [*MODULES, {"type": "sentence_transformers.models.Dense", "path": "2_Dense"}])
        self.write("2_Dense/config.json", {"activation_function": f"torch.nn.modules.activation.{activation}"})
        save_file({"linear.weight": DENSE, "linear.bias": DENSE[0]}, self.path / "2_Dense/model.safetensors")

    def states(self, text, first_place=None):
        ids = self._tokenizer.encode(text).ids
        return (WORDS[ids] + (0 if first_place is None else PLACES[first_place:][: len(ids)])) @ MIX

    def gives(self, text, expected, documents=False, precision="full", **settings):
        (vector,) = Embedder(EmbedderSpec(model=str(self.path), precision=precision, **settings)).embed(
            [text], documents
        )
        return np.allclose(vector, expected / np.linalg.norm(expected), atol=1e-5 if precision == "full" else 0.05)


@pytest.fixture
def model(tmp_path, monkeypatch):
    folder = Folder(tmp_path / "model")
    assets = partial(huggingface_hub.cached_assets_path, assets_dir=tmp_path / "assets")
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", assets)
    return folder


def test_its_prompts_are_used_unless_the_config_has_prefixes(model):
    model.write("config_sentence_transformers.json", {"prompts": {"query": "find: ", "passage": "text: "}})
    assert model.gives("tea", model.states("find: tea").sum(0))
    assert model.gives("tea", model.states("text: tea").sum(0), documents=True)
    assert model.gives("tea", model.states("tea").sum(0), query_prefix="")
    model.write("1_Pooling/config.json", {"pooling_mode": "mean", "include_prompt": False})
    assert model.gives("tea", model.states("find: tea")[3:].sum(0))
    model.write("config_sentence_transformers.json", {"prompts": {"all": "any: "}, "default_prompt_name": "all"})
    assert model.gives("tea", model.states("any: tea")[3:].sum(0), documents=True)


def test_a_dense_layer_follows_the_pooling(model):
    model.dense("Tanh")
    assert model.gives("green tea", np.tanh(DENSE @ model.states("green tea").mean(0) + DENSE[0]))


def test_a_graph_that_pools_for_itself_is_left_to_it(model):
    model.graph(pooled=True)
    model.dense("Tanh")
    assert model.gives("green tea", model.states("green tea").max(0))


@pytest.mark.parametrize(
    ("files", "tokens"),
    [({"modules.json": MODULES}, 512), ({"sentence_bert_config.json": {"max_seq_length": 300}}, 300), ({}, 256)],
)
def test_the_length_may_be_the_tokenizers(model, files, tokens):
    for name, content in (files | {"tokenizer_config.json": {"model_max_length": 512}}).items():
        model.write(name, content)
    words = ["tea"] * 250 + ["cup"] * 300
    assert model.gives(" ".join(words), model.states(" ".join(words[: tokens - 2])).sum(0))


@pytest.mark.parametrize(("kind", "first_place"), [("qwen3", 0), ("xlm-roberta", 2)])
def test_a_graph_gets_positions_and_an_empty_past(model, kind, first_place):
    model.graph(["position_ids", "past_key_values.0.key"])
    model.write("config.json", {"model_type": kind})
    assert model.gives("green tea", model.states("green tea", first_place).sum(0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.graph(["task_id"]), "wants the input task_id"),
        (lambda model: model.dense("GELU"), "2_Dense has .* another activation"),
        (lambda model: model.write("modules.json", [*MODULES, {"type": "a.Router", "path": "2"}]), "lists a Router"),
        (lambda model: model.write("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}), r"pools by cls\+mean"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(model, change, message):
    change(model)
    with pytest.raises(EsfusionError, match=message):
        Embedder(str(model.path))


def test_weights_that_are_kept_apart_are_downloaded_too(model, tmp_path, monkeypatch, caplog):
    model.graph(save_as_external_data=True, location="model.onnx_data")

    def download(name, file):  # as the hub's client keeps them
        (link := tmp_path / "snapshots/main" / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "blobs").mkdir(exist_ok=True)
        link.symlink_to(shutil.copy(model.path / file, tmp_path / "blobs" / str(hash(file))))
        return link

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        huggingface_hub, "try_to_load_from_cache", lambda name, file: tmp_path / "snapshots/main" / file
    )
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name: ["onnx/model.onnx"])
    expected = model.states("tea").sum(0)
    assert Embedder("some/model").embed(["tea"])[0] @ expected / np.linalg.norm(expected) > 0.999
    assert not caplog.records


def test_8_bits_are_made_once_and_leave_no_trace(model, monkeypatch):
    before, expected = sorted(model.path.rglob("*")), model.states("tea").sum(0)
    monkeypatch.setattr(logging.root, "handlers", [])
    assert model.gives("tea", expected, precision="auto")
    assert (sorted(model.path.rglob("*")), logging.root.handlers) == (before, [])
    monkeypatch.setattr(network, "_QUANTIZE", "raise SystemExit('quantized again')")
    assert 1e-4 < np.abs(Embedder(str(model.path)).embed(["tea"])[0] - expected / np.linalg.norm(expected)).max() < 0.05


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the damaged weights
def test_damaged_8_bits_are_made_again(model, tmp_path, caplog):
    expected = Embedder(str(model.path)).embed(["tea"])
    for name, damage in (("model.onnx", lambda data: data[:50]), ("model.onnx.data", lambda data: data[::-1])):
        (file,) = (tmp_path / "assets").rglob(name)
        file.write_bytes(damage(file.read_bytes()))
        np.testing.assert_array_equal(Embedder(str(model.path)).embed(["tea"]), expected)
    assert not caplog.records


def test_a_model_that_8_bits_spoil_runs_in_full(model, caplog, monkeypatch):
    mix = MIX.copy()
    mix[0] = 200  # for an input that is always 0, so that the weights that matter are rounded away
    model.graph(mix=mix)
    graph = onnx.load(model.path / "onnx/model.onnx")
    graph.graph.initializer[0].CopyFrom(numpy_helper.from_array(WORDS * (np.arange(16) > 0), "words"))
    onnx.save(graph, model.path / "onnx/model.onnx")
    full = Embedder(EmbedderSpec(model=str(model.path), precision="full"))
    np.testing.assert_array_equal(Embedder(str(model.path)).embed(["tea"]), full.embed(["tea"]))
    Embedder(str(model.path))  # which makes them once more, in case they were damaged
    monkeypatch.setattr(network, "_QUANTIZE", "raise SystemExit('quantized again')")
    Embedder(str(model.path))
    assert caplog.text.count("runs in full precision, which is slower: 8 bits change its results too much") == 3


def test_a_gpu_is_asked_for_if_onnxruntime_has_one(model, monkeypatch):
    asked, session = [], onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda graph, options, providers: asked.append(providers) or session(graph, options, providers[-1:]),
    )
    assert model.gives("tea", model.states("tea").sum(0))
    assert asked == [["CUDAExecutionProvider", "CPUExecutionProvider"]]
