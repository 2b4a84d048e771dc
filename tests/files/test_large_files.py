"""What a large file costs its reader, counted in bytes and in traced operations."""

import contextlib
import json
import tracemalloc

import jax
import numpy as np
import pytest

import jaxgrad as jg
from jaxgrad._aten.ir import Tensor
from jaxgrad._aten.model import definition_of
from jaxgrad._aten.ops.table import Operation
from jaxgrad._files import container, graphs
from tests.files.forging import forge, opened
from tests.files.graphs import definition_with, graph_of, node
from tests.helpers import assert_same_model, mlp

GIB = 2**30
DENSE = "[" + "[]," * 1_500_000 + "[]]"
"""As Python's lists it takes 100 MB."""


@contextlib.contextmanager
def allocating_at_most(most):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()


def indexed(text):
    return len(text).to_bytes(8, "little") + text.encode()


def announcing(length, **entries):
    tensor = {"dtype": "U8", "shape": [length], "data_offsets": [0, length]}
    return indexed(json.dumps({"__metadata__": entries, "w": tensor}))


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"", "not a jaxgrad file"),
        (b"PK\x03\x04", "PyTorch's"),
        ((2 * GIB).to_bytes(8, "little") + b"{", "bytes of header"),
        (announcing(3 * GIB), "jaxgrad did not write"),
        (announcing(3 * GIB, **{"jaxgrad.format": "99"}), "Upgrade"),
        (announcing(4 * GIB, **{"jaxgrad.format": "1"}), "cut short"),
        (announcing(8, **{"jaxgrad.format": "1"}), "damaged"),
    ],
    ids=["zeros", "zip", "header", "foreign", "newer", "cut", "padded"],
)
def test_a_huge_file_is_refused_unread(start, cause, tmp_path):
    with (path := tmp_path / "huge").open("wb") as file:
        file.write(start)
        file.truncate(3 * GIB)  # Sparse, so it takes no room.
    for read in (jg.load, jg.load_metadata, container.read, container.read_bytes):
        with allocating_at_most(2**20), pytest.raises(ValueError, match=f"huge'.*{cause}"):
            read(path)


def test_a_huge_header_is_refused_undecoded(tmp_path):
    path, ours = tmp_path / "m", '"__metadata__": {"jaxgrad.format": "1"}'
    many = ",".join(f'"{i}":{{}}' for i in range(container.TENSORS.most + 1))
    for write, cause in (
        (lambda: path.write_bytes(indexed(f'{{"w": {DENSE}}}')), "did not write"),
        (lambda: path.write_bytes(indexed(f'{{{ours}, "w": {DENSE}}}')), "header is damaged"),
        (lambda: path.write_bytes(indexed(f"{{{ours}, {many}}}")), "arrays allowed"),
        (lambda: forge(path, f'{{"dtypes": {{}}, "model": {DENSE}}}', {}), "far more values"),
    ):
        write()
        with allocating_at_most(4 * path.stat().st_size), pytest.raises(ValueError, match=cause):
            jg.load(path)


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
def test_huge_metadata_opens_and_is_decoded_only_on_request(order, tmp_path):
    odd = {"nan": np.nan, "low": -np.inf, "text": 'NaN \\ud "metadata": {\ud800 \U0001f600'}
    jg.save(model := mlp(depth=0), path := tmp_path / "m", metadata=odd | {"dense": None})
    header, tensors = opened(path)
    text = json.dumps(dict(list(header.items())[::order]))
    forge(path, text.replace('"dense": null', f'"dense": {DENSE}'), tensors)
    with allocating_at_most(6 * len(DENSE)):
        container.read(path)
    assert_same_model(jg.load(path), model)

    forge(path, text.replace('"dense": null', f'"dense": "{DENSE}"'), tensors)
    np.testing.assert_equal(jg.load_metadata(path), odd | {"dense": DENSE})


def unrolled(steps, *last):
    """Each step reads a size, several results and a tensor."""
    nodes = [node("0", "relu", input="@x")]
    for i in range(steps):
        nodes += [
            node(f"rows{i}", "sym_size", input=f"@{i}", dim=0),
            node(f"pair{i}", "sort", input=f"@{i}"),
            node(f"sorted{i}", "getitem", input=f"@pair{i}", index=0),
            node(f"flat{i}", "view", input=f"@sorted{i}", size=(f"@rows{i}", 3)),
            node(f"{i + 1}", "linear", input=f"@flat{i}", weight="@weight"),
        ]
    weight = Tensor("weight", (3, 3), "float32", "parameter")
    return definition_with(*nodes, *last, tensors=(weight,))


@pytest.fixture
def traced(monkeypatch):
    calls, call = [], Operation.__call__
    monkeypatch.setattr(Operation, "__call__", lambda *args: calls.append(1) or call(*args))
    graphs._PASSED.clear()
    return calls


def test_a_long_graph_is_traced_only_where_it_is_new(traced, tmp_path):
    jg.save(graph := graph_of(unrolled(200)), path := tmp_path / "m")
    assert definition_of(jg.load(path)) == definition_of(graph)
    assert 0 < len(traced) <= 2 * 7

    traced.clear()
    recipe = graphs.recipe_of(unrolled(200, node("y", "view", input="@200", size=(5,))))
    with pytest.raises(ValueError, match="which the file lacks"):
        jg.load(forge(path, {"model": recipe, "dtypes": {}}, {}))
    assert not traced
    with pytest.raises(ValueError, match="'view' failed"):
        jg.load(forge(path, {"model": recipe, "dtypes": {}}, {"weight": np.ones((3, 3), "f4")}))
    assert len(traced) == 7


def test_the_short_trial_refuses_just_what_the_whole_graph_would():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(30):
        nodes, names = [], ["@x"]
        for i in range(6):
            first, second = map(str, rng.choice(names, 2))
            choices = [
                ("mul", {"input": first, "other": second}),
                ("cat", {"tensors": (first, second), "dim": 1}),
                ("slice", {"input": first, "dim": 1, "start": 0, "end": 3}),
            ]
            op, arguments = choices[rng.integers(3)]
            nodes.append(node(f"n{i}", op, **arguments))
            names.append(f"@n{i}")
        definition, runs = definition_with(*nodes), []
        for attempt in (
            lambda d=definition: graphs.check_graph(graphs.recipe_of(d)),
            lambda d=definition: jax.eval_shape(lambda x: graph_of(d)(x), np.ones((2, 3), "f4")),
        ):
            with contextlib.suppress(ValueError):
                runs.append(attempt())
        outcomes.add(len(runs))
    assert outcomes == {0, 2}
