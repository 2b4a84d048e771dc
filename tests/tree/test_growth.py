"""Which boxes a tree gets: by `max_nodes`, and by a user's `divide`."""

import functools

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from flax import nnx
from safetensors import safe_open

import jaxgrad as jg
from jaxgrad._tree.division import bounding, in_boxes
from tests.helpers import assert_close, assert_same_model
from tests.tree.test_tree import OPTIONS, make

X = np.random.default_rng(0).random((4000, 2)).astype(np.float32)
Y = X[:, 1] + (X < 0.2).all(axis=1) * np.sin(70 * X[:, 0]) * np.sin(60 * X[:, 1])
"""Flat, but for one rough corner."""


def grow(**options):
    return jg.fit_tree(make, X, Y, **OPTIONS | {"min_points": 32} | options)


@functools.cache
def best_first():
    return grow(max_nodes=13, divide="all")


def thirds(x, residual):
    edges = np.linspace(x[:, 0].min(), x[:, 0].max(), 4)
    return [[[edges[i], -np.inf], [edges[i + 1], np.inf]] for i in range(3)]


def by_hand(tree, node, x):
    """What a node and its ancestors predict."""
    local = (x - node.box[0]) / np.ptp(node.box, axis=0)
    own = node.mean + node.scale * jg.predict(node.model, local)
    return own if node.parent is None else own + by_hand(tree, tree.nodes[node.parent], x)


def test_nodes_go_where_the_error_is():
    nodes = best_first().nodes
    assert [node.depth for node in nodes] == [0] + [1] * 4 + [2] * 4 + [3] * 4
    assert all(nodes[node.parent].box[0].max() < 0.01 for node in nodes[1:])
    assert_close(jg.predict(best_first(), X), nnx.jit(lambda t, x: t(x))(best_first(), X), 1e-4)


def test_rows_of_no_weight_count_in_no_rmse():
    is_known = np.arange(len(X)) % 5 > 0
    y = np.where(is_known, Y, np.float32(-9999))
    tree = jg.fit_tree(
        make, X, y, **OPTIONS, sample_weight=1.0 * is_known, tolerance=10, max_depth=1
    )
    (root,) = tree.nodes
    errors = (jg.predict(tree, X)[:, 0] - Y)[is_known]
    assert_close(root.rmse, np.sqrt(np.mean(errors**2)), 1e-4)


def test_a_nodes_model_gives_its_part_of_the_prediction():
    tree, corner = best_first(), X[(X < 0.08).all(axis=1)]
    (deepest,) = (node for node in tree.nodes[9:] if node.box[0].max() < 0.01)
    assert isinstance(deepest.model, jg.MLP)
    assert_close(by_hand(tree, deepest, corner), jg.predict(tree, corner), 1e-4)


def test_the_plot_tiles_the_leaves_by_their_error():
    nodes, ax = best_first().nodes, best_first().plot()
    plt.close(ax.figure)
    (fill,) = ax.collections
    areas = np.array([np.ptp(path.vertices, axis=0).prod() for path in fill.get_paths()])
    leaves = np.setdiff1d(range(13), [node.parent for node in nodes[1:]])
    assert_close(areas[leaves].sum(), areas[0])
    assert_close(np.asarray(fill.get_array()), [node.rmse for node in nodes])


@pytest.mark.slow
def test_both_limits_hold():
    assert [len(grow(max_nodes=most, divide="all").nodes) for most in (1, 2, 7)] == [1, 2, 7]
    assert len(grow(max_nodes=50, max_depth=1).nodes) <= 3


@pytest.mark.slow
def test_parents_are_found_again_when_a_shallow_leaf_is_divided_late():
    nodes = grow(max_nodes=24, divide="all", min_points=256).nodes
    assert sorted(node.depth for node in nodes) == [node.depth for node in nodes]
    for node in nodes[1:]:
        outer = nodes[node.parent].box
        assert_close(np.ptp(node.box, axis=0), 0.6 * np.ptp(outer, axis=0))
        assert np.all(outer[0] <= node.box[0]) and np.all(node.box[1] <= outer[1])


@pytest.mark.slow
@pytest.mark.parametrize("stack", [False, True])
def test_an_interrupted_tree_goes_on_to_the_same(stack, tmp_path):
    def interrupt(epoch):
        if epoch.index == 6 and not interrupted:
            interrupted.append(True)
            raise KeyboardInterrupt

    interrupted, options = [], {"max_nodes": 9, "stack": stack, "on_epoch": interrupt, "steps": 40}
    with pytest.raises(KeyboardInterrupt):
        grow(checkpoint=tmp_path, divide="all", **options)
    resumed = grow(checkpoint=tmp_path, divide="all", **options)
    assert_same_model(resumed.networks, grow(divide="all", **options).networks)


@pytest.mark.slow
def test_the_folder_of_other_boxes_is_refused(tmp_path):
    grow(max_depth=1, divide=thirds, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="other box"):
        grow(max_depth=1, divide=lambda x, r: thirds(x, r)[::-1], checkpoint=tmp_path)


@pytest.mark.slow
def test_grids_serve_as_nodes():
    grid = lambda rngs: jg.GridMLP(2, 1, resolution=16, levels=2, width=16, rngs=rngs)
    tree = jg.fit_tree(grid, X, Y, max_nodes=6, divide="all", **OPTIONS)
    predictions = jg.predict(tree, X)
    assert np.sqrt(np.mean((predictions[:, 0] - Y) ** 2)) < 0.6 * tree.nodes[0].rmse
    assert_close(tree(X[:50]), predictions[:50], 1e-4)
    assert np.isfinite(jg.predict(tree, 3 * X - 1)).all()


def random_tiling(rng, low, high, cuts):
    if not cuts:
        return [[low, high]]
    axis, first, second = rng.integers(len(low)), high.copy(), low.copy()
    first[axis] = second[axis] = np.interp(rng.uniform(0.2, 0.8), [0, 1], [low[axis], high[axis]])
    return random_tiling(rng, low, first, cuts - 1) + random_tiling(rng, second, high, cuts - 1)


@pytest.mark.parametrize("overlap", [0, 0.2, 0.9])
def test_the_weights_of_any_tiling_sum_to_one(overlap):
    rng = np.random.default_rng(0)
    for axes in (1, 2, 3) * 4:
        x = rng.random((500, axes), np.float32)
        boxes = random_tiling(rng, x.min(axis=0), x.max(axis=0), cuts=3)
        children = list(in_boxes(boxes, bounding(x), x, overlap=overlap, min_points=0))
        probes = np.concatenate([x, 3 * x - 1, *boxes])
        np.testing.assert_allclose(sum(region.share(probes) for region, _ in children), 1, 1e-4)


def test_a_users_boxes_are_fitted_and_saved(tmp_path):
    seen = []
    tree = grow(max_depth=1, divide=lambda *given: seen.append(given) or thirds(*given))
    ((x, residual),) = seen
    assert_close(residual, Y - by_hand(tree, tree.nodes[0], x)[:, 0], 1e-4)
    assert_close(tree.nodes[2].box, [[1 / 3 - 1 / 15, 0], [2 / 3 + 1 / 15, 1]], 1e-2)
    jg.save(tree, path := tmp_path / "tree.safetensors")
    assert_close(jg.predict(jg.load(path), X), tree(X), 1e-4)
    assert np.isfinite(jax.grad(lambda x: tree(x).sum())(X[:50])).all()
    with safe_open(path, "np") as file:
        assert file.metadata()["jaxgrad.format"] == "3"


def test_a_gap_between_boxes_is_left_to_the_parent():
    tree = grow(max_depth=2, divide=lambda x, r: [[[0, 0], [0.3, 0.3]]] if len(x) > 999 else None)
    assert len(tree.nodes) == 2
    far = X[X.max(axis=1) > 0.4]
    assert_close(jg.predict(tree, far), by_hand(tree, tree.nodes[0], far), 1e-4)


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[0, 0], [1, 1]], r"shape \(children, 2, 2\)"),
        ([[[0, 1], [1, 0]]], "not below its second"),
        ([[[0, 0], [1, np.nan]]], "not below its second"),
        ([[[0, 0], [0.6, 1]], [[0.4, 0], [1, 1]]], "boxes that overlap"),
    ],
)
def test_bad_boxes(boxes, message):
    with pytest.raises(ValueError, match=message):
        grow(max_depth=1, divide=lambda x, residual: boxes)


def test_a_tree_needs_a_limit():
    with pytest.raises(TypeError, match="max_depth=, max_nodes= or both"):
        grow()
