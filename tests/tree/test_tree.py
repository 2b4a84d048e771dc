import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from tests.helpers import assert_close, assert_same_model, compiles, mlp, slow_except

X = np.random.default_rng(0).random((4000, 2)).astype(np.float32) * [4, 1] + [10, -1]
Y = 500 + 20 * np.sin(3 * X[:, 0]) * np.cos(6 * X[:, 1])
OPTIONS = {"steps": 300, "learning_rate": 0.01, "decay": "cosine"}


def make(rngs, inputs=2, outputs=1):
    return jg.MLP(inputs, outputs, depth=2, width=16, activation="tanh", rngs=rngs)


def grown(**options):
    """With the defaults spelled out, so that tests which mean the same tree share it."""
    return grown_once(**{"max_depth": 2, "divide": "all", "overlap": 0.2} | options)


@functools.cache
def grown_once(**options):
    return jg.fit_tree(make, X, Y, **OPTIONS | options)


def rmse(tree):
    return np.sqrt(np.mean((jg.predict(tree, X)[:, 0] - Y) ** 2))


def test_children_lower_the_error():
    assert rmse(grown(max_depth=1)) < 0.7 * grown(max_depth=1).nodes[0].rmse


@pytest.mark.slow
def test_each_level_fits_better_and_reports_in_raw_units():
    trees = [grown(max_depth=depth) for depth in range(3)]
    assert rmse(trees[2]) < 0.8 * rmse(trees[1]) < 0.5 * rmse(trees[0])
    assert trees[0].nodes[0].rmse == pytest.approx(rmse(trees[0]), rel=1e-3)
    for node in (nodes := trees[2].nodes)[1:]:
        assert node.depth == nodes[node.parent].depth + 1 and node.seconds > 0
        assert_close(np.ptp(node.box, axis=0), 0.6 * np.ptp(nodes[node.parent].box, axis=0))
        inside = np.all((node.box[0] <= X) & (X <= node.box[1]), axis=1)
        assert abs(node.n_points - inside.sum()) <= 4  # Points on the border weigh nothing.


@pytest.mark.parametrize(
    ("depth", "overlap"), slow_except([(1, 0.2)], [(1, 0.2), (2, 0.2), (2, 0.0)])
)
def test_predict_equals_the_call_also_outside_the_box(depth, overlap):
    tree = grown(max_depth=depth, overlap=overlap)
    x = np.concatenate([X, 2 * X - X.mean(axis=0), [tree.nodes[1].box[1]]]).astype(np.float32)
    np.testing.assert_allclose(jg.predict(tree, x), nnx.jit(lambda t, x: t(x))(tree, x), atol=1e-3)
    assert_close(jg.losses(tree, X, Y, loss="mae"), np.abs(jg.predict(tree, X)[:, 0] - Y), 1e-2)


@pytest.mark.parametrize("overlap", slow_except([0.2], [0.0, 0.2, 0.7]))
def test_siblings_weights_sum_to_one_everywhere(overlap):
    """With networks that return nothing and a mean of 1 each, the tree adds up its weights."""
    tree = nnx.clone(grown(max_depth=1, overlap=overlap))
    assert len(tree.nodes) == 5
    tree.table["scale"][...] *= 0
    tree.table["mean"][...] = 1 + 0 * tree.table["mean"][...]
    x = np.concatenate([X, 3 * X - 2 * X.mean(axis=0), *(node.box for node in tree.nodes)])
    np.testing.assert_allclose(jg.predict(tree, x), 2, rtol=1e-6)


@pytest.mark.slow
def test_there_is_no_jump_across_a_border():
    def largest_step(tree):
        line = np.column_stack([np.linspace(10, 14, 40_001), np.full(40_001, -0.3)])
        return np.abs(np.diff(jg.predict(tree, line)[:, 0])).max()

    assert largest_step(grown(overlap=0.2)) < 0.02 < largest_step(grown(overlap=0.0))


@pytest.mark.slow
def test_what_limits_growth():
    root = grown(max_depth=0).nodes[0]
    assert len(grown(tolerance=1.01 * root.rmse).nodes) == len(grown(min_points=3000).nodes) == 1
    assert len(grown(loss=lambda p, t: (p + t) ** 2).nodes) == 1  # Every child does harm.
    widest = grown(divide="widest", max_depth=1).nodes
    assert_close([np.ptp(node.box, axis=0) for node in widest[1:]], [[2.4, 1]] * 2, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("stack", [False, True])
def test_a_child_that_diverges_does_not_cost_the_tree(stack):
    def poisoned(rngs):
        models.append(model := make(rngs))
        if len(models) == 2:
            model.head.kernel[...] *= np.nan
        return model

    models = []
    tree = jg.fit_tree(poisoned, X, Y, max_depth=1, divide="all", stack=stack, **OPTIONS)
    assert len(tree.nodes) == 4 and rmse(tree) < rmse(grown(max_depth=0))


@pytest.mark.slow
def test_stacked_levels_give_the_same_tree():
    def grow(**options):
        fixed = {"max_depth": 1, "divide": "all", "steps": 30, "optimizer": optax.sgd(0.05)}
        with jax.enable_x64(True):  # In float32 these runs magnify rounding past any fair bound.
            return jg.fit_tree(make, X, Y, **fixed, **options)

    expected, mesh = grow(), jax.make_mesh((2,), ("devices",), devices=jax.devices("cpu")[:2])
    assert len(expected.nodes) >= 4
    for tree in (grow(stack=True), grow(stack=True, mesh=mesh)):
        assert_same_model(tree.networks, expected.networks, atol=1e-7)


@pytest.mark.slow
def test_a_tree_is_reproducible_and_compiles_nothing_after_its_first_node():
    grown(max_depth=0), jg.predict(grown(), X)
    with compiles() as seen:
        tree = jg.fit_tree(make, X, Y, max_depth=2, divide="all", **OPTIONS)
        jg.predict(grown(max_depth=1), X)
    assert not seen
    assert_same_model(tree.networks, grown().networks)


@pytest.mark.slow
def test_a_signed_distance_field_and_its_normals():
    rng = np.random.default_rng(0)
    x, surface = rng.uniform(-1, 1, (8000, 3)), rng.normal(size=(200, 3))
    surface /= np.linalg.norm(surface, axis=1, keepdims=True)
    distance = np.linalg.norm(x, axis=1) - 0.6
    tree = jg.fit_tree(lambda r: make(r, 3), x, distance, max_depth=1, divide="all", **OPTIONS)
    assert np.abs(jg.predict(tree, 0.6 * surface)).mean() < 0.01
    normals = jax.jit(jax.grad(lambda points: tree(points).sum()))(0.6 * surface)
    assert np.abs(normals - surface).mean() < 0.05


@pytest.mark.slow
def test_colours_a_constant_channel_and_a_subset():
    y = np.column_stack([Y, -Y / 1000, np.full(len(Y), 7.0)])
    y[3000:] = np.nan
    tree = jg.fit_tree(lambda r: make(r, 2, 3), X, y, max_depth=2, subset=range(3000), **OPTIONS)
    errors = np.sqrt(np.mean((jg.predict(tree, X[:3000]) - y[:3000]) ** 2, axis=0))
    assert np.all(errors <= 0.2 * y[:3000].std(axis=0) + 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": (X, Y)}, "fit_tree does not take validation="),
        ({"loss": "cross_entropy"}, "fits residuals"),
        ({"overlap": 1.0}, "overlap must be"),
        ({"divide": "some"}, "divide must be one of"),
        ({"make_model": mlp(2)}, "must be a function"),
        ({"make_model": lambda rngs, model=mlp(2): model}, "share parameters"),  # noqa: B008
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jg.fit_tree(**{"make_model": make, "x": X, "y": Y, "max_depth": 1, "epochs": 1} | options)
