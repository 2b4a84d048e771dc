"""Finds models whose rows affect each other, for which one row's gradient has no meaning."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._data.indices import spread_over
from jaxgrad._data.rows import Payload, Source
from jaxgrad._engine.feed import Feed
from jaxgrad._engine.job import Job
from jaxgrad._engine.programs import PROGRAMS, compile_now
from jaxgrad._types import Leaves

_ROWS = 8


def require_independent_rows(job: Job) -> None:
    """Changes half the rows of a batch, and requires the others' outputs to stay bit for bit.

    One loop runs every batch, so there is no rounding to allow for. It runs on every call,
    because weights of zero can hide the mixing until they are trained.
    """
    rows = job.rows
    if len(rows) == 0:
        return

    placement = job.placement

    def is_independent(leaves: Leaves, source: Source, block: Payload) -> jax.Array:
        x = rows.x_field.conform(source.gather(*(array[0, :_ROWS] for array in block))[0])
        if jnp.issubdtype(x.dtype, jnp.floating):
            other = x * 0.75 + jnp.linspace(0.1, 0.2, x.size, dtype=x.dtype).reshape(x.shape)
        else:
            other = (x == 0).astype(x.dtype)

        def outputs(changed: jax.Array) -> jax.Array:
            mask = changed.reshape((_ROWS,) + (1,) * (x.ndim - 1))
            return job.network.apply(leaves, jnp.where(mask, other, x)).reshape(_ROWS, -1)

        odd = np.arange(_ROWS) % 2 == 1
        masks = np.stack([np.zeros(_ROWS, bool), odd, ~odd])
        trials = jax.lax.map(outputs, masks)
        is_same = (trials == trials[:1]) | (jnp.isnan(trials) & jnp.isnan(trials[:1]))
        return jnp.all(is_same | masks[..., None])

    sample = np.resize(spread_over(len(rows), _ROWS), (1, _ROWS))
    block = Feed(rows, (1, placement.round_up(_ROWS)), placement).batches(sample)
    arguments = job.leaves, job.operands.source, block
    program = PROGRAMS.get(
        ("probe", job.key), lambda: compile_now(is_independent, *arguments, out=placement.whole)
    )
    if not placement.fetch(program(*arguments)):
        raise ValueError(
            "Rows of a batch affect each other's outputs, even in evaluation mode, so one "
            "row has no gradient of its own. Look for a mean, softmax or attention over axis "
            "0, or a BatchNorm called with use_running_average=False."
        )
