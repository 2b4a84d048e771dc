"""Graphs in files of format 2: whole, and with forged headers."""

import json
import random
import shutil

import jax
import numpy as np
import pytest
import safetensors

import jaxgrad as jg
from jaxgrad._aten.model import definition_of
from jaxgrad._aten.ops import OPERATIONS
from jaxgrad._files import container, graphs
from jaxgrad._models.traits import traits_of
from tests.files.forging import FORMAT1, forge, mutated, opened
from tests.files.graphs import CONVOLUTIONAL, TEXT, definition_with, graph_of, node, single
from tests.helpers import assert_same_model, finish, mlp, slow_except, start, table
from tests.scripts.format2_files import OPTIONS, interrupt

FORMAT2 = FORMAT1.with_name("format2")


@pytest.mark.parametrize("definition", [CONVOLUTIONAL, TEXT], ids=["convolutional", "text"])
def test_a_graph_comes_back_alone(definition, tmp_path):
    jg.save(graph := graph_of(definition), path := tmp_path / "m")
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["jaxgrad.format"] == "2"
    for like in (None, graph_of(definition, seed=1)):
        loaded = jg.load(path, like=like)
        assert definition_of(loaded) == definition
        assert_same_model(loaded, graph)


def test_a_graph_gets_format_3_just_for_what_format_2_lacks():
    """The fixture has each operation of format 2 with its arguments, and is never edited."""
    lines = map(str.split, (FORMAT2 / "operations.txt").read_text().splitlines())
    old = {op: arguments for op, *arguments in lines}
    assert all(set(old[op]) <= set(OPERATIONS[op].parameters) for op in old)
    for op, operation in OPERATIONS.items():
        for name in operation.parameters:
            recipe = graphs.recipe_of(definition_with(node("y", op, **{name: None})))
            if operation.key_name == "rng":  # No release has drawn in evaluation mode.
                assert not container._fits_version_2(recipe)
                recipe["evaluation"] = recipe["evaluation"] | {"nodes": []}
            assert container._fits_version_2(recipe) == (name in old.get(op, ())), (op, name)


def test_every_kind_of_number_comes_back(tmp_path):
    others = 1, 1.0, True, -0.0, float("nan"), -float("inf"), 1e-300
    graph = single(*(node(f"y{i}", "add", input="@x", other=v) for i, v in enumerate(others)))
    jg.save(graph, tmp_path / "m")
    assert definition_of(jg.load(tmp_path / "m", like=graph)) == definition_of(graph)
    assert definition_of(jg.load(tmp_path / "m")) == definition_of(graph)


def test_another_graph_is_no_like(tmp_path):
    jg.save(single(node("y", "relu", input="@x")), tmp_path / "m")
    with pytest.raises(ValueError, match="other operations than `like`"):
        jg.load(tmp_path / "m", like=single(node("y", "tanh", input="@x")))


def test_an_edited_graph_needs_like(tmp_path):
    graph = graph_of(CONVOLUTIONAL)
    graph.extra = mlp()
    jg.save(graph, tmp_path / "m")
    with pytest.raises(ValueError, match=r"holds a Graph.*like="):
        jg.load(tmp_path / "m")


@pytest.mark.parametrize("name", ["standardized", "checkpoint"])
def test_files_of_format_2_still_open(name):
    expected = json.loads((FORMAT2 / "predictions.json").read_text())[name]
    model = jg.load(FORMAT2 / f"{name}.safetensors")
    np.testing.assert_allclose(jg.predict(model, table(8)[0]), expected, 1e-5, 1e-6)


@pytest.mark.slow
def test_a_graph_loads_without_torch():
    output, _ = finish(start("without_torch", FORMAT2 / "text.safetensors"))
    expected = json.loads((FORMAT2 / "predictions.json").read_text())["text"]
    np.testing.assert_allclose(json.loads(output), expected, 1e-5)


def test_checkpoints_of_graphs_resume(tmp_path):
    jg.fit(unbroken := graph_of(CONVOLUTIONAL), *table(8), **OPTIONS)
    interrupt(tmp_path / "new")
    for path in (tmp_path / "new", shutil.copy(FORMAT2 / "checkpoint.safetensors", tmp_path)):
        graph, epochs = graph_of(CONVOLUTIONAL), []
        jg.fit(graph, *table(8), **OPTIONS, checkpoint=path, on_epoch=epochs.append)
        assert [each.epoch for each in epochs] == [2, 3]
        assert_same_model(graph, unbroken, atol=1e-5)


def test_the_limit_on_operations_holds_for_saving_and_loading(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "NODES", container.NODES._replace(most=10))
    with pytest.raises(ValueError, match=r"Cannot save.*operations in a graph"):
        jg.save(graph_of(TEXT), tmp_path / "m")
    with pytest.raises(ValueError, match=r"Cannot load.*operations in a graph"):
        jg.load(FORMAT2 / "text.safetensors")


HUGE = 2**62
PAIR = node("pair", "sort", input="@x")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("y", "exec", input="@x")], "no operation called 'exec'"),
        ([node("y", "relu", input="@y")], "'y' is used before it is defined"),
        ([node("x", "relu", input="@x")], "two values are called 'x'"),
        ([node("y", "view", input="@x", size=(5,))], "'view' failed"),
        ([node("y", "view", input="@x", size=(1,) * 99)], "a node has 'size'"),
        ([node("y", "view", input="@x", size=(1,) * 40 + (6,))], "gives an array of shape"),
        ([node("y", "repeat", input="@x", repeats=(10**6, 10**6))], "gives an array of shape"),
        ([node("y", "arange", end=10**12)], "gives an array of shape"),
        ([node("y", "add", input="@x", other=10**30)], "a node has 'other'"),
        ([node("y", "size_pow", input=HUGE, other=HUGE)], "'size_pow' failed"),
        ([node("y", "size_mul", input=HUGE, other=HUGE)], "fits in 64 bits"),
        ([node("y", "round", input="@x", decimals=HUGE)], "No float has"),
        ([node("y", "max_pool1d", input="@x", kernel_size=(HUGE,))], "No window"),
        ([PAIR, node("y", "size_mul", input="@pair", other=10**12)], "several results"),
        ([PAIR], "several results"),
    ],
)
def test_a_graph_that_could_not_run_is_refused(nodes, message, tmp_path):
    header = {"model": graphs.recipe_of(definition_with(*nodes)), "dtypes": {}}
    with pytest.raises(ValueError, match=f"Cannot load.*describes no model.*{message}"):
        jg.load(forge(tmp_path / "m", header, {}))


@pytest.mark.filterwarnings("ignore:.*holds float64")
@pytest.mark.parametrize("kind", slow_except(["text"], ["checkpoint", "text"]))
def test_any_header_gives_a_graph_that_runs_or_a_plain_error(kind, tmp_path):
    header, tensors = opened(FORMAT2 / f"{kind}.safetensors")
    del header["layout"]  # It would catch each change to an array before the reader saw it.
    rng, path, loaded = random.Random(kind), tmp_path / "forged", 0
    for _ in range(100):
        try:
            model = jg.load(forge(path, *mutated(header, tensors, rng)))
        except ValueError as error:
            assert str(error).startswith(f"Cannot load {str(path)!r}: ")
            continue
        repr(model)
        loaded += 1
        jax.eval_shape(lambda x, model=model: model(x), traits_of(model).inputs.batch(2))
    assert loaded
