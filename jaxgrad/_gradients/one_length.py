"""The rows of a `Padded` at their longest length, for work in which all must have one shape.

Factors of two lengths have different forms, and so no inner products. Batches of similar lengths
would change what a run learns.
"""

import jax
import jax.numpy as jnp

from jaxgrad._base.types import PyTree, Wrt
from jaxgrad._engine.job import Job
from jaxgrad._engine.one_length import at_one_length, measure_of, require_no_positions
from jaxgrad._gradients.derivatives import Example, example_pass
from jaxgrad._gradients.jaxpr import factorize


def with_same_gradients(job: Job, wrt: Wrt) -> Job:
    """`job` for plain rows, once padding is shown to change no loss and no parameter's gradient."""
    require_no_positions(job)
    measure = _of_outputs if job.rows.y_field is None else _of_loss
    name = "padding", measure
    return at_one_length(job, lambda each: measure_of(example_pass(each, name, measure, wrt, None)))


def _of_loss(example: Example) -> PyTree:
    value, factors = factorize(example.value_and_grad)
    return value, factors.norms(careful=True)[0]


def _of_outputs(example: Example) -> PyTree:
    """One backward pass. Its cotangent is uneven, since the outputs of a softmax add up to 1."""
    output, gradient = example.linearized()
    cotangent = jnp.cos(jax.lax.iota(output.dtype, len(output)))
    return output, gradient(cotangent).norms(careful=True)[0]
