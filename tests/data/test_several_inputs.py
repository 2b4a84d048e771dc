import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from safetensors import safe_open

import jaxgrad as jg
from tests.helpers import assert_close, assert_same_model, mlp, table


class Tabular(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(5, 2, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(6, 1, rngs=nnx.Rngs(1))

    def __call__(self, numbers, ids, age, keep):
        assert (ids.dtype, keep.dtype) == (jnp.int32, bool)
        # Ids past 2**24 would not survive a trip through floats.
        code = self.embed(ids - 2**25)
        return self.head(jnp.concatenate([numbers, jnp.where(keep[:, None], code, 0), age], 1))


class Joined(nnx.Module):
    """The same model on one array."""

    def __init__(self):
        self.model = Tabular()

    def __call__(self, x):
        return self.model(x[:, :3], x[:, 3].astype(int) + 2**25, x[:, 4:5], x[:, 5] > 0)


def several(rows=40):
    x, y = table(rows, 6)
    x[:, 3] = np.arange(rows) % 5
    named = {"numbers": x[:, :3], "ids": x[:, 3].astype(int) + 2**25, "age": x[:, 4]}
    return named | {"keep": x[:, 5] > 0}, x, y


def test_a_dict_reaches_the_model_by_keyword(host_or_accelerator):
    (named, x, _), subset = several(), np.arange(3, 40, 2)
    assert_close(jg.predict(Tabular(), named, subset=subset), jg.predict(Joined(), x)[subset])


@pytest.mark.slow
def test_every_function_takes_a_dict_as_it_takes_one_array(host_or_accelerator):
    named, x, y = several()
    ours, theirs = Tabular(), Joined()
    assert_close(jg.grad_norms(ours, named, y).norm, jg.grad_norms(theirs, x, y).norm)
    np.testing.assert_array_equal(jg.select(ours, named, 4), jg.select(theirs, x, 4))
    histories = [
        jg.fit(model, data, y, epochs=2, batch_size=8, validation=(data, y))
        for model, data in ((ours, named), (theirs, x))
    ]
    assert_close(histories[0].val_loss, histories[1].val_loss)
    assert_same_model(ours, theirs.model, atol=1e-6)


@pytest.mark.slow
def test_an_mlp_joins_its_inputs_in_its_own_order_and_saves_as_format_2(tmp_path):
    x, y = table(32, 7)
    named = {"a": x[:, 6], "z": x[:, :6].reshape(32, 2, 3)}
    ours, plain = mlp({"z": (2, 3), "a": ()}), mlp(7)
    jg.fit(ours, named, y, epochs=2, batch_size=8, checkpoint=tmp_path / "run")
    jg.fit(plain, x, y, epochs=2, batch_size=8)
    assert_close(jg.predict(jg.load(tmp_path / "run"), named), jg.predict(plain, x))
    assert_close(ours(named), plain(x))
    assert_close(ours(**named), plain(x=x))
    other_order = mlp({"a": (), "z": (2, 3)})
    assert_close(jg.predict(other_order, named), jg.predict(mlp(7), np.roll(x, 1, axis=1)))
    jg.save(plain, tmp_path / "plain")
    versions = [
        safe_open(tmp_path / name, "np").metadata()["jaxgrad.format"] for name in ("run", "plain")
    ]
    assert versions == ["2", "1"]
    named["z"] = named["z"] + 1
    with pytest.raises(ValueError, match="other data"):
        jg.fit(ours, named, y, epochs=2, batch_size=8, checkpoint=tmp_path / "run")


def test_bad_dicts_and_tuples_are_explained():
    x, y = table(8)
    model = mlp({"a": 3, "b": 1})
    holed = np.where(np.arange(8) == 5, np.nan, y)
    for data, message in [
        ({"a": x, "b": y[:7]}, r"x\['a'\] has 8 rows, but x\['b'\] has 7"),
        ({"a": x, "c": y}, r"takes rows of shape \{'a': \(3,\), 'b': \(1,\)\}, but got .*'c'"),
        ({"a": x, "b": holed}, r"x\['b'\] has NaN at row 5"),
        ((x, y), r'read as rows.*\{"a": x\[0\], "b": x\[1\]\}'),
        ((x, x), r'read as rows.*\{"a": x\[0\], "b": x\[1\]\}'),
    ]:
        with pytest.raises(ValueError, match=message):
            jg.predict(model, data)
    with pytest.raises(ValueError, match=r"x has 2 rows, but y has 8\. A tuple is read as rows"):
        jg.losses(model, (x, x), y)
    with pytest.raises(TypeError, match="give it a dict of their shapes"):
        mlp()({"a": x})
    with pytest.raises(TypeError, match="names of the model's arguments"):
        jg.predict(model, {0: x})


def test_the_column_order_of_each_input_is_watched():
    x, y = table(8)
    frame, model = pd.DataFrame(x, columns=["p", "q", "r"]), mlp({"a": 3, "b": 1})
    jg.fit(model, {"a": frame, "b": y}, y, epochs=1)
    with pytest.warns(UserWarning, match="'a.p', 'a.q', 'a.r', but got them in another order"):
        jg.predict(model, {"a": frame[["q", "p", "r"]], "b": y})
