"""Finds models whose rows affect each other, for which one row's gradient has no meaning."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._data.indices import spread_over
from jaxgrad._engine.job import Job
from jaxgrad._engine.programs import PROGRAMS, compile_now
from jaxgrad._types import Leaves, PyTree

_ROWS = 8


def require_independent_rows(job: Job) -> None:
    """Changes half the rows of a batch, and requires the others' outputs to stay bit for bit.

    One program runs every batch, so there is no rounding to allow for. It runs on every call,
    because weights of zero can hide the mixing until they are trained.
    """
    rows = job.rows
    if len(rows) == 0:
        return

    def outputs(leaves: Leaves, source: Any, payload: PyTree, changed: jax.Array) -> jax.Array:
        x = rows.x_field.conform(source.gather(payload)[0])
        if jnp.issubdtype(x.dtype, jnp.floating):
            other = x * 0.75 + jnp.linspace(0.1, 0.2, x.size, dtype=x.dtype).reshape(x.shape)
        else:
            other = (x == 0).astype(x.dtype)
        mask = changed.reshape((_ROWS,) + (1,) * (x.ndim - 1))
        return job.network.apply(leaves, jnp.where(mask, other, x))

    payload = rows.read(rows.positions(np.resize(spread_over(len(rows), _ROWS), _ROWS)))
    arguments = job.leaves, job.operands[1], payload
    odd = np.arange(_ROWS) % 2 == 1
    program = PROGRAMS.get(
        ("probe", job.key), lambda: compile_now(outputs, *arguments, odd, out=job.placement.whole)
    )
    plain, *trials = (job.placement.fetch(program(*arguments, m)) for m in (odd & ~odd, odd, ~odd))
    for changed, trial in zip((odd, ~odd), trials, strict=True):
        if not np.array_equal(plain[~changed], trial[~changed], equal_nan=True):
            raise ValueError(
                "Rows of a batch affect each other's outputs, even in evaluation mode, so one "
                "row has no gradient of its own. Look for a mean, softmax or attention over axis "
                "0, or a BatchNorm called with use_running_average=False."
            )
