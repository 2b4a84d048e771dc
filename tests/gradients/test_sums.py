"""`grad_sum`, `grad_moments` and `grad_dot`, against each row's own gradient in float64."""

import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from tests.gradients.test_rules import normal
from tests.gradients.zoo import ZOO
from tests.helpers import assert_close, flat, mlp, plain_grads, table


def assert_all_close(actual, expected, rtol=1e-4):
    """An entry that is small beside the model's largest may be all rounding."""
    assert actual.keys() == expected.keys()
    assert all(actual[path].shape == expected[path].shape for path in actual)
    joined = lambda by_path: np.concatenate([by_path[path].ravel() for path in expected])
    assert_close(joined(actual), joined(expected), rtol)


def assert_sums(gradients, model, *data, **options):
    """`gradients` has those of the rows in use, by path."""
    total = len(data[0])
    rows = np.arange(total)[options.get("subset", slice(None))]
    norms, weights = np.linalg.norm(flat(gradients), axis=1), normal(total, seed=3)
    summed = lambda scales: {path: np.tensordot(scales, g, 1) for path, g in gradients.items()}
    assert_all_close(jg.grad_sum(model, *data, weights=weights, **options), summed(weights[rows]))
    clip = np.median(norms)
    clipped = jg.grad_sum(model, *data, clip=clip, weights=weights, **options)
    assert_all_close(clipped, summed(weights[rows] * clip / np.maximum(norms, clip)))

    moments, every = jg.grad_moments(model, *data, **options), flat(gradients)
    assert_all_close(moments.mean, {path: g.mean(0) for path, g in gradients.items()})
    assert_all_close(moments.mean_square, {path: (g**2).mean(0) for path, g in gradients.items()})
    assert_close(moments.noise_scale, every.var(0).sum() / (every.mean(0) ** 2).sum())

    direction = {
        path: normal(*g.shape[1:], seed=i) for i, (path, g) in enumerate(gradients.items())
    }
    dots = jg.grad_dot(model, *data, direction=direction, **options)
    assert_close(dots, every @ np.concatenate([each.ravel() for each in direction.values()]))


def test_an_mlp():
    model, (x, y) = mlp(), table(70)
    assert_sums(plain_grads(model, x, y)[1], model, x, y, chunk_size=32)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tied, transposed", "masked", "embedding", "custom_vjp", "scan"])
def test_models_that_break_hooks(name):
    model, x, y = ZOO[name](nnx.Rngs(0)), normal(9, 4), normal(9, 4, seed=1)
    assert_sums(plain_grads(model, x, y)[1], model, x, y)
