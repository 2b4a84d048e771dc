"""The stepper of a stack: `vmap` of one network's step, with each network at a step of its own."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._engine.job import Operands
from jaxgrad._training.plan import Plan
from jaxgrad._training.stepper import Report, State, Steps, looped, network_step, report_on
from jaxgrad._types import Array

OWN_LOSS = Operands(loss=0, source=None)  # type: ignore[arg-type]
"""For `vmap`: each network has its own loss's arrays, such as class weights, and all one source."""


class Turn(NamedTuple):
    """The part of a block of steps that one call takes."""

    first: Array
    """For each network, the place in the block of its first step."""
    counts: Array
    """The steps that each takes. It is 0 for one that waits, is finished, or is padding."""


StackStepper = Callable[[State, Operands, Steps, Turn, Array], tuple[State, Report]]
"""The last argument is the largest count. Given apart, it leaves devices nothing to exchange."""


def stack_stepper(plan: Plan) -> StackStepper:
    step = network_step(plan.step_job, plan.wrt, plan.optimizer, plan.batches.size)
    report = functools.partial(report_on, plan.step_job, plan.wrt)

    @functools.partial(jax.vmap, in_axes=(0, OWN_LOSS, 0, 0, None))
    def step_or_wait(
        state: State, operands: Operands, steps: Steps, turn: Turn, i: jax.Array
    ) -> tuple[State, jax.Array]:
        is_taken = i < turn.counts
        after, loss = step(state, operands, steps, jnp.where(is_taken, turn.first + i, 0))
        # Selected, because a step that is not taken may well be NaN, and 0 * NaN is too.
        state = jax.tree.map(lambda new, old: jnp.where(is_taken, new, old), after, state)
        return state, jnp.where(is_taken, loss, 0)

    def advance(
        state: State, operands: Operands, steps: Steps, turn: Turn, count: Array
    ) -> tuple[State, Report]:
        def body(i: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            state, losses = carry
            state, loss = step_or_wait(state, operands, steps, turn, i)
            return state, losses.at[:, i].set(loss)

        start = state, jnp.zeros_like(steps.rates)
        state, losses = looped(body, start, count, most=steps.rates.shape[1])
        return state, jax.vmap(report)(state, losses)

    return advance
