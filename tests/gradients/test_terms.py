"""The arithmetic of terms: steps that cancel, large products and sketches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg
from jaxgrad._gradients import terms
from jaxgrad._gradients.terms import Dense, Factors, OrthogonalSum, Outer, OuterSum, ScatteredRows
from tests.gradients.test_rules import normal
from tests.helpers import (
    assert_close,
    slow_except,
)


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


def test_careful_norms_reach_the_largest_numbers():
    def norms(inputs, errors):
        summed = OuterSum(inputs[:, None, None], errors[:, None, None])
        each = Outer(inputs, errors), summed, summed.orthogonal(), summed.dense()
        return [term.careful_norm() for term in each], Dense(inputs).careful_norm()

    sizes = np.array([1e-30, 1, 8e37, 9e37, 3.4e38])
    inputs, errors = np.float32(sizes[:, None] * [0.6, 0.8]), np.full((5, 4), 0.25, np.float32)
    products, alone = jax.jit(norms)(inputs, errors)
    np.testing.assert_allclose(products, [sizes / 2] * 4, rtol=1e-6)
    np.testing.assert_allclose(alone, sizes, rtol=1e-6)


@pytest.mark.slow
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


@pytest.mark.parametrize(
    "kind", slow_except(["outer"], ["dense", "outer", "sum", "long sum", "rows"])
)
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
