"""Sums over the rows of a batch, from each kind of term."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgrad._gradients import terms
from jaxgrad._gradients.jaxpr import row_gradient
from tests.gradients.test_rules import CASES, ids, normal
from tests.helpers import assert_close, slow_except

# Their terms' entries are in another order than the weight's.
REORDERED = {
    "mixed": ((4, 6), lambda w, x: x[:8] @ w[::-1].T.reshape(8, 3)),
    "mixed sum": ((3, 4, 2), lambda w, x: x.reshape(-1, 8) @ w.transpose(2, 0, 1).reshape(8, 3)),
    "axes apart": ((2, 5, 3), lambda w, x: jnp.einsum("ji,iok->ok", x[:4].reshape(2, 2), w)),
    "table on two axes": ((3, 4, 2), lambda w, x: w.swapaxes(0, 1).reshape(12, 2)[ids(x)]),
    "shuffled table": (
        (12, 2),
        lambda w, x: w.reshape(3, 4, 2).swapaxes(0, 1).reshape(12, 2)[ids(x)],
    ),
    "thin": ((96, 70), lambda w, x: jnp.stack([x, x**2]) @ w),
    "unused": ((3, 2), lambda w, x: x),
    "scalar": ((), lambda w, x: w * x),
}
USES = {name: case[1:] for name, case in CASES.items()} | REORDERED


@pytest.mark.parametrize("name", slow_except(["mixed"], USES))
def test_sums_of_a_term_are_those_of_the_plain_gradient(name, monkeypatch):
    if name in ("groups", "heads", "mixed sum", "grouped", "thin", "channels last"):
        monkeypatch.setattr(terms, "_SLAB", 1000 if name == "thin" else 11)
    shape, outputs = USES[name]
    w, rows, weights = jnp.asarray(0.3 * normal(*shape)), normal(4, 96, seed=1), normal(4, seed=2)
    gradient = jax.grad(lambda w, x: jnp.sum(jnp.sin(outputs(w, x))))

    @jax.jit
    def measure(w, rows):
        held = jax.vmap(lambda x: row_gradient(lambda: (None, gradient(w, x)))[1])(rows)
        plain = jax.vmap(gradient, (None, 0))(w, rows)
        dots = jax.vmap(lambda each: each.dot(w))(held)
        return plain, dots, *held.moments(weights), *held.clipped_sum(2.0, weights)

    plain, dots, total, squares, clipped, norms = measure(w, rows)
    plain = np.asarray(plain, np.float64)
    exact = np.linalg.norm(plain.reshape(4, -1), axis=1)
    assert_close(norms, exact)
    assert_close(dots, plain.reshape(4, -1) @ np.ravel(w))
    assert_close(squares, np.tensordot(weights, plain**2, 1))
    assert_close(total, np.tensordot(weights, plain, 1))
    assert_close(clipped, np.tensordot(weights * 2 / np.maximum(exact, 2), plain, 1))


@pytest.mark.parametrize(
    "kind", slow_except(["outer"], ["outer", "formed", "orthogonal", "in slabs"])
)
def test_no_row_moves_a_clipped_sum_by_more_than_the_clip(kind, monkeypatch):
    if kind == "in slabs":
        monkeypatch.setattr(terms, "_SLAB", 8)
    steps, m, n = {"outer": (1, 5, 7), "orthogonal": (2, 80, 70)}.get(kind, (2, 7, 5))
    a, e, clip = normal(6, steps, m), normal(6, steps, n, seed=1), 1e-3

    @jax.jit
    def clipped(a, e):
        held = jax.vmap(lambda a, e: row_gradient(lambda: (None, a.T @ e))[1])(a, e)
        return held.clipped_sum(clip, jnp.ones(6))[0]

    def added_by(inputs, errors):
        a[0], e[0] = inputs, errors
        return np.asarray(clipped(a, e), np.float64) - others

    first, second, others = a[0].copy(), e[0].copy(), 0
    others = added_by(0, 0)
    unit = first.T @ second / np.linalg.norm(first.T @ second)
    # A square overflows, vanishes, or does both.
    for left, right in [(1, 1), (1e18, 1e18), (1e35, 1), (1, 1e35), (1e18, 1e-20), (1e-25, 1e25)]:
        assert_close(added_by(left * first, right * second), clip * unit, rtol=1e-4)
    assert_close(added_by(1e-30 * first, 1e37 * second), clip * unit, rtol=1e-4)
    # The reciprocal of a factor's size is below float32's range.
    for size in (9e37, 2e38, 3.4e38):
        top = first * (size / np.linalg.norm(first.astype(np.float64)))
        assert_close(added_by(top, 1e-3 * second), clip * unit, rtol=1e-4)
        assert np.linalg.norm(added_by(size * np.eye(steps, m), second)) < 1.0001 * clip
    for left, right in [(np.nan, 1), (1, np.inf), (0, np.inf), (1e30, 1e30)]:
        assert np.linalg.norm(added_by(left * first, right * second)) < 1e-5 * clip
    if steps == 2:
        cancelling = added_by(1024 * np.sign(first[0]), 1024 * np.sign(second[0]) * [[1], [-1]])
        assert np.linalg.norm(cancelling) < 1.0001 * clip
