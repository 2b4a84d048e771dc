import itertools

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors import safe_open

import jaxgrad as jg
from jaxgrad._gradients.jaxpr import factorize
from jaxgrad._gradients.terms import ScatteredRows
from jaxgrad._models.grid import levels_of
from tests.helpers import (
    ROOT,
    arrays,
    assert_close,
    assert_same_model,
    flat,
    mlp,
    plain_grads,
    plain_jacobians,
    slow_except,
)

X = np.random.default_rng(0).random((64, 2), np.float32)
Y = np.sin(9 * X[:, 0]) * X[:, 1]


def grid(axes=2, seed=0, **options):
    options = {"resolution": 20, "levels": 3, "table_size": 64, "width": 8} | options
    model = jg.GridMLP(axes, 1, **options, rngs=nnx.Rngs(seed))
    model.table[...] = np.random.default_rng(seed).normal(0, 0.03, model.table.shape).astype("f")
    return model


def features_at(point, table, cells_by_level, table_size):
    """The paper's encoding, in Python's own numbers."""
    found, start = [], 0
    for cells in cells_by_level:
        corners, value = int(np.prod(cells + 1)), 0
        low = np.minimum(np.floor(point * cells), cells - 1)
        for offset in itertools.product((0, 1), repeat=len(point)):
            corner = [int(each) for each in low + offset]
            if corners <= table_size:
                entry = np.ravel_multi_index(corner, cells + 1)
            else:
                i, j, k = [*corner, 0, 0][:3]
                entry = (i ^ j * 2654435761 ^ k * 805459861) % 2**32 % table_size
            value += np.prod(1 - np.abs(point * cells - corner)) * table[:, start + entry]
        found.append(30 * value)
        start += min(corners, table_size)
    assert start == table.shape[1]
    return np.transpose(found).ravel()


@pytest.mark.parametrize("seed", slow_except([1], range(6)))
def test_the_output_is_the_papers(seed):
    rng, axes = np.random.default_rng(seed), 1 + seed % 3
    resolution, size = tuple(rng.integers(2, 200, axes)), int(rng.integers(20, 150))
    options = {"levels": rng.integers(1, 5), "features": rng.integers(1, 4), "table_size": size}
    model = grid(axes, seed, resolution=resolution, depth=0, **options)
    cells, weights = levels_of(model).cells[..., 0].T.astype(int), arrays(model)
    np.testing.assert_array_equal(cells[-1] + 1, resolution)
    x = np.vstack([rng.random((20, axes), np.float32), np.zeros(axes), np.ones(axes)])
    features = [features_at(point, weights["table"], cells, size) for point in x]
    expected = features @ weights["head.kernel"] + weights["head.bias"]
    np.testing.assert_allclose(jg.predict(model, x), expected, atol=1e-4)


def test_the_levels_are_those_that_files_were_written_with():
    for resolution, cells in (
        (512, [16, 26, 43, 71, 116, 190, 312, 511]),
        (32, [4, 5, 7, 10, 13, 17, 23, 31]),
    ):
        model = jg.GridMLP(2, 1, resolution=resolution, rngs=nnx.Rngs(0))
        assert levels_of(model).cells[0, :, 0].tolist() == cells


def test_it_fits_every_pixel_of_noise_at_the_default_rate():
    image = np.random.default_rng(0).integers(256, size=(12, 20)).astype(float)
    x, y = np.indices(image.shape).reshape(2, -1).T, image.ravel()
    model = jg.GridMLP(2, 1, resolution=image.shape, levels=2, width=8, rngs=nnx.Rngs(0))
    model = jg.standardized(model, x, y)
    np.testing.assert_array_equal([model.x_mean[...], model.x_scale[...]], [[0, 0], [11, 19]])
    jg.fit(model, x, y, epochs=400)
    assert np.abs(jg.predict(model, x)[:, 0] - y).max() < 3


def test_a_points_gradient_is_held_as_scattered_entries():
    graphdef, params = nnx.split(grid(table_size=1000))
    value = jax.value_and_grad(lambda params: nnx.merge(graphdef, params)(X[:1]).sum())
    term = jax.eval_shape(lambda: factorize(lambda: value(params))[1]).terms[-1]
    assert isinstance(term, ScatteredRows) and term.values.shape == (3 * 4, 2)


@pytest.mark.parametrize("axes", slow_except([2], [2, 3]))
def test_scores_equal_plain_autodiff(axes):
    # So few entries that a point's own corners collide.
    model, x = grid(axes, table_size=29), X[:, [0, 1, 0][:axes]] ** np.float32([1, 1, 2][:axes])
    gradients = plain_grads(model, x, Y)[1]
    assert_close(jg.grad_norms(model, x, Y).norm, np.linalg.norm(flat(gradients), axis=1))
    if axes == 3:
        assert_close(jg.grad_sum(model, x, Y)["table"], gradients["table"].sum(axis=0))
        jacobians = plain_jacobians(model, x, "table")
        assert_close(jg.grad_kernel(model, x, wrt="table"), jacobians @ jacobians.T)


@pytest.mark.parametrize("bad", [511, -0.01, np.nan, np.inf])
def test_points_outside_the_box_are_refused(bad):
    model, x = grid(), X.copy()
    x[7, 1] = bad
    cure = "Divide pixel indices" if np.isfinite(bad) else "must be finite"
    for call in (
        lambda: jg.predict(model, x),
        lambda: jg.fit(model, x, Y, epochs=1),
        lambda: jg.predict(jg.Ensemble([mlp(2, depth=0), model]), x),
    ):
        with pytest.raises(ValueError, match=f"at row 7, column 1.*{cure}"):
            call()


def test_points_that_would_be_held_at_the_edge_are_told_of():
    with pytest.raises(UserWarning, match="Unless the Objective maps them"):
        jg.fit(grid(), 19 * X, loss=jg.Objective(lambda model, x, y: model(x)), epochs=1)
    with pytest.raises(ValueError, match="skip leaves a coordinate outside"):
        jg.standardized(grid(), 19 * X, skip=[0])
    assert jg.standardized(grid(), X * [1, 19], skip=[0]).x_scale[0] == 1


def test_sizes_may_be_an_array_or_beyond_any_need():
    model = grid(resolution=np.array([20, 20]), table_size=10**10)
    assert_close(jg.predict(model, X), jg.predict(grid(table_size=400), X))


def test_a_direct_call_holds_the_edge_and_keeps_nan():
    model = grid()
    x = np.float32([[1, 0], [9, -np.inf], [1 - 1e-4, 1e-4], [0.5, np.nan]])
    y, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda p: model(p[None]).sum())))(x)
    assert y[0] == y[1] and np.isnan(y[3]) and not slopes[1].any()
    assert_close(slopes[0], slopes[2], 0.02)


@pytest.mark.parametrize("make", [grid, lambda: mlp(2, activation="sin", omega=30)])
def test_it_saves_in_format_3(make, tmp_path):
    model, path = make(), tmp_path / "model.safetensors"
    jg.save(model, path)
    with safe_open(path, "numpy") as file:
        assert file.metadata()["jaxgrad.format"] == "3"
    assert repr(jg.load(path)) == repr(model)
    assert_same_model(jg.load(path), model)


def test_the_fixture_predicts_as_when_it_was_written():
    path = ROOT / "tests" / "fixtures" / "format3" / "grid.safetensors"
    written = jg.load_metadata(path)
    assert_close(jg.predict(jg.load(path), written["x"]), written["y"])


def test_a_like_with_another_resolution_is_refused(tmp_path):
    jg.save(grid(levels=1), tmp_path / "grid")
    with pytest.raises(ValueError, match=r"GridMLP with resolution=\[20, 20\], but `like` has"):
        jg.load(tmp_path / "grid", like=grid(levels=1, resolution=21))


@pytest.mark.slow
def test_a_stack_trains_as_fit_does_and_a_tree_of_grids_saves(tmp_path):
    alone, stacked = ([grid(seed=seed) for seed in range(2)] for _ in range(2))
    jg.fit_many(alone, X, Y, epochs=3)
    jg.fit_many(stacked, X, Y, epochs=3, stack=True)
    for pair in zip(alone, stacked, strict=True):
        assert_same_model(*pair, atol=1e-5)
    tree = jg.fit_tree(lambda rngs: grid(), 511 * X, Y, max_depth=1, min_points=8, steps=30)
    jg.save(tree, tmp_path / "tree")
    assert len(tree.nodes) == 3
    assert_close(jg.predict(jg.load(tmp_path / "tree"), 600 * X - 40), tree(600 * X - 40), 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"in_features": 4},
        {"resolution": (8, 8, 3)},
        {"resolution": 1},
        {"resolution": 2**25},
        {"resolution": 7.5},
        {"levels": 0},
        {"rngs": 0},
    ],
)
def test_bad_options_are_named(options):
    good = {"in_features": 2, "out_features": 1, "resolution": 8, "rngs": nnx.Rngs(0)}
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))} must be"):
        jg.GridMLP(**good | options)
