import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._engine import placement
from tests.helpers import assert_same_model, finish, mlp, slow_except, start, table

X = np.random.default_rng(0).integers(0, 100, (40, 3))
Y = X[:, 0] % 7


def memmap(values, folder):
    np.save(path := folder / f"{values.ndim}.npy", values)
    return np.load(path, mmap_mode="r")


def pandas(values, dtype=None):
    kind = pd.Series if values.ndim == 1 else pd.DataFrame
    return kind(values, index=[f"r{i}" for i in range(40)][::-1], dtype=dtype)


def polars():
    return pytest.importorskip("polars")


def tensor(values, dtype="float32"):
    torch = pytest.importorskip("torch")
    return torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=True) * 1


FORMS = {
    **{t: lambda v, _, t=t: v.astype(t) for t in ("f2", "f8", ">f4", ">i8", "u1", "i2", "O")},
    "fortran": lambda v, _: np.asfortranarray(v, np.float32),
    "strided": lambda v, _: v[::-1].copy()[::-1],
    "memmap": memmap,
    "list": lambda v, _: v.tolist(),
    "jax": lambda v, _: jnp.asarray(v),
    "bfloat16": lambda v, _: jnp.asarray(v, jnp.bfloat16),
    "pandas": lambda v, _: pandas(v),
    "pandas Int64": lambda v, _: pandas(v, "Int64"),
    "pandas Float32": lambda v, _: pandas(v, "Float32"),
    "polars": lambda v, _: polars().Series(v) if v.ndim == 1 else polars().DataFrame(v),
    "torch": lambda v, _: tensor(v),
    "torch bfloat16": lambda v, _: tensor(v, "bfloat16"),
    "torch rows": lambda v, _: list(tensor(v)),
}


@pytest.mark.parametrize(
    "form", slow_except(["f8", "memmap", "list", "jax", "pandas Int64", "polars", "torch"], FORMS)
)
def test_one_table_gives_one_result(form, tmp_path):
    x, y = FORMS[form](X, tmp_path), FORMS[form](Y, tmp_path)
    a, b = mlp(), mlp()
    jg.fit(a, x, y, epochs=1, subset=[5, 3, 9, 20])
    jg.fit(b, X.astype(np.float32), Y.astype(np.float32), epochs=1, subset=[5, 3, 9, 20])
    assert_same_model(a, b)
    np.testing.assert_array_equal(jg.grad_norms(a, x, y).norm, jg.grad_norms(a, X, Y).norm)
    ours, plain = (jg.Windows(*data, length=3, horizon=0) for data in ((x, y), (X, Y)))
    np.testing.assert_array_equal(ours.batch([4])[0], plain.batch([4])[0])


@pytest.mark.slow
@pytest.mark.parametrize("x", [np.empty((0, 3)), [], pd.DataFrame(columns=list("abc"))])
def test_empty_input_gives_empty_results(x):
    model = mlp(3, 2)
    assert jg.predict(model, x).shape == (0, 2)
    assert jg.losses(model, x, []).shape == jg.grad_norms(model, x, []).norm.shape == (0,)
    assert jg.grads(model, x, [])["head.kernel"].shape == (0, 8, 2)
    assert list(jg.iter_grads(model, x, [])) == []
    assert (
        jg.expected_grad_norms(model, x, loss="mse").shape == jg.select(model, x, 0).shape == (0,)
    )
    assert jg.grad_kernel(model, x, X).shape == (0, 40)
    assert jg.grad_kernel(model, X, x).shape == (40, 0)
    with pytest.raises(ValueError, match="no rows to train on"):
        jg.fit(model, x, [], epochs=1)


def test_subsets_keep_their_order_and_ignore_other_rows():
    x, y = table()
    whole = jg.losses(mlp(), x, y)
    x[10:], y[10:] = np.nan, np.nan
    for subset in ([7, 2, 7], np.arange(64) < 10, pd.Series([3, 1], index=[60, 61]), []):
        picked = np.arange(64)[np.asarray(subset) if len(subset) else []]
        np.testing.assert_array_equal(jg.losses(mlp(), x, y, subset=subset), whole[picked])
    assert np.isfinite(jg.fit(mlp(), x, y, epochs=1, subset=range(10)).train_loss).all()


@pytest.mark.parametrize(
    ("subset", "error", "message"),
    [
        ([64], ValueError, "index 64, but there are 64 rows"),
        ([-1], ValueError, "never negative"),
        ([True, False], ValueError, "mask of 2 rows"),
        (np.arange(64) % 2, ValueError, "could be a mask or indices"),
        ([0.5], TypeError, "integer positions"),
        (3, ValueError, "one axis"),
    ],
)
def test_bad_subsets(subset, error, message):
    with pytest.raises(error, match=message):
        jg.predict(mlp(), table()[0], subset=subset)


def holed(value):
    x = X.astype(object if value is None else float)
    x[17, 1] = value
    return x


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (holed(np.nan), Y, ValueError, "x has NaN at row 17, column 1"),
        (holed(None), Y, ValueError, "x has NaN at row 17, column 1"),
        (holed(-np.inf), Y, ValueError, "-infinity at row 17"),
        (holed(1e300), Y, ValueError, "row 17, column 1.*finite in float32"),
        (np.ma.masked_invalid(holed(np.nan)), Y, ValueError, "NaN at row 17"),
        (pd.DataFrame(holed(np.nan), columns=list("abc"), dtype="Int64"), Y, ValueError, "'b'"),
        (
            lambda: polars().DataFrame(holed(np.nan)).fill_nan(None),
            Y,
            ValueError,
            "row 17, column 'column_1'",
        ),
        (X, holed(np.nan)[:, 1], ValueError, "y has NaN at row 17"),
        (X, Y[:-1], ValueError, "x has 40 rows, but y has 39"),
        (X[:, :2], Y, ValueError, r"in_features=\(3,\), but each row has shape \(2,\)"),
        (X, X, ValueError, r"target has shape \(3,\) and a prediction \(1,\)"),
        (X, None, TypeError, "needs targets"),
        (X, ["cat", "dog"] * 20, TypeError, r"'cat'.*np\.unique\(y, return_inverse=True\)"),
        (X, pd.Series(["cat", "dog"] * 20, dtype="category"), TypeError, "holds text"),
        (pd.DataFrame({"a": Y, "wind": "NW"}), Y, TypeError, "Column 'wind' of x holds text"),
        (pd.DataFrame({"t": pd.to_datetime(Y)}), Y, TypeError, "Column 't' of x holds dates"),
        ([[1, 2, 3], [1]], [0, 0], ValueError, "must all have one shape"),
        (lambda: polars().LazyFrame(X), Y, TypeError, "collect"),
        (X * 1j, Y, TypeError, "real numbers"),
        (X, {"a": Y}, TypeError, "y must be one array here"),
        (3.0, Y, TypeError, "scalar"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(x, y, error, message):
    model, x = mlp(), x() if callable(x) else x
    for use in (jg.losses, jg.grad_norms, lambda *args: jg.fit(*args, epochs=1)):
        with pytest.raises(error, match=message):
            use(model, x, y)
    assert_same_model(model, mlp())


def test_integers_stay_integers_for_an_embedding_and_one_column_may_be_flat():
    embed = nnx.Embed(100, 2, rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(jg.predict(embed, X), np.asarray(embed.embedding[...])[X])
    line = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(jg.predict(line, Y), jg.predict(line, Y[:, None]))


def test_a_cast_that_flattens_a_column_warns():
    frame = pd.DataFrame({"a": Y * 0.1, "time": 1.7e9 + np.arange(40), "c": 0.1})
    with pytest.warns(UserWarning, match="Column 'time' of x") as caught:
        jg.predict(mlp(), frame)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="Column 'time' of series"):
        jg.Windows(frame, length=2, horizon=1)
    with warnings.catch_warnings(action="error"), jax.enable_x64(True):
        assert jg.predict(mlp(), frame).dtype == np.float64


@pytest.mark.slow
@pytest.mark.parametrize("order", "CF")
def test_a_memmap_is_not_read_whole(tmp_path, order, monkeypatch):
    # A GPU's blocks would dwarf this pool.
    monkeypatch.setattr(placement, "ACCELERATOR", placement.CPU)
    options = {"shape": (600_000, 64), "dtype": np.float64, "fortran_order": order == "F"}
    pool = np.lib.format.open_memmap(tmp_path / "pool.npy", "w+", **options)
    model = mlp(64)
    jg.predict(model, pool[:10])
    tracemalloc.start()
    try:
        assert len(jg.predict(model, pool)) == len(pool)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < pool.nbytes / 3


@pytest.mark.slow
def test_a_long_series_is_stored_once():
    pytest.importorskip("resource")
    ratio = float(finish(start("long_series"))[0])
    assert 0.9 < ratio < 1.75
