"""Small graphs written out by hand, so that their tests need no torch."""

import math

import numpy as np

from jaxgrad._aten.ir import Definition, GraphInput, OpNode, Ref, Subgraph, Tensor
from jaxgrad._aten.model import Graph


def node(name, op, layer="", /, **arguments):
    """An argument that starts with "@" is a reference."""

    def read(value):
        if isinstance(value, tuple):
            return tuple(map(read, value))
        return Ref(value[1:]) if isinstance(value, str) and value.startswith("@") else value

    return OpNode(name, op, tuple((key, read(value)) for key, value in arguments.items()), layer)


def graph_of(definition, seed=0):
    rng = np.random.default_rng(seed)
    arrays = {each.path: rng.uniform(0.2, 0.9, each.shape) for each in definition.tensors}
    return Graph(definition, arrays)


def definition_with(*nodes, shape=(3,), dtype="float32", tensors=()):
    """Of one input, `x`, and with two modes that are alike."""
    program = Subgraph(nodes, Ref(nodes[-1].name))
    return Definition((GraphInput("x", shape, dtype),), False, tensors, program, program)


def single(*nodes, **options):
    return graph_of(definition_with(*nodes, **options))


def _convolutional(training):
    norm = {"running_mean": "@norm.running_mean", "running_var": "@norm.running_var"}
    norm |= {"weight": "@norm.weight", "bias": None, "momentum": 0.1, "eps": 1e-5}
    nodes = (
        node("rows", "sym_size", input="@x", dim=0),
        node("image", "view", input="@x", size=("@rows", 1, -1)),
        node("conv", "conv1d", "body.0", input="@image", weight="@body.0.weight", padding="same"),
        node("normed", "batch_norm", "norm", input="@conv", training=training, **norm),
        node("pooled", "max_pool1d_with_indices", input="@normed", kernel_size=(3,)),
        node("largest", "getitem", input="@pooled", index=0),
        node("flat", "view", input="@largest", size=("@rows", 2)),
        node("bounded", "clamp", input="@flat", min=-1, max=math.inf),
        node("dropped", "dropout", input="@bounded", p=0.25, train=training),
        node("y", "linear", "head", input="@dropped", weight="@head.weight", bias="@head.bias"),
        node("count", "add", input="@norm.num_batches_tracked", other=1),
    )
    if training:
        return Subgraph(nodes, Ref("y"), (("norm.num_batches_tracked", Ref("count")),))
    return Subgraph(nodes[:-1], Ref("y"))


CONVOLUTIONAL = Definition(
    inputs=(GraphInput("x", (3,), "float32"),),
    takes_keywords=False,
    tensors=(
        Tensor("body.0.weight", (2, 1, 2), "float32", "parameter", ("tied.weight",)),
        Tensor("norm.weight", (2,), "float32", "frozen"),
        Tensor("norm.running_mean", (2,), "float32", "statistic"),
        Tensor("norm.running_var", (2,), "float32", "statistic"),
        Tensor("norm.num_batches_tracked", (), "int64", "buffer"),
        Tensor("head.weight", (1, 2), "float32", "parameter"),
        Tensor("head.bias", (1,), "float32", "parameter"),
    ),
    evaluation=_convolutional(False),
    training=_convolutional(True),
)

_LAYER = {"has_biases": False, "num_layers": 1, "dropout": 0.0, "train": False}
_LAYER |= {"params": ("@rnn.input", "@rnn.hidden"), "bidirectional": False, "batch_first": True}
TEXT = Definition(
    inputs=(GraphInput("ids", (4,), "int64"), GraphInput("mask", (4,), "bool")),
    takes_keywords=True,
    tensors=(
        Tensor("words.weight", (5, 2), "float32", "parameter"),
        Tensor("rnn.input", (6, 2), "float32", "parameter"),
        Tensor("rnn.hidden", (6, 2), "float32", "parameter"),
    ),
    evaluation=Subgraph(
        (
            node("rows", "sym_size", input="@ids", dim=0),
            node("codes", "_to_copy", input="@ids", dtype="int32"),
            node("vectors", "embedding", "words", weight="@words.weight", indices="@codes"),
            node("start", "full", size=(1, "@rows", 2), fill_value=0.0),
            node("both", "gru", "rnn", input="@vectors", hx="@start", **_LAYER),
            node("states", "getitem", input="@both", index=0),
            node("weights", "unsqueeze", input="@mask", dim=-1),
            node("masked", "mul", input="@states", other="@weights"),
            node("sums", "sum", input="@masked", dim=(1,)),
            node("scores", "_softmax", input="@sums", dim=-1),
            node("y", "slice", input="@scores", dim=1, start=0, end=2**63 - 1),
        ),
        Ref("y"),
    ),
    training=None,
)
TEXT_ROWS = {"ids": np.array([[0, 4, 2, 2], [1, 3, 0, 0]]), "mask": np.tri(2, 4, 1, dtype=bool)}
