"""The baselines that read only the model's probabilities. The larger a score, the less sure."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._engine.job import Job
from jaxgrad._gradients.derivatives import Example, example_pass
from jaxgrad._gradients.labels import Labels, top_two
from jaxgrad._types import Wrt


def _margin(probabilities: jax.Array) -> jax.Array:
    """1 - (p1 - p2) for the least sure label. As a sum, it still orders rows with p1 close to 1."""
    is_first, is_second = top_two(probabilities)
    return jnp.max(jnp.sum(probabilities * (1 + is_second), axis=1, where=~is_first))


def _entropy(probabilities: jax.Array) -> jax.Array:
    """That of all the labels together, which is the sum of their own."""
    return jax.scipy.special.entr(probabilities).sum()


UNCERTAINTIES = {"margin": _margin, "entropy": _entropy}


def uncertainties(
    job: Job, method: str, labels: Labels, wrt: Wrt, chunk_size: int | None, progress: bool | None
) -> np.ndarray:
    def score(example: Example) -> jax.Array:
        output = example.forward(example.params).ravel()
        output = output.astype(jnp.promote_types(output.dtype, jnp.float32))
        return UNCERTAINTIES[method](labels.probabilities(output))

    scores = example_pass(job, (method, labels), score, wrt, chunk_size)
    return scores.run("select", progress, finite=f"The {method}")
