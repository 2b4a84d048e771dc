"""A graph as a model, without torch: its inputs, its modes and its state."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._aten.ir import Tensor
from jaxgrad._aten.model import arrays_of
from jaxgrad._aten.ops import check_node
from jaxgrad._aten.run import run
from jaxgrad._aten.traits import id_limits
from jaxgrad._engine.network import Network
from jaxgrad._models.traits import traits_of
from tests.files.graphs import (
    CONVOLUTIONAL,
    TEXT,
    TEXT_ROWS,
    definition_with,
    graph_of,
    node,
    single,
)
from tests.helpers import assert_close, plain_grads, table


def shapes_of(model, **inputs):
    return jax.eval_shape(lambda: model(**inputs))


def test_variables_have_pytorchs_paths_and_their_kinds():
    network = Network(graph_of(CONVOLUTIONAL))
    assert network.is_stock
    assert network.parameters(None).paths == ("body.0.weight", "head.bias", "head.weight")
    statistics = network.param_set(network.indices(nnx.BatchStat)).paths
    assert statistics == ("norm.running_mean", "norm.running_var")
    assert not Network(graph_of(TEXT)).indices(nnx.RngState)
    assert traits_of(graph_of(TEXT)).last_op == "softmax"


def test_definitions_that_python_holds_equal_share_no_program():
    others = (1, 1.0, True, 0.0, -0.0, 1)
    graphs = [single(node("y", "div", input="@x", other=other)) for other in others]
    assert len({Network(graph).architecture for graph in graphs}) == 5
    assert len({nnx.graphdef(graph) for graph in graphs}) == 5


def test_training_mode_updates_what_is_not_held():
    graph, (x, _) = graph_of(CONVOLUTIONAL), table(8)
    start, step = arrays_of(graph), nnx.jit(lambda graph, x: graph(x))
    graph.train()
    graph.norm.use_running_average = True
    first, second = step(graph, x), step(graph, x)
    assert not np.array_equal(first, second)
    np.testing.assert_equal(jax.device_get(arrays_of(graph)), jax.device_get(start))

    graph.train()
    step(graph, x)
    weights = np.asarray(start["body.0.weight"])[:, 0]
    signal = np.stack([x, np.pad(x[:, 1:], [(0, 0), (0, 1)])], -1).reshape(-1, 2) @ weights.T
    for name, seen in (("mean", signal.mean(0)), ("var", signal.var(0, ddof=1))):
        path = f"norm.running_{name}"
        assert_close(arrays_of(graph)[path], 0.9 * start[path] + 0.1 * seen)
    assert graph.norm.num_batches_tracked[...] == 1


def test_dropout_can_be_switched_off():
    program = definition_with(node("y", "dropout", input="@x", p=0.5, train=True)).training
    np.testing.assert_array_equal(run(program, {"x": np.ones(9)}, dropout=False)[0], np.ones(9))
    with pytest.raises(ValueError, match="no key"):
        run(program, {"x": np.ones(9)})


def test_norms_are_those_of_plain_autodiff():
    graph, (x, y) = graph_of(CONVOLUTIONAL), table(8)
    squares = [np.square(v).reshape(8, -1).sum(1) for v in plain_grads(graph, x, y)[1].values()]
    assert_close(jg.grad_norms(graph, x, y).norm, np.sqrt(sum(squares)))


def test_the_whole_graph_follows_jax_into_64_bits():
    graph = graph_of(TEXT)
    with jax.enable_x64():
        assert shapes_of(graph, **TEXT_ROWS).dtype == np.float64


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"ids": np.zeros((2, 3), int)}, ValueError, r"'ids' takes rows of shape \(4,\).*\(3,\)"),
        ({"ids": np.zeros((2, 4))}, TypeError, "'ids' takes int64, but got float64"),
        ({"mask": np.zeros((2, 4))}, TypeError, "'mask' takes bool"),
        ({"ids": np.full((2, 4), 2**32)}, ValueError, "values do not fit in int32"),
        ({"mask": np.full((2, 4), 2)}, ValueError, "values do not fit in bool"),
        ({"more": np.zeros(2)}, TypeError, "by name, but got.*more"),
    ],
)
def test_a_call_refuses_other_inputs(change, error, message):
    with pytest.raises(error, match=message):
        graph_of(TEXT)(**TEXT_ROWS | change)


def test_the_engine_names_the_row_of_a_bad_id_or_flag():
    graph = graph_of(TEXT)
    assert id_limits(TEXT) == {"ids": 5}
    for name, value, message in (
        ("ids", 5, "0 to 4"),
        ("ids", 0.5, "whole"),
        ("mask", 2, "0 or 1"),
    ):
        bad = TEXT_ROWS[name].astype(type(value))
        bad[1, 2] = value
        with pytest.raises(ValueError, match=rf"{name}.*1.*{message}"):
            jg.predict(graph, TEXT_ROWS | {name: bad})


def test_a_graph_read_for_scoring_does_not_train():
    graph = graph_of(TEXT)
    graph.train()
    with pytest.raises(ValueError, match="evaluation alone"):
        graph(**TEXT_ROWS)


def test_rows_that_mix_have_no_gradient_of_their_own():
    weight = Tensor("weight", (3,), "float32", "parameter")
    scaled = node("scaled", "linear", input="@x", weight="@weight")
    graph = single(scaled, node("y", "softmax", input="@scaled", dim=0), tensors=(weight,))
    with pytest.raises(ValueError, match="Rows of a batch affect each other"):
        jg.grad_norms(graph, *table(8))


ONES = node("ones", "full", size=(3, 3), fill_value=1.0)
FLAT = node("flat", "view", input="@x", size=(-1,))
LOOK_UPS = {
    "embedding": [node("y", "embedding", weight="@ones", indices="@x")],
    "gather": [node("y", "gather", input="@ones", dim=1, index="@x")],
    "index_select": [node("y", "index_select", input="@ones", dim=0, index="@x")],
    "index": [node("y", "index", input="@ones", indices=("@x",))],
    "scatter": [node("y", "scatter", input="@ones", dim=1, index="@x", value=2)],
    "index_put": [node("y", "index_put", input="@ones", indices=("@flat",), values="@ones")],
    "index_add": [node("y", "index_add", input="@ones", dim=0, index="@flat", source="@ones")],
    "one_hot": [
        node("codes", "one_hot", input="@x", num_classes=3),
        node("y", "mul", input="@codes", other=0.5),
    ],
    "of_integers": [
        node("codes", "arange", end=3),
        node("found", "index_select", input="@codes", dim=0, index="@x"),
        node("y", "embedding", weight="@ones", indices="@found"),
    ],
}


def test_an_index_out_of_range_gives_nan():
    graphs = {k: single(ONES, FLAT, *v, shape=(1,), dtype="int64") for k, v in LOOK_UPS.items()}
    has_nan = jax.jit(lambda x: {k: jax.numpy.isnan(graph(x)).any() for k, graph in graphs.items()})
    for last in (2, 3, -1, -4):
        wraps = ("index", "index_put") if last == -1 else ()
        wanted = {name: last != 2 and name not in wraps for name in graphs}
        assert jax.device_get(has_nan(np.array([[0], [1], [last]]))) == wanted


def test_pooling_does_not_hide_nan():
    graph = single(node("y", "max_pool1d", input="@x", kernel_size=(2,)), shape=(6,))
    np.testing.assert_equal(np.array(graph([[np.nan, 1, 1, np.nan, 1, 2]])), [[np.nan, np.nan, 2]])


@pytest.mark.slow
def test_the_exponential_of_a_large_matrix_keeps_its_digits():
    graph = single(node("y", "linalg_matrix_exp", input="@x"), shape=(1, 1))
    x = np.linspace(-16, 16, 9).reshape(-1, 1, 1)
    np.testing.assert_allclose(jax.jit(lambda x: graph(x))(x), np.exp(x), rtol=1e-5)


def test_the_extremes_of_64_bits_become_those_of_32():
    lowest = np.finfo(np.float64).min.item()
    filled = single(node("y", "full_like", input="@x", fill_value=lowest))(np.ones((1, 3)))
    assert filled.max() == np.finfo(np.float32).min
    bounded = single(node("y", "clamp", input="@x", max=2**63 - 1), dtype="int64")
    assert bounded(np.array([[1, 2, 3]])).tolist() == [[1, 2, 3]]
    hashed = single(node("y", "mul", "hash", input="@x", other=2**40), dtype="int64")
    with pytest.raises(ValueError, match=r"'mul' in layer 'hash'.*jax_enable_x64"):
        hashed(np.array([[1, 2, 3]]))


def test_upsampling_that_pytorch_does_in_two_ways_is_refused():
    resize = node("y", "upsample_nearest1d", input="@x", output_size=None, scale_factors=(2.2,))
    with pytest.raises(ValueError, match="Pass size="):
        shapes_of(single(resize, shape=(1, 4)), x=np.ones((1, 1, 4)))


@pytest.mark.parametrize("path", ["train.weight", "a.eval", "deterministic", "head.weight.a"])
def test_a_name_that_is_taken_is_refused(path):
    tensors = *CONVOLUTIONAL.tensors, Tensor(path, (), "float32", "buffer")
    with pytest.raises(ValueError, match=f"in '{path}' is taken"):
        graph_of(dataclasses.replace(CONVOLUTIONAL, tensors=tensors))


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("system", {}, "no operation called 'system'"),
        ("relu", {}, "lacks its argument 'input'"),
        ("relu", {"input": "@x", "slope": 1}, "takes no argument 'slope'"),
        ("relu", {"input": 1.0}, "does not support input=1.0"),
        ("rand", {"size": (2,), "rng": "@x"}, "takes no argument 'rng'"),
        ("view", {"input": "@x", "size": (1.0,)}, "does not support size"),
        ("softmax", {"input": "@x", "dim": True}, "does not support dim"),
        ("gelu", {"input": "@x", "approximate": "fast"}, "does not support approximate"),
        ("_to_copy", {"input": "@x", "dtype": "object"}, "does not support dtype"),
        ("embedding", {"weight": "@x", "indices": "@x", "scale_grad_by_freq": True}, "by_freq"),
    ],
)
def test_a_node_is_checked_against_the_table(op, arguments, message):
    with pytest.raises(ValueError, match=message):
        check_node(node("y", op, **arguments))
