"""A BERT checkpoint as an ONNX graph, for the many models that are published without one."""

import json
from pathlib import Path
from typing import Any

from esfusion.errors import needs_extra

with needs_extra("embed"):
    import numpy as np
    from numpy.typing import NDArray
    from onnx import TensorProto, helper, numpy_helper
    from safetensors.numpy import load_file

# onnxruntime's own operators, each of which does the work of many standard ones in one pass.
FUSED = "com.microsoft"
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
ARCHITECTURE = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}


def read_bert_config(file: Path) -> dict[str, Any]:
    """The settings in a `config.json`. Raises ValueError if they describe something that `build` would get wrong."""
    config = {**ARCHITECTURE, "model_type": None, **json.loads(file.read_bytes())}
    for key, supported in ARCHITECTURE.items():
        if config[key] != supported:
            problem = f"it has no ONNX file, and its {key} is {config[key]!r}"
            raise ValueError(f"{problem}. Without one, only {supported!r} can run; export the model to ONNX")
    return config


def build(config: dict[str, Any], checkpoint: Path) -> bytes:
    """The graph gives a vector for each token, or a classifier's logits if the checkpoint is one."""
    graph = _Graph(config, {name.removeprefix("bert."): value for name, value in load_file(checkpoint).items()})
    lengths = graph.node("ReduceSum", "attention_mask", graph.constant(np.array([1])), keepdims=0)
    lengths = graph.node("Cast", lengths, to=TensorProto.INT32)
    states = _embeddings(graph)
    for layer in range(config["num_hidden_layers"]):
        states = _layer(graph, f"encoder.layer.{layer}", states, lengths)
    if "BertForSequenceClassification" in config.get("architectures", ()):
        first = graph.node("Gather", states, graph.constant(np.array(0)), axis=1)
        states = graph.dense("classifier", graph.node("Tanh", graph.dense("pooler.dense", first)))
    return graph.serialize(states)


class _Graph:
    """Collects nodes. Each method returns the name of the value that it adds."""

    def __init__(self, config: dict[str, Any], weights: dict[str, NDArray[Any]]) -> None:
        self.config = config
        self._weights = weights
        operators = [helper.make_opsetid("", 17), helper.make_opsetid(FUSED, 1)]
        # The onnx package's default version can be newer than onnxruntime reads.
        self._model = helper.make_model(helper.make_graph([], "bert", [], []), opset_imports=operators, ir_version=8)

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(self._model.graph.node)}"
        self._model.graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, value: NDArray[Any]) -> str:
        name = f"constant_{len(self._model.graph.initializer)}"
        self._model.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def weight(self, *names: str, transposed: bool = False) -> str:
        """The checkpoint's tensors of these names, joined into one."""
        for name in names:
            if name not in self._weights:
                raise ValueError(f"model.safetensors lacks the tensor {name}")
        joined = np.concatenate([self._weights.pop(name) for name in names], dtype=np.float32)
        return self.constant(joined.T if transposed else joined)

    def dense(self, name: str, states: str) -> str:
        product = self.node("MatMul", states, self.weight(f"{name}.weight", transposed=True))
        return self.node("Add", product, self.weight(f"{name}.bias"))

    def normalized_sum(self, name: str, left: str, right: str) -> str:
        scale, bias = self.weight(f"{name}.LayerNorm.weight"), self.weight(f"{name}.LayerNorm.bias")
        epsilon = self.config.get("layer_norm_eps", 1e-12)
        return self.node("LayerNormalization", self.node("Add", left, right), scale, bias, epsilon=epsilon)

    def serialize(self, output: str) -> bytes:
        graph = self._model.graph
        graph.input.extend(helper.make_tensor_value_info(i, TensorProto.INT64, ["texts", "tokens"]) for i in INPUTS)
        graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, None))
        return bytes(self._model.SerializeToString())


def _embeddings(graph: _Graph) -> str:
    words = graph.node("Gather", graph.weight("embeddings.word_embeddings.weight"), "input_ids")
    types = graph.node("Gather", graph.weight("embeddings.token_type_embeddings.weight"), "token_type_ids")
    start, end = graph.constant(np.array([0])), graph.node("Shape", "input_ids", start=1)
    positions = graph.node("Slice", graph.weight("embeddings.position_embeddings.weight"), start, end)
    return graph.normalized_sum("embeddings", graph.node("Add", words, types), positions)


def _layer(graph: _Graph, name: str, states: str, lengths: str) -> str:
    parts = [f"{name}.attention.self.{part}" for part in ("query", "key", "value")]
    weight = graph.weight(*(f"{part}.weight" for part in parts), transposed=True)
    bias = graph.weight(*(f"{part}.bias" for part in parts))
    heads = graph.config["num_attention_heads"]
    attended = graph.node("Attention", states, weight, bias, lengths, domain=FUSED, num_heads=heads)
    attended = graph.dense(f"{name}.attention.output.dense", attended)
    states = graph.normalized_sum(f"{name}.attention.output", attended, states)
    wide = graph.node("Gelu", graph.dense(f"{name}.intermediate.dense", states), domain=FUSED)
    return graph.normalized_sum(f"{name}.output", graph.dense(f"{name}.output.dense", wide), states)
