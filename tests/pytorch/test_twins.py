"""`to_torch` of jaxgrad's own models, beside `predict`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import jaxgrad as jg
from jaxgrad._models.layers import ACTIVATIONS
from jaxgrad._scaling.calibration import Calibrated
from tests.helpers import assert_close, mlp, plain_grads, slow_except
from tests.scaling.forecasts import shops, windows_of

X = np.random.default_rng(0).random((300, 2), np.float32)
Y = np.column_stack([np.sin(9 * X[:, 0]), 50 + 20 * X[:, 0] * X[:, 1]])
TREE = {"max_depth": 1, "divide": "all", "min_points": 8, "steps": 20, "learning_rate": 0.02}


def shaken(model):
    """With every array away from its start, as after training."""
    generator = np.random.default_rng(0)
    for _, variable in nnx.to_flat_state(nnx.state(model, (nnx.Param, nnx.BatchStat))):
        variable[...] += generator.uniform(0, 0.1, variable.shape).astype(variable.dtype)
    return model


def grid(axes=2, outputs=2, seed=0):
    options = {"resolution": (40, 23, 9)[:axes], "levels": 3, "table_size": 37, "width": 8}
    return shaken(jg.GridMLP(axes, outputs, **options, rngs=nnx.Rngs(seed)))


def small_net(rngs=None):
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))


def forecaster(depth):
    frame = shops()
    frame.loc[[5, 44], "sales"] = np.nan
    frame["kind"] = np.repeat(["a", "b", "a"], 30)
    windows = windows_of(frame, static=["kind"], categorical=["weekday"], on_nan="mask")
    inner = shaken(mlp(windows.input_shape, (3, 2), depth=depth))
    x = jax.tree.map(np.array, windows.batch(np.arange(len(windows)))[0])
    return jg.standardized(inner, windows, per_window=True), x


def with_bands(model, x, shape):
    """Shifts that cross the levels, and a minimum that some of them reach."""
    shifts = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    minimum = np.median(jg.predict(model, x), axis=(0, -1))
    return Calibrated(model, jnp.asarray(shifts), jnp.asarray(minimum)), x


def tree_of(make_model, **options):
    tree = jg.fit_tree(make_model, 90 * X, Y, **TREE | options)
    assert len(tree.nodes) > 2
    return tree, 110 * X - 10  # Some points are outside it.


MODELS = {
    "fourier": lambda: (shaken(mlp(2, (2, 3), fourier_features=5, dropout=0.5, bias=True)), X),
    "siren": lambda: (mlp(2, activation="sin", omega=30), X),
    "function": lambda: (mlp(2, activation=jnp.tanh), X.astype(np.float64)),
    "line": lambda: (grid(1), X[:, 0]),
    "grid": lambda: (grid(), np.vstack([X, [[0, 1], [1, 0]]])),
    "volume": lambda: (grid(3, (2, 2)), X.reshape(-1, 3)),
    "ensemble": lambda: (jg.Ensemble([grid(), jg.standardized(mlp(2, 2), X, Y)]), X),
    "standardized": lambda: (jg.standardized(mlp(2, 2, fourier_features=3), 9 * X, Y), 9 * X),
    "modules": lambda: (jg.Ensemble([small_net(), jg.standardized(small_net(), X, Y)]), X),
    "categories": lambda: forecaster(2),
    "linear categories": lambda: forecaster(0),
    "calibrated": lambda: with_bands(mlp(2, (2, 3)), X, (2, 3)),
    "calibrated by window": lambda: with_bands(*forecaster(1), (3, 2)),
    "tree": lambda: tree_of(lambda rngs: mlp(2, 2)),
    "sharp tree": lambda: tree_of(lambda rngs: grid(), overlap=0.0, max_depth=2, divide="widest"),
}


def tensors(x, rows=slice(None)):
    return jax.tree.map(lambda a: torch.tensor(a[rows]), x)


@pytest.mark.parametrize("name", slow_except(["grid", "fourier"], MODELS))
def test_the_module_and_its_export_match_predict(name):
    model, x = MODELS[name]()
    state = torch.get_rng_state()
    module = pickle.loads(pickle.dumps(jg.to_torch(model)))
    assert torch.equal(state, torch.get_rng_state())
    assert not any(layer.training for layer in module.modules())
    expected = jg.predict(model, x)
    assert_close(module(tensors(x)).detach(), expected, 1e-3)

    shapes = jax.tree.map(lambda _: {0: torch.export.Dim("rows")}, x)
    program = torch.export.export(module, (tensors(x, slice(5)),), dynamic_shapes=(shapes,))
    for rows in (slice(1), slice(None)):
        found = program.module()(tensors(x, rows)).detach()
        np.testing.assert_allclose(found, expected[rows], 1e-3, 2e-5 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_jaxgrad_and_a_trace_read_a_trees_module_too():
    model, x = MODELS["tree"]()
    module, expected = jg.to_torch(model), jg.predict(model, x)
    assert_close(jg.predict(module, x), expected, 1e-3)
    if hasattr(torch.jit, "trace"):  # The newest torch has dropped it.
        traced = torch.jit.trace(module, tensors(x, slice(1)))  # That row misses most nodes.
        assert_close(traced(tensors(x)).detach(), expected, 1e-3)


def test_every_activation_is_pytorchs():
    for name in ACTIVATIONS:
        model = mlp(2, depth=1, batch_norm=False, activation=name)
        assert_close(jg.to_torch(model)(torch.tensor(30 * X - 15)).detach(), model(30 * X - 15))


def test_a_grids_module_has_its_gradients_and_its_edges():
    model, points = grid(), np.float32([[0, 1], [0.3, 0.6], [-2, 0.5], [np.inf, 7]])
    module, x = jg.to_torch(model), torch.tensor(points, requires_grad=True)
    (module(x) - 1).square().mean(dim=1).sum().backward()
    assert_close(x.grad, jax.grad(lambda p: jnp.square(model(p) - 1).mean(axis=1).sum())(points))
    expected = plain_grads(model, points, np.ones((4, 2)))[1]
    assert_close(module.table.grad, expected["table"].sum(axis=0))
    assert module(torch.tensor([[0.5, np.nan]])).isnan().all()
    with pytest.raises(ValueError, match=r"rows of shape \(2,\), not \(3,\)"):
        module(torch.ones(4, 3))


@pytest.mark.slow
def test_a_tree_of_modules_goes_back_into_copies_of_one():
    tree, x = tree_of(small_net, divide="widest")
    with pytest.raises(TypeError, match="Pass one as like="):
        jg.to_torch(tree)
    module = jg.to_torch(tree, like=small_net())
    assert_close(module(torch.tensor(x)).detach(), jg.predict(tree, x), 1e-3)


def test_what_cannot_be_rebuilt_is_refused():
    edited = mlp()
    edited.blocks[0].norm.eps = 0.5
    for model in (edited, mlp(activation=lambda x: x * x)):
        with pytest.raises(ValueError, match="edited or has a function"):
            jg.to_torch(model)
    with pytest.raises(TypeError, match="own models, but got a Linear"):
        jg.to_torch(jg.Ensemble([nnx.Linear(2, 1, rngs=nnx.Rngs(0))]))
    with pytest.raises(TypeError, match="Leave like out"):
        jg.to_torch(mlp(2, 2, depth=1, activation="sin", omega=30), like=small_net())
