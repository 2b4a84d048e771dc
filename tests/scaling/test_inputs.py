import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxgrad as jg
from tests.helpers import assert_close, compiles, mlp, slow_except, table


def standard(values):
    values = np.asarray(values, np.float64)
    return (values - values.mean(axis=0)) / values.std(axis=0)


class Weekdays(nnx.Module):
    """Looks up the last column."""

    def __init__(self):
        self.embed = nnx.Embed(7, 1, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.embed(x[:, -1].astype(int)) + x[:, :1]


class Echo(nnx.Module):
    def __call__(self, ids, mask, values):
        assert ids.dtype == np.int32 and mask.dtype == bool
        return jnp.column_stack([ids == 2**24 + 1, mask, values])


def test_a_skipped_column_reaches_an_embedding_with_all_its_codes():
    frame = pd.DataFrame({"sales": 50 * table()[1], "weekday": np.arange(64) % 7})
    inner = Weekdays()
    expected = np.asarray(inner.embed.embedding[...])[frame["weekday"]] + standard(frame)[:, :1]
    for x, skip in ((frame, ["weekday"]), (frame, "x.weekday"), (frame.to_numpy(), [1])):
        assert_close(jg.predict(jg.standardized(inner, x, skip=skip), x), expected)
    with pytest.warns(UserWarning, match="'x.weekday', which merges their codes"):
        jg.standardized(inner, frame)
    jg.standardized(inner, frame, skip=[])


def test_ids_and_masks_in_a_dict_pass_unchanged():
    values = 100 * table()[0] + 7
    x = {"ids": 2**24 + np.arange(64) % 2, "mask": np.arange(64) < 9, "values": values}
    expected = np.column_stack([np.arange(64) % 2, x["mask"], standard(values)])
    model = jg.standardized(Echo(), x)
    items = [{name: x[name][i] for name in x} for i in range(64)]
    dataset = type("Items", (), {"__len__": lambda _: 64, "__getitem__": lambda _, i: items[i]})()
    for found in (jg.predict(model, x), model(x), model(**x), jg.standardized(Echo(), dataset)(x)):
        assert_close(found, expected)
    with pytest.raises(TypeError, match="inputs 'ids', 'mask', 'values', but got 'ids'"):
        model(ids=x["ids"])


@pytest.mark.parametrize("name", ["a", "x"])
@pytest.mark.parametrize("kind", slow_except(["mlp"], ["mlp", "flax", "torch"]))
def test_a_dict_of_one_entry_serves_a_model_of_one_array(kind, name):
    x, y = table()
    inner = {
        "mlp": lambda: mlp(batch_norm=False),
        "flax": lambda: nnx.Linear(3, 1, rngs=nnx.Rngs(0)),
        "torch": lambda: pytest.importorskip("torch").nn.Linear(3, 1),
    }[kind]()
    data = {name: 100 * x + 7}
    expected = jg.predict(inner, standard(x)) * y.std() + y.mean()
    model = jg.standardized(inner, data, y)
    assert_close(jg.predict(model, data), expected)
    assert_close(jg.losses(model, data, y), (expected[:, 0] - y) ** 2)


def test_integers_are_scaled_for_a_model_that_takes_floats_and_other_large_ones_warn():
    x = {"age": np.arange(64) * 9, "flag": np.arange(64) % 2}
    inner = mlp({"age": 1, "flag": 1}, batch_norm=False)
    expected = jg.predict(inner, x | {"age": standard(x["age"])})
    assert_close(jg.predict(jg.standardized(inner, x), x), expected)

    class Sum(nnx.Module):
        def __call__(self, age, flag):
            return 0.5 * age + flag

    with pytest.warns(UserWarning, match="computes with 'age', which reaches 135"):
        jg.standardized(Sum(), x)
    assert_close(jg.standardized(Sum(), x, skip="age")(x), Sum()(**x))


@pytest.mark.parametrize(
    ("skip", "kept"), [("b", [1, 2]), (["u.b"], [1]), (["v", "a"], [0, 2, 3]), ("w.1", [5])]
)
def test_skip_names_columns_inputs_or_both(skip, kept):
    class Join(nnx.Module):
        def __call__(self, u, v, w):
            return jnp.hstack([u, v, w])

    raw = 10 * table(columns=6)[0] + 3
    u, v = (
        pd.DataFrame(raw[:, :2], columns=["a", "b"]),
        pd.DataFrame(raw[:, 2:4], columns=["b", "c"]),
    )
    x, expected = {"w": raw[:, 4:], "v": v, "u": u}, standard(raw)
    expected[:, kept] = raw[:, kept]
    found = jg.predict(jg.standardized(Join(), x, skip=skip), x)
    assert_close(found, expected)
    np.testing.assert_array_equal(found[:, kept], raw[:, kept])


def test_a_skip_that_names_nothing_is_refused():
    x = table()[0]
    for inputs, skip, error, message in (
        (pd.DataFrame(x, columns=list("abc")), ["d"], ValueError, "'d'.*columns 'x.a', 'x.b'"),
        (x, [3], ValueError, "no input or column"),
        (x, [True, False, False], TypeError, "names of columns"),
    ):
        with pytest.raises(error, match=message):
            jg.standardized(mlp(), inputs, skip=skip)
    with pytest.raises(ValueError, match="several inputs"):
        jg.standardized(mlp({"u": 3, "v": 3}), {"u": x, "v": x}, skip=[0])


@pytest.mark.parametrize("levels", [2, 3])
def test_quantiles_of_several_targets_take_their_targets_scale(levels):
    x, y = table()[0], table(columns=2, seed=1)[0] * [1, 1000] + [5, -70]
    inner = mlp(3, (2, levels), batch_norm=False)
    expected = jg.predict(inner, standard(x)) * y.std(axis=0)[:, None] + y.mean(axis=0)[:, None]
    assert_close(jg.predict(jg.standardized(inner, x, y), x), expected)


def test_new_statistics_compile_nothing():
    inner, (x, y) = mlp({"u": 3, "v": 3}), table()
    first, second = ({"u": unit * x, "v": x} for unit in (1, 50))
    jg.losses(jg.standardized(inner, first, y, skip="u.0"), first, y)
    with compiles() as seen:
        jg.losses(jg.standardized(inner, second, y, skip="u.0"), second, y)
    assert not seen
