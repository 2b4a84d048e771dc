"""`grad_kernel` in blocks. test_norms.py compares it with plain autodiff for the whole zoo."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._gradients.kernel import Embedded
from tests.gradients.zoo import Custom
from tests.helpers import (
    assert_close,
    mlp,
    plain_jacobians,
    table,
)


def test_a_kernel_between_two_sets_of_several_blocks():
    model, x1, x2 = mlp(3, 2), table(2100)[0], table(300, seed=1)[0]
    expected = plain_jacobians(model, x1, "head")[::-1] @ plain_jacobians(model, x2, "head").T
    assert_close(jg.grad_kernel(model, x1, x2, wrt="head", subset=np.arange(2100)[::-1]), expected)


@pytest.mark.slow
def test_a_kernel_of_large_dense_gradients_holds_few_of_them(monkeypatch):
    def take(block, numbers):
        sizes.append(len(numbers))
        return real_take(block, numbers)

    sizes, real_take = [], Embedded.take
    monkeypatch.setattr(Embedded, "take", take)
    # The table is scaled before the lookup, which leaves its gradient dense.
    words = nnx.Param(jnp.ones((30_000, 32)))
    model = Custom(lambda m, x: (m.words[...] * 1.0)[x[:, 0]], words=words)
    assert jg.grad_kernel(model, [5, 9, 5]).tolist() == [[32, 0, 32], [0, 32, 0], [32, 0, 32]]
    assert sizes[0] * 30_000 * 32 * 4 <= 2**25
