"""A cast that loses what the user gave is avoided, or reported."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxgrad as jg
from tests.helpers import assert_close, mlp, slow_except, table

IDS = 10**9 + np.random.default_rng(0).permutation(1000)
ONE_LARGE = np.where(np.arange(3000) == 1501, 2**24 + 1, np.arange(3000))


def lookup(prepare):
    embed = nnx.Embed(1000, 1, rngs=nnx.Rngs(0))
    return nnx.Sequential(prepare, lambda ids: ids - 10**9, embed), np.asarray(embed.embedding[...])


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x[:, 0].astype(jnp.int32),
        pytest.param(lambda x: jnp.round(x.reshape(len(x))).astype(int), marks=pytest.mark.slow),
        pytest.param(
            jax.jit(lambda x: x.astype(jnp.uint32)[:, 0].astype(int)), marks=pytest.mark.slow
        ),
    ],
)
def test_ids_reach_a_model_that_casts_them(prepare):
    model, rows = lookup(prepare)
    for x in (IDS[:, None], pd.DataFrame({"id": IDS})):
        np.testing.assert_array_equal(jg.predict(model, x), rows[IDS - 10**9])
    windows = jg.Windows(IDS, np.zeros(1000), length=1, horizon=0)
    assert_close(jg.losses(model, windows), rows[IDS - 10**9, 0] ** 2)
    with pytest.raises(ValueError, match=r"fit in u?int32"):
        jg.predict(model, IDS[:, None] + 2**32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hashed", "offset"),
    [
        (lambda x: ((x[:, 0] * 50_000 + x[:, 1]) % 1000).astype(np.int32), 30_000),
        (lambda x: (x[:, 0] * 7919 % 1000).astype(np.int32), 10_000),
        (lambda x: x[:, 0].astype(np.uint32) % 1000, 2**31),
    ],
)
def test_hashes_of_ids_are_exact(hashed, offset):
    embed, x = nnx.Embed(1000, 1, rngs=nnx.Rngs(0)), offset + np.arange(200).reshape(100, 2)
    expected = np.asarray(embed.embedding[...])[hashed(x)]
    np.testing.assert_array_equal(jg.predict(nnx.Sequential(hashed, embed), x), expected)


def test_ids_that_a_model_divides_as_floats_are_warned_of():
    with pytest.warns(UserWarning, match="the cast to float32 rounds"):
        jg.predict(lookup(lambda x: (x[:, 0] / 1).astype(int))[0], IDS[:, None])


def test_a_model_that_also_computes_with_them_is_given_floats():
    """As integers, the square would overflow."""
    model = nnx.Sequential(lambda x: x[:, 0].astype(int) + x[:, 1] ** 2)
    assert_close(jg.predict(model, [[1, 100_000]]), [1e10])
    for x in (np.c_[ONE_LARGE, ONE_LARGE % 5], np.c_[ONE_LARGE, ONE_LARGE / 7]):
        with pytest.warns(UserWarning, match="16777217.* at row 1501, column 0.*to 16777216"):
            jg.predict(model, x)


SMALL = np.arange(3000) / 7
DOORS = {
    "x": lambda: jg.predict(mlp(1), ONE_LARGE),
    "x on the device": lambda: jg.predict(mlp(1), jnp.asarray(ONE_LARGE)),
    "y": lambda: jg.losses(mlp(1), SMALL, ONE_LARGE),
    "fit": lambda: jg.fit(mlp(1), ONE_LARGE, SMALL, epochs=1),
    "validation": lambda: jg.fit(mlp(1), SMALL, SMALL, epochs=1, validation=(ONE_LARGE, SMALL)),
    "a frame of mixed types": lambda: jg.predict(
        mlp(2), pd.DataFrame({"a": SMALL, "b": ONE_LARGE})
    ),
    "a direct call": lambda: mlp(1)(ONE_LARGE),
    "windows": lambda: jg.predict(mlp(2), jg.Windows(ONE_LARGE, length=2, horizon=1)),
    "their targets": lambda: jg.losses(mlp(2), jg.Windows(SMALL, ONE_LARGE, length=2, horizon=1)),
    "a tree": lambda: jg.fit_tree(lambda rngs: mlp(1), ONE_LARGE, SMALL, max_depth=0, epochs=1),
}


@pytest.mark.usefixtures("host_or_accelerator")
@pytest.mark.parametrize("door", slow_except(["x", "windows"], DOORS))
def test_one_rounded_integer_is_reported_once(door):
    with pytest.warns(UserWarning, match="16777217.* at row 1501") as caught:
        DOORS[door]()
    assert len(caught) == 1


def test_large_numbers_that_lose_nothing_of_note_pass():
    model = nnx.Sequential(lambda x: x)
    assert jg.predict(model, [2**40, 3]).tolist() == [2**40, 3]
    assert_close(jg.predict(model, 1e12 * SMALL), 1e12 * SMALL)
    linear = mlp(1, depth=0)
    assert_close(linear(np.array([[2**40]])), 2**40 * np.asarray(linear.head.kernel[...]))


def test_timestamps_in_windows():
    windows = jg.Windows(1_700_000_000 + np.arange(100), length=2, horizon=1)
    assert windows.split(50)[0].batch([1])[0].tolist() == [[1_700_000_001, 1_700_000_002]]
    with pytest.warns(UserWarning, match="Column 0 of series varies by 99"):
        jg.predict(mlp(2), windows.split(50)[1])
    # Over a long series the rounding is small beside the range, but not beside a step.
    with pytest.warns(UserWarning, match="makes neighbours equal"):
        jg.Windows(1.7e9 + np.arange(100_000), length=2, horizon=1)
    with pytest.warns(UserWarning, match="rounds to"):
        jg.Windows(2**40 + 1_000_001 * np.arange(100), length=2, horizon=1)


def test_numbers_below_the_range_of_float32_warn():
    with pytest.warns(UserWarning, match="Column 0 of x varies by"):
        jg.predict(mlp(), 1e-40 * table()[0].astype(np.float64))


@pytest.mark.slow
def test_a_loss_that_squares_large_integer_targets_warns():
    x, relative = table()[0], lambda p, t: (p - t) ** 2 / t**2
    assert np.isfinite(jg.losses(mlp(), x, 40_000 + np.arange(64), loss=relative)).all()
    with pytest.warns(UserWarning, match="up to 50,063, which overflows"):
        jg.losses(mlp(), x, 50_000 + np.arange(64), loss=relative)
    for loss, size in ((lambda p, t: p / (t @ t), 10**5), (lambda p, t: p - t.sum(), 10**9)):
        with pytest.warns(UserWarning, match="overflows"):
            jg.losses(mlp(3, 4), x, np.full((64, 4), size), loss=loss)


def test_wide_variables_survive_training(tmp_path):
    def stamped(stamp, third):
        model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
        model.stamp, model.third = nnx.Variable(np.array(stamp)), nnx.Variable(np.array(third))
        return model

    model = stamped(2**40 + 5, 1 / 3)
    with pytest.warns(UserWarning, match="'stamp' holds integers that do not fit in int32"):
        jg.fit(model, *table(), epochs=1, checkpoint=tmp_path / "run")
    for each in (model, jg.load(tmp_path / "run", like=stamped(0, 0.0))):
        assert (each.stamp.get_value(), each.third.get_value()) == (2**40 + 5, 1 / 3)


def test_sparse_columns_are_their_dense_ones():
    frame = pd.DataFrame({"kind": list("abab"), "size": pd.arrays.SparseArray([0.5, 0, 0, 2])})
    sparse, dense = (
        pd.get_dummies(frame, sparse=True),
        [[0.5, 1, 0], [0, 0, 1], [0, 1, 0], [2, 0, 1]],
    )
    expected = jg.losses(mlp(), dense, [0.5, 0, 0, 2])
    np.testing.assert_array_equal(jg.losses(mlp(), sparse, frame["size"]), expected)
    assert jg.Windows(sparse, length=4, horizon=1).latest().tolist() == [dense]
    with pytest.raises(ValueError, match="NaN at row 1"):
        jg.predict(mlp(1), pd.Series(pd.arrays.SparseArray([1, np.nan])))
