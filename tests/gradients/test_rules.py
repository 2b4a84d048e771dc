"""Which term each way of using a weight gets, and that the term is exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxgrad as jg
from jaxgrad._gradients.jaxpr import factorize
from jaxgrad._gradients.terms import Dense, Outer, OuterSum, ScatteredRows
from tests.gradients.zoo import ZOO
from tests.helpers import (
    assert_close,
    flat,
    mlp,
    plain_grads,
    plain_jacobians,
    slow_except,
    table,
)


def factors_of(model, row):
    model.eval()
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)
    loss = lambda p: jnp.sum(nnx.merge(graphdef, p, rest, copy=True)(row[None]) ** 2)
    factors = jax.eval_shape(lambda: factorize(lambda: jax.value_and_grad(loss)(params))[1])
    paths = [".".join(map(str, path)) for path, _ in nnx.to_flat_state(params)]
    return dict(zip(paths, factors.terms, strict=True)), factors.arrays


@pytest.mark.parametrize("name", ["plain", "transposed", "reshaped", "nested jit", "remat"])
def test_dense_layers_take_the_factored_path(name):
    terms, _ = factors_of(ZOO[name](nnx.Rngs(0)), jnp.ones(4))
    assert type(terms["a.kernel"]) is type(terms["b.kernel"]) is Outer


@pytest.mark.parametrize("name", ["masked", "normalised", "cond"])
def test_other_weights_stay_dense(name):
    assert type(factors_of(ZOO[name](nnx.Rngs(0)), jnp.ones(4))[0]["a.kernel"]) is Dense


def test_an_mlp_holds_no_matrix_and_a_shared_factor_once():
    terms, vectors = factors_of(mlp(width=64), jnp.ones(3))
    assert max(vector.size for vector in vectors) == 64
    assert terms["blocks.1.linear.bias"].vector is terms["blocks.1.linear.kernel"].errors


def test_the_compiled_program_never_forms_the_product():
    loss = lambda w, x: jnp.sum(jnp.tanh(x @ w))
    score = jax.jit(jax.vmap(jg.value_and_grad_norm(loss), (None, 0)))
    program = score.lower(jnp.ones((300, 200)), jnp.ones((64, 300))).compile()
    assert program.cost_analysis()["flops"] < 1.2 * (2 * 64 * 300 * 200)  # The forward pass.
    assert "64,300,200" not in program.as_text() and "64,200,300" not in program.as_text()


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


# A case for each rule.
QUICK = [
    "sequence",
    "packed",
    "sliced twice",
    "concatenated",
    "padded",
    "flipped",
    "convolution",
    "lookup",
    "tied to the head",
    "scan",
]


@pytest.mark.parametrize("name", slow_except(QUICK, CASES))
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


@pytest.mark.parametrize(("fill", "kind"), [(0.0, Outer), (1.0, Dense)])
def test_only_padding_with_zeros_keeps_a_product(fill, kind):
    a, e = jnp.asarray(normal(1, 3)), jnp.asarray(normal(1, 2, seed=1))
    factors = factorize(lambda: (None, lax.pad(a.T @ e, fill, [(1, 1, 0)] * 2)))[1]
    assert type(factors.terms[0]) is kind
    assert_close(factors.squared_norm(), np.square(np.pad(a.T @ e, 1, constant_values=fill)).sum())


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


@pytest.mark.slow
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


def test_a_large_table_is_never_formed():
    loss = lambda w, at: jnp.sum(jnp.tanh(w[at]))
    score = jax.jit(jax.vmap(jg.value_and_grad_norm(loss), (None, 0)))
    program = score.lower(jnp.ones((30_000, 8)), jnp.ones((64, 16), jnp.int32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 30_000 * 8 * 4
