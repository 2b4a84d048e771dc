"""Runs whose steps need a program for each size or shape of batch."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._engine import losses

X = np.random.default_rng(0).normal(size=(14, 2)).astype(np.float32)
Y = X[:, :1] - 1


@pytest.fixture
def root_mean_square(monkeypatch):
    """Makes "mse" its root over the batch, which a row of weight 0 would change."""
    rooted = dataclasses.replace(
        losses.named_loss("mse"),
        key="rmse",
        of_batch=lambda consts, predictions, y: jnp.sqrt(jnp.mean((predictions - y) ** 2)),
    )
    monkeypatch.setattr(losses, "named_loss", lambda name: rooted)


def by_hand(rows, edges):
    w, x, y = np.zeros((2, 1)), X[:rows].astype(float), Y[:rows]
    for start, stop in 2 * list(itertools.pairwise(edges)):
        error = x[start:stop] @ w - y[start:stop]
        share = (stop - start) * (len(edges) - 1) / rows
        w -= 0.1 * share * x[start:stop].T @ error / len(error) / np.sqrt(np.mean(error**2))
    return w


def line():
    return nnx.Linear(2, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))


OPTIONS = {"epochs": 2, "batch_size": 4, "shuffle": False, "optimizer": optax.sgd(0.1)}


def test_a_loss_that_mixes_rows_sees_exactly_each_batch(root_mean_square):
    jg.fit(model := line(), X, Y, **OPTIONS)
    np.testing.assert_allclose(model.kernel[...], by_hand(14, [0, 3, 7, 10, 14]), rtol=1e-5)


@pytest.mark.slow
def test_so_it_does_in_a_stack(root_mean_square):
    models, each = [line(), line()], [{}, {"subset": range(5)}]
    jg.fit_many(models, X, Y, each=each, stack=True, **OPTIONS)
    np.testing.assert_allclose(models[0].kernel[...], by_hand(14, [0, 3, 7, 10, 14]), rtol=1e-5)
    np.testing.assert_allclose(models[1].kernel[...], by_hand(5, [0, 2, 5]), rtol=1e-5)
