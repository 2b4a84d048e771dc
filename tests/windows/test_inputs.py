import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxgrad as jg
from jaxgrad._windows.rows import WindowRows
from tests.helpers import assert_close, assert_same_model, mlp

FRAME = pd.DataFrame(
    {
        "shop": list("ab") * 10,
        "price": np.linspace(0, 1, 20),
        "sales": np.sin(np.arange(20.0)),
        "promo": np.arange(20) % 3,
        "size": [3, 5] * 10,
    }
)
OPTIONS = {"length": 3, "horizon": 2, "groups": "shop", "future": ["promo"], "static": ["size"]}


def test_future_and_static_make_a_dict_of_the_inputs():
    windows = jg.Windows(FRAME, "sales", **OPTIONS)
    assert windows.input_shape == {"past": (3, 3), "future": (2, 1), "static": (1,)}
    x, _ = windows.batch(np.arange(len(windows)))
    assert x["future"].dtype == x["static"].dtype == np.int32
    assert x["future"][..., 0].tolist() == FRAME.promo.to_numpy()[windows.target_rows].tolist()
    assert x["static"][:, 0].tolist() == [3] * 6 + [5] * 6
    traced, _ = jax.jit(lambda w, i: w.batch(i))(windows, jnp.array([7, 12]))
    for name in x:
        np.testing.assert_array_equal(traced[name][0], x[name][7])
        np.testing.assert_array_equal(WindowRows(windows).example(12)[name], x[name])
    assert np.isnan(traced["past"][1]).all()


@pytest.mark.slow
def test_every_function_takes_the_dict_as_it_takes_its_arrays():
    windows = jg.Windows(FRAME, "sales", **OPTIONS)
    x, y = windows.batch(np.arange(len(windows)))
    a, b = (mlp(windows.input_shape, windows.target_shape, batch_norm=False) for _ in "ab")
    jg.fit(a, windows, epochs=2, batch_size=4)
    jg.fit(b, x, y, epochs=2, batch_size=4)
    assert_same_model(a, b, atol=1e-6)
    assert_close(jg.grad_norms(a, windows).norm, jg.grad_norms(a, x, y).norm)
    assert jg.select(a, windows, 3).tolist() == jg.select(a, x, 3).tolist()


@pytest.mark.parametrize(
    ("targets", "options", "channels"),
    [
        ("sales", {}, (1,)),
        (["sales", "price"], {}, (1, 0)),
        (None, {}, (0, 1)),
        (FRAME.sales.to_numpy(), {}, (1,)),
        (FRAME.sales + 1, {}, None),
        ("sales", {"inputs": ["price"]}, None),
    ],
)
def test_the_targets_are_found_among_the_inputs(targets, options, channels):
    assert WindowRows(jg.Windows(FRAME, targets, **OPTIONS | options)).target_channels == channels
