"""The baselines that read only the model's probabilities. The larger a score, the less sure.

Probabilities and scores are all logarithms, since float32 holds no probability under 1e-38.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._engine.job import Job
from jaxgrad._gradients.derivatives import Example, example_pass
from jaxgrad._gradients.labels import LabelSpace, top_two
from jaxgrad._types import Wrt

_LOG_OF_ZERO = -1e30
_LOG_OF_NEGLIGIBLE = -40.0


def _margin(logs: jax.Array) -> jax.Array:
    """Of 1 - (p1 - p2) for the least sure label. As a sum, it still orders rows with p1 near 1."""
    is_first, is_second = top_two(logs)
    return jnp.max(jax.nn.logsumexp(logs + is_second * math.log(2), axis=1, where=~is_first))


def _entropy(logs: jax.Array) -> jax.Array:
    """Of the entropy of all the labels together, which is the sum of their own."""
    is_first, _ = top_two(logs)
    # log p1 rounds to 0, so -log p1 is found as log(1 + the odds against that class).
    odds = jax.nn.logsumexp(logs, axis=1, where=~is_first) - logs.max(axis=1)
    of_first = jnp.where(odds < _LOG_OF_NEGLIGIBLE, odds, jnp.log(jax.nn.softplus(odds)))
    return jax.nn.logsumexp(logs + jnp.where(is_first, of_first[:, None], jnp.log(-logs)))


UNCERTAINTIES = {"margin": _margin, "entropy": _entropy}


def uncertainties(
    job: Job,
    method: str,
    labels: LabelSpace,
    wrt: Wrt,
    chunk_size: int | None,
    progress: bool | None,
) -> np.ndarray:
    def score(example: Example) -> jax.Array:
        output = example.forward(example.params).ravel()
        output = output.astype(jnp.promote_types(output.dtype, jnp.float32))
        return UNCERTAINTIES[method](jnp.maximum(labels.log_probabilities(output), _LOG_OF_ZERO))

    scores = example_pass(job, (method, labels), score, wrt, chunk_size)
    return scores.run("select", progress, finite=f"The {method}")
