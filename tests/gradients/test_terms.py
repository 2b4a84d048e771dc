import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxgrad as jg
from jaxgrad._gradients import terms
from jaxgrad._gradients.jaxpr import factorize
from jaxgrad._gradients.terms import Dense, Factors, OrthogonalSum, Outer, OuterSum, ScatteredRows
from tests.helpers import assert_close, flat, plain_grads, plain_jacobians, table


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def ids(x, low=0, high=9):
    """Twelve ids, some of them equal."""
    return low + (jnp.abs(x[:12]) * 100).astype(jnp.int32) % (high - low)


def conv(layout="NCHW", kernel="OIHW", strides=(1, 1), padding="SAME", **options):
    def apply(w, x):
        image = x.reshape([{"N": -1, "C": 4, "H": 4, "W": 3}[axis] for axis in layout])
        numbers = layout, kernel, layout
        return lax.conv_general_dilated(
            image, w, strides, padding, dimension_numbers=numbers, **options
        )

    return apply


def recurrent(w, x, reverse=False):
    def step(h, row):
        h = jnp.tanh(h @ w + row)
        return h, h

    return lax.scan(step, x[:6], x.reshape(-1, 6)[:3], reverse=reverse)[1]


def nested(w, x):
    return lax.scan(lambda h, _: (h + recurrent(w, h).sum(), h), x, length=2)[0]


def looked_up_in_a_scan(w, x):
    return lax.scan(lambda h, word: (jnp.tanh(h + take(w, word)), h), x[:4], ids(x))[0]


def packed(w, x, other):
    q, k, v = jnp.split(w, 3)
    x, other = x.reshape(-1, 4), other.reshape(-1, 4)
    return jnp.tanh(x @ q.T) * (other @ k.T) + other @ v.T


def side_by_side(w, x):
    return x[:5] @ jnp.concatenate([w, jnp.ones((5, 2))], axis=1)


def take(w, at, **options):
    return jnp.take(w, at, axis=0, **options)


# The kind of term, the weight's shape, and the outputs for a weight and a row of 96 numbers.
CASES = {
    "sequence": (OuterSum, (8, 5), lambda w, x: x.reshape(3, 4, 8) @ w),
    "wide": (OuterSum, (48, 40), lambda w, x: jnp.tanh(x.reshape(2, 48) @ w)[:, :3]),
    "used twice": (OuterSum, (6, 6), lambda w, x: jnp.tanh(x[:6] @ w) @ w),
    "and transposed": (OuterSum, (6, 4), lambda w, x: jnp.tanh(x[:6] @ w) @ w.T),
    "and reshaped": (Dense, (6, 4), lambda w, x: (x[:6] @ w) @ w.reshape(4, 6)),
    "heads": (OuterSum, (8, 2, 3), lambda w, x: jnp.einsum("ti,ihd->thd", x.reshape(-1, 8), w)),
    "groups": (OuterSum, (2, 4, 3), lambda w, x: x.reshape(2, -1, 4) @ w),
    "packed": (OuterSum, (9, 4), lambda w, x: packed(w, x, x)),
    "packed, two inputs": (OuterSum, (9, 4), lambda w, x: packed(w, x, x[::-1])),
    "sliced twice": (OuterSum, (7, 4), lambda w, x: (x[:4] @ w[::2]) @ w[1:4].T),
    "concatenated": (Outer, (5, 3), side_by_side),
    "padded": (Outer, (5, 3), lambda w, x: x[:7] @ jnp.pad(w, 1)),
    "one of a stack": (Dense, (5, 8, 3), lambda w, x: x.reshape(-1, 8) @ w[2]),
    "flipped": (OuterSum, (4, 4), lambda w, x: jnp.tanh(x[:4] @ w) @ w[::-1]),
    "penalised": (Dense, (8, 5), lambda w, x: x.reshape(-1, 8) @ w + jnp.sum(w**2)),
    "convolution": (OuterSum, (5, 4, 3, 2), conv()),
    "channels last": (OuterSum, (2, 3, 4, 5), conv("NHWC", "HWIO", (2, 1), [(2, 0), (0, 1)])),
    "cropping": (OuterSum, (5, 4, 2, 2), conv(padding=[(-1, 1), (1, -1)], strides=(3, 2))),
    "dilated": (OuterSum, (5, 4, 2, 2), conv(rhs_dilation=(2, 1), padding="VALID")),
    "transposed": (OuterSum, (5, 4, 3, 2), conv(lhs_dilation=(2, 3), padding=[(2, 2), (1, 1)])),
    "grouped": (OuterSum, (6, 2, 2, 2), conv(feature_group_count=2)),
    "depthwise": (OuterSum, (2, 2, 1, 4), conv("NHWC", "HWIO", feature_group_count=4)),
    "convolved twice": (OuterSum, (4, 4, 2, 2), lambda w, x: conv()(w, jnp.tanh(conv()(w, x)))),
    "lookup": (ScatteredRows, (40, 3), lambda w, x: w[ids(x, -4)]),
    "small table": (ScatteredRows, (9, 3), lambda w, x: w[ids(x).astype(jnp.uint8)]),
    "many ids": (ScatteredRows, (200, 2), lambda w, x: take(w, (x * 9).astype(jnp.int32))),
    "filled": (ScatteredRows, (30, 3), lambda w, x: take(w, ids(x, 0, 60), fill_value=0)),
    "clipped": (ScatteredRows, (30, 3), lambda w, x: take(w, ids(x, -9, 60), mode="clip")),
    "out of range": (ScatteredRows, (30, 3), lambda w, x: w[ids(x, 0, 60)]),
    "columns": (ScatteredRows, (3, 30), lambda w, x: w[:, ids(x)]),
    "two lookups": (ScatteredRows, (60, 3), lambda w, x: w[ids(x)] * w[ids(x[12:])]),
    "lookup in a scan": (ScatteredRows, (30, 4), looked_up_in_a_scan),
    "part of each row": (Dense, (30, 4), lambda w, x: w[ids(x), :2]),
    "tied to the head": (OuterSum, (9, 4), lambda w, x: jnp.tanh(w[ids(x)]) @ w.T),
    "scan": (OuterSum, (6, 6), recurrent),
    "both ways": (OuterSum, (6, 6), lambda w, x: recurrent(w, x) * recurrent(w.T, x, True)),
    "nested scans": (OuterSum, (6, 6), nested),
}


@pytest.mark.parametrize("name", CASES)
def test_a_term_has_the_norms_and_inner_products_of_the_plain_gradient(name):
    kind, shape, outputs = CASES[name]
    w, rows = jnp.asarray(0.3 * normal(*shape)), normal(4, 96, seed=1)
    gradient = jax.grad(lambda w, x: jnp.sum(jnp.sin(outputs(w, x))))

    @jax.jit
    def measure(w, rows):
        factors = jax.vmap(lambda x: factorize(lambda: (None, gradient(w, x)))[1])(rows)
        assert type(factors.terms[0]) is kind
        kept = factors.compact()
        norms = [each.norms(careful=c)[1] for each in (factors, kept) for c in (False, True)]
        return jax.vmap(gradient, (None, 0))(w, rows), norms, kept.inner(kept)

    plain, norms, inner = measure(w, rows)
    plain = np.asarray(plain, np.float64).reshape(4, -1)
    assert_close(np.array(norms), [np.linalg.norm(plain, axis=1)] * 4)
    assert_close(inner, plain @ plain.T)


class Reader(nnx.Module):
    """Each of Flax's layers that has a rule of its own."""

    def __init__(self, rngs):
        self.words = nnx.Embed(40, 4, rngs=rngs)
        self.up = nnx.ConvTranspose(4, 4, (2,), 2, transpose_kernel=True, rngs=rngs)
        self.conv = nnx.Conv(4, 4, (3,), feature_group_count=2, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.lstm = nnx.RNN(nnx.OptimizedLSTMCell(4, 3, rngs=rngs))
        self.gru = nnx.RNN(nnx.GRUCell(3, 2, rngs=rngs), reverse=True)

    def __call__(self, x):
        h = self.conv(self.up(5 * self.words(x)))
        h = nnx.max_pool(h, (2,), (2,)) + nnx.avg_pool(h, (3,), (2,), "SAME")
        return self.gru(self.lstm(h + self.attention(h))).mean(axis=1)


def test_flax_layers_are_factored_and_exact():
    model = Reader(nnx.Rngs(0))
    x, y = np.random.default_rng(0).integers(6, size=(5, 4)), table(5, 2)[0]
    assert_close(
        jg.grad_norms(model, x, y).norm, np.linalg.norm(flat(plain_grads(model, x, y)[1]), axis=1)
    )
    jacobians = plain_jacobians(model, x)
    assert_close(jg.grad_kernel(model, x), jacobians @ jacobians.T)

    graph, params, rest = nnx.split(model, nnx.Param, ...)
    loss = lambda p: nnx.merge(graph, p, rest, copy=True)(x[:1]).sum()
    factors = jax.eval_shape(lambda: factorize(lambda: jax.value_and_grad(loss)(params))[1])
    kinds = {"kernel": OuterSum, "embedding": ScatteredRows, "bias": Dense}
    expected = [kinds[path[-1]] for path, _ in nnx.to_flat_state(params)]
    assert list(map(type, factors.terms)) == expected


@pytest.mark.parametrize("width", [6, 96])
def test_steps_that_nearly_cancel_keep_their_digits(width):
    a, e = normal(3, 1, 1, width), normal(3, 1, 1, width, seed=1)
    inputs = np.concatenate([a, a + 1e-3 * normal(3, 1, 1, width, seed=2)], axis=2)
    errors = np.concatenate([e, -e], axis=2)
    exact = (inputs.astype(np.float64).mT @ errors).reshape(3, -1)
    factors = Factors.of([OuterSum(jnp.asarray(inputs), jnp.asarray(errors))])
    kept = factors.compact()
    assert type(kept.terms[0]) is (Dense if width == 6 else OrthogonalSum)
    for norms in (factors.norms(careful=False)[1], factors.squared_norm() ** 0.5):
        assert_close(norms, np.linalg.norm(exact, axis=1), rtol=1e-3)
    np.testing.assert_allclose(np.diag(kept.inner(kept)), (exact**2).sum(axis=1), rtol=2e-3)


def test_steps_that_repeat_or_vanish_or_are_nearly_dependent_can_be_orthonormalized():
    inputs, errors = normal(4, 1, 12, 2) @ normal(2, 60, seed=1), normal(4, 1, 12, 70, seed=2)
    inputs += np.float32([0, 1e-7, 1e-5, 1e-3]).reshape(4, 1, 1, 1) * normal(*inputs.shape, seed=3)
    inputs[..., 0, :], inputs[..., 5, :] = 0, inputs[..., 2, :]
    exact = (inputs.astype(np.float64).mT @ errors).reshape(4, -1)
    kept = OuterSum(jnp.asarray(inputs), jnp.asarray(errors)).orthogonal()
    assert_close(kept.squared_norm(), (exact**2).sum(axis=1), rtol=1e-5)
    assert_close(kept.inner(kept), exact @ exact.T)


def test_a_large_product_is_formed_in_parts_and_can_be_differentiated(monkeypatch):
    def plain(w, x):
        return jnp.linalg.norm(jax.grad(loss)(w, x))

    monkeypatch.setattr(terms, "_SLAB", 20)
    loss = lambda w, x: jnp.sum(jnp.tanh(x @ w))
    ours = lambda w, x: jg.value_and_grad_norm(loss)(w, x)[1]
    both = lambda f: jax.jit(jax.vmap(jax.value_and_grad(f), (None, 0)))
    w, rows = 0.3 * normal(11, 6), normal(3, 4, 11)
    for actual, expected in zip(both(ours)(w, rows), both(plain)(w, rows), strict=True):
        assert_close(actual, expected)


def three_rows(kind):
    """Terms of three rows that are far from orthogonal, and their gradients."""
    shapes = {"outer": (1, 7, 5), "sum": (3, 7, 5), "long sum": (40, 200, 300)}
    if kind == "dense":
        return Dense(vectors := 1 + normal(3, 50)), vectors
    if kind == "rows":
        at, values = np.array([[0, 1, 7], [1, 7, 30], [7, 0, 2]]), 1 + normal(3, 3, 4)
        return ScatteredRows(at, values, 31), np.eye(31)[at].mT @ values
    steps, m, n = shapes[kind]
    a, e = 1 + normal(3, 1, steps, m), 1 + normal(3, 1, steps, n, seed=1)
    return Outer(a[:, 0, 0], e[:, 0, 0]) if kind == "outer" else OuterSum(a, e), a.mT @ e


@pytest.mark.parametrize("kind", ["dense", "outer", "sum", "long sum", "rows"])
def test_a_sketch_is_unbiased_and_its_error_falls_with_the_root_of_its_size(kind, monkeypatch):
    monkeypatch.setattr(terms, "_MOST_SIGNS", 1000)  # So that wide factors are hashed first.
    term, gradients = three_rows(kind)
    factors = Factors.of([term, term])  # Leaves with the same signs would count twice.
    exact = 2 * np.inner(*[gradients.reshape(3, -1)] * 2)
    keys = jax.random.split(jax.random.key(0), 200)

    def errors(d):
        sketch = jax.jit(jax.vmap(lambda key, factors: factors.sketch(key, d), (0, None)))
        sketches = np.asarray(sketch(keys, factors), np.float64)
        alone = jax.jit(lambda f: f.sketch(keys[0], d))(jax.tree.map(lambda a: a[1], factors))
        assert_close(alone, sketches[0, 1])
        return (sketches @ sketches.mT - exact) / exact.max()

    for d in (8, 128):
        found = errors(d)
        assert np.all(np.abs(found.mean(axis=0)) < 4 * found.std(axis=0) / 200**0.5)
        assert found.std() < 3 / d**0.5


def test_a_large_table_is_never_formed():
    loss = lambda w, at: jnp.sum(jnp.tanh(w[at]))
    score = jax.jit(jax.vmap(jg.value_and_grad_norm(loss), (None, 0)))
    program = score.lower(jnp.ones((30_000, 8)), jnp.ones((64, 16), jnp.int32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 30_000 * 8 * 4
