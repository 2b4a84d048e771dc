import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg
from tests.helpers import assert_close, table

RNG = np.random.default_rng(0)
FLOATS = {"w": RNG.normal(size=(3, 3)).astype(np.float32), "b": np.ones(3, np.float32)}


def loss(params, x, *, y):
    hidden = params["act"](x @ params["w"] + params["b"])
    return y * jnp.sum((hidden @ params["w"].T)[params["ids"]] ** 2)


def test_it_sums_each_rows_clipped_gradient():
    (x, y), fixed = table(9), {"act": jnp.tanh, "ids": np.array([0, 2])}
    y[0], y[1], y[2] = 0, 1e30, np.nan
    one = jax.value_and_grad(lambda floats, x, y: loss(floats | fixed, x, y=y))
    values, gradients = jax.jit(jax.vmap(one, (None, 0, 0)))(FLOATS, x, y)
    gradients = {k: np.delete(np.array(v, np.float64), [0, 2], 0) for k, v in gradients.items()}
    norms = np.sqrt(sum(np.sum(v.reshape(7, -1) ** 2, axis=1) for v in gradients.values()))
    clip = np.median(norms)

    @jax.jit
    def ours(floats, clip):
        return jg.value_and_clipped_grad(loss, clip)(floats | fixed, x, y=y)

    own_values, total = ours(FLOATS, clip)
    np.testing.assert_allclose(own_values, values, rtol=1e-5)
    assert total["act"] is None and total["ids"] is None
    for name, each in gradients.items():
        assert_close(total[name], np.tensordot(np.minimum(1, clip / norms), each, 1))


def test_an_empty_batch_sums_to_zero_in_the_parameters_dtype():
    step = jax.jit(jg.value_and_clipped_grad(lambda w, x: jnp.sum(x @ w), 1.0))
    values, total = step(jnp.ones((3, 2), jnp.bfloat16), np.ones((0, 3), np.float32))
    assert values.shape == (0,) and total.dtype == jnp.bfloat16 and not np.any(total)


def test_a_traced_clip_that_is_no_norm_gives_nan_and_not_an_unclipped_sum():
    x = np.array([[3.0, 4.0]], np.float32)
    total = jax.jit(lambda clip: jg.value_and_clipped_grad(jnp.dot, clip)(jnp.ones(2), x)[1])
    expected = [[0.6, 0.8], [3, 4], [0, 0], [np.nan] * 2, [np.nan] * 2]
    np.testing.assert_allclose([total(c) for c in (1.0, np.inf, 0.0, np.nan, -1.0)], expected, 1e-6)


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="fun must be"):
        jg.value_and_clipped_grad(None, 1.0)
    for clip in (0, -1, np.nan):
        with pytest.raises(ValueError, match="clip must be"):
            jg.value_and_clipped_grad(loss, clip)
    for batch in ((), (1.0,), (np.ones(2), np.ones(3))):
        with pytest.raises(ValueError, match="first axis"):
            jg.value_and_clipped_grad(loss, 1.0)(FLOATS, *batch)
