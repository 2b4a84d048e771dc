import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import jaxgrad as jg
from jaxgrad._door import prepare
from jaxgrad._engine import cpu
from jaxgrad._engine.cpu import is_slow
from jaxgrad._engine.forward import prediction_pass
from jaxgrad._engine.programs import compile_now
from jaxgrad._training.driver import most_steps
from tests.helpers import arrays, assert_close, compiles, flat, mlp, plain_grads, slow_except

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU rewrites.")


def normal(*shape):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)


def assert_same_when_rewritten(function, *args):
    assert is_slow(jax.make_jaxpr(function)(*args))
    program = compile_now(function, *args)
    for actual, expected in zip(program(*args), jax.jit(function)(*args), strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected)
    return program.compiled.as_text()


def with_gradients(layer):
    """The outputs, the gradients of a batch, and each row's gradient by the kernel."""

    def function(x, w):
        gradient = jax.grad(lambda x, w: jnp.sum(jnp.sin(layer(x, w))), (0, 1))
        return layer(x, w), *gradient(x, w), jax.vmap(lambda row: gradient(row[None], w)[1])(x)

    return function


# The shapes of a row and of the kernel, and the arguments of the convolution.
CONVOLUTIONS = {
    "plain": ((4, 7, 6), (5, 4, 3, 2), ((1, 1), "SAME"), {}),
    "strided and cropped": ((4, 9, 8), (5, 4, 2, 3), ((2, 3), [(-1, 2), (1, 0)]), {}),
    "dilated": ((2, 9), (3, 2, 3), ((1,), "VALID"), {"rhs_dilation": (2,)}),
    "transposed": ((2, 4, 3), (3, 2, 3, 2), ((1, 1), [(2, 2), (1, 1)]), {"lhs_dilation": (2, 3)}),
    "grouped": ((4, 6, 5), (6, 2, 2, 2), ((1, 2), "SAME"), {"feature_group_count": 2}),
    "depthwise": (
        (3, 7, 6),
        (6, 1, 3, 2),
        ((2, 1), "SAME"),
        {"feature_group_count": 3, "rhs_dilation": (1, 2)},
    ),
    "long": ((2, 300), (3, 2, 2), ((1,), "SAME"), {}),
    "as large as its image": ((2, 3, 3), (4, 2, 3, 3), ((1, 1), "VALID"), {}),
    "3-D, channels last": (
        (4, 3, 4, 2),
        (2, 2, 2, 2, 3),
        ((1, 1, 1), "SAME"),
        {"dimension_numbers": ("NDHWC", "DHWIO", "NDHWC")},
    ),
}


@pytest.mark.parametrize("name", slow_except(["plain", "grouped", "depthwise"], CONVOLUTIONS))
def test_a_convolution_and_its_gradients_are_unchanged(name, monkeypatch):
    monkeypatch.setattr(cpu, "_PATCH_BYTES", 10_000)  # So that some take several turns.
    row, kernel, args, options = CONVOLUTIONS[name]
    layer = lambda x, w: lax.conv_general_dilated(x, w, *args, **options)
    assert_same_when_rewritten(with_gradients(layer), normal(6, *row), 0.2 * normal(*kernel))


def test_sums_over_rows_are_unchanged(monkeypatch):
    monkeypatch.setattr(cpu, "_IS_SLOW_OVER_ROWS", True)
    cases = {
        "ni,no->io": [(130, 9), (130, 20)],
        "no,ni->oi": [(130, 20), (130, 9)],
        "na,nb->ab": [(130, 2), (130, 20)],
        "nti,nto->oi": [(26, 5, 8), (26, 5, 8)],
        "nit,tno->io": [(12, 9, 12), (12, 12, 10)],
        "nab,ncd->abcd": [(128, 3, 4), (128, 5, 2)],
    }
    for subscripts, shapes in cases.items():
        left, right = normal(*shapes[0]), jnp.sin(normal(*shapes[1]))
        product = functools.partial(jnp.einsum, subscripts)
        assert is_slow(jax.make_jaxpr(product)(left, right))
        expected = np.einsum(subscripts, *(np.asarray(each, float) for each in (left, right)))
        assert_close(compile_now(product, left, right)(left, right), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_sums_over_steps_are_unchanged(axis):
    x, total = normal(33, 63, 32), lambda x: x.sum(axis)
    assert is_slow(jax.make_jaxpr(total)(x))
    assert_close(compile_now(total, x)(x), np.asarray(x, float).sum(axis))


def test_pooling_and_its_gradient_are_unchanged_even_with_ties():
    windows = [((2, 2), (2, 2)), ((3, 2), (2, 1)), ((2, 1), (3, 2))]

    def function(x):
        results = []
        for pool, sizes, padding in itertools.product(
            (nnx.max_pool, nnx.avg_pool), windows, ("VALID", "SAME")
        ):
            y, vjp = jax.vjp(lambda x: pool(x, *sizes, padding), x)  # noqa: B023
            results += y, *vjp(normal(*y.shape))
        return results

    text = assert_same_when_rewritten(function, jnp.round(normal(2, 7, 5, 3)))
    assert "reduce-window(" not in text and "select-and-scatter(" not in text


def test_layers_between_convolutions_are_unchanged_with_their_channels_last():
    def network(x, w):
        h = lax.conv_general_dilated(x, w, (1, 1), "SAME")
        h = jax.nn.relu(h + w[None, :, 0, :1, :1]) / jnp.std(h, axis=(2, 3), keepdims=True)
        h = lax.reduce_window(h, -np.inf, lax.max, (1, 1, 2, 3), (1, 1, 2, 1), "SAME")
        h = jnp.pad(h[:, 1:, ::2], [(0, 0), (0, 0), (1, 0), (0, 2)])
        return lax.conv_general_dilated(jnp.tanh(h), w, (1, 1), "SAME").reshape(len(x), -1)

    assert_same_when_rewritten(with_gradients(network), normal(3, 3, 8, 5), normal(4, 3, 2, 2) / 3)


@pytest.mark.slow
def test_a_cnn_trains_and_is_scored_as_in_plain_jax(monkeypatch):
    monkeypatch.setattr(cpu, "_PATCH_BYTES", 10_000)
    rngs, x, y = nnx.Rngs(0), np.array(normal(16, 8, 8, 2)), np.array(normal(16, 3))
    pool = lambda h: nnx.max_pool(h, (2, 2), (2, 2)).mean(axis=(1, 2))
    model = nnx.Sequential(nnx.Conv(2, 3, (3, 3), rngs=rngs), jnp.tanh, pool)
    start, gradients = arrays(model), plain_grads(model, x, y)[1]
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    norms = jg.grad_norms(model, x, y, mesh=mesh).norm
    assert_close(norms, np.linalg.norm(flat(gradients), axis=1))
    jg.fit(model, x, y, epochs=1, batch_size=16, optimizer=optax.sgd(0.5), mesh=mesh)
    for path, value in arrays(model).items():
        assert_close(value, start[path] - 0.5 * gradients[path].mean(axis=0))


def test_a_model_of_large_images_is_compiled_once_and_steps_without_a_loop(own_programs):
    model = nnx.Conv(1, 32, (3, 3), rngs=nnx.Rngs(0))
    job = prepare(model, np.zeros((2, 64, 64, 1)))
    with compiles() as seen:
        chunk_size = prediction_pass(job).chunk_size
    assert len(seen) == 1 and chunk_size * 64 * 64 * 32 * 4 <= job.placement.limits.chunk_bytes
    assert most_steps(job) == (1 if job.placement.on_host else 512)
    assert most_steps(prepare(mlp(), np.zeros((2, 3)))) == 512


def test_loops_branches_and_calls_are_entered():
    def step(x, w):
        layer = jax.checkpoint(lambda x, w: lax.conv_general_dilated(x, w, (1,), "SAME"))
        return w - 0.01 * jax.jit(jax.grad(lambda w: jnp.sum(jnp.sin(layer(x, w)))))(w)

    def function(x, w, count):
        w = lax.scan(lambda w, _: (step(x, w), None), w, length=2)[0]
        w = lax.fori_loop(0, count, lambda _, w: step(x, w), w)
        return [lax.cond(count > 1, step, lambda x, w: w, x, w)]

    text = assert_same_when_rewritten(function, normal(3, 2, 9), normal(4, 2, 3), jnp.int32(2))
    layouts = {part.split()[0].rstrip(",") for part in text.split("dim_labels=")[1:]}
    assert layouts <= {"b0f_0io->b0f", "b01f_01io->b01f"} and layouts


ANGLES = {
    "sin": (jnp.sin, np.sin, np.cos),
    "cos": (jnp.cos, np.cos, lambda x: -np.sin(x)),
    "atan": (jnp.arctan, np.arctan, lambda x: 1 / (1 + x * x)),
}


@pytest.mark.parametrize("name", ANGLES)
def test_functions_of_angles_are_within_two_ulps_of_one_for_any_float(name, optimized):
    function, exact, slope = ANGLES[name]
    rng = np.random.default_rng(0)
    any_float = rng.integers(2**32, size=2**16, dtype=np.uint32).view(np.float32)
    edges = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, np.finfo(np.float32).max]
    octants = np.arange(4096) * np.pi / 4
    x = np.concatenate([edges, any_float, octants, rng.normal(0, 3, 2**16)], dtype=np.float32)
    both = jax.vmap(jax.value_and_grad(function))
    assert is_slow(jax.make_jaxpr(both)(x))
    values, slopes = map(np.asarray, compile_now(both, x)(x))
    with np.errstate(invalid="ignore"):
        wide = x.astype(float)
        np.testing.assert_allclose(values, exact(wide), rtol=0, atol=2**-22)
        np.testing.assert_allclose(slopes, slope(wide), rtol=0, atol=2**-22)
        small = (1e-30 < np.abs(x)) & (np.abs(x) < 1)
    np.testing.assert_allclose(values[small], exact(wide[small]), rtol=2**-22)
    assert values[:2].tobytes() == exact(x[:2]).tobytes()  # With the sign of zero.
    assert name == "atan" or np.nanmax(np.abs(values)) == 1


def test_a_dense_network_is_left_as_it_is():
    gradient = jax.grad(lambda w, x: jnp.tanh(x @ w).sum())
    assert not is_slow(jax.make_jaxpr(gradient)(normal(3, 4), normal(5, 3)))
