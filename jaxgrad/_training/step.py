"""A training step, as a pure function: a gradient function, and then an update rule.

    slope          = gradient(params, leaves, batch)
    updates, state = update(slope, state, params, rates)
    params         = params + updates

`Plan` chooses the two. Whoever stages, stacks, compiles or paces steps sees only a `StepFunction`.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxgrad._base.seeds import key_of_bits
from jaxgrad._base.types import Array, Leaves, ModelInput, Params, PyTree
from jaxgrad._data.rows import Payload
from jaxgrad._engine.job import Job, Operands
from jaxgrad._engine.network import ParamSet
from jaxgrad._models.layers import counting
from jaxgrad._training.optimizer import Slope, Update

T = TypeVar("T")


class State(NamedTuple):
    """All that one step hands to the next."""

    leaves: list[Array]
    optimizer: list[Array]
    masters: Params
    """A float32 copy of each trained parameter of 16 bits or fewer, which is what is updated.

    A step is too small for such a parameter itself to register.
    """


class StateLike(Protocol):
    """A `State`, or a network's place in a stack, which is copied out only when it is read."""

    @property
    def leaves(self) -> list[Array]: ...

    @property
    def optimizer(self) -> list[Array]: ...

    @property
    def masters(self) -> Params: ...


class Steps(NamedTuple):
    """The inputs of some steps. All but the last have room for a fixed number of them."""

    payload: Payload
    weights: Array
    """What each row's loss is multiplied by."""
    sizes: Array
    """The rows that count in each step. The rest top the batch up, and only BatchNorm sees them."""
    rates: Array
    """What the update rule takes as data: a learning rate, or an array of such numbers."""
    numbers: Array
    """What each step's key is made from: its number in the run, unless a loader gives another."""
    seed: Array
    """The bits of the run's random key."""


class StepBatch(NamedTuple):
    """What one step learns from."""

    x: ModelInput
    y: jax.Array | None
    weights: jax.Array
    """What each row's loss is multiplied by. It is 0 past `size`."""
    size: jax.Array
    key: jax.Array
    """It depends on the run's seed and the step's number alone."""
    loss_consts: Leaves
    number: jax.Array
    """Of the step in its run."""
    argument: PyTree
    """See `Job`."""


class GradientFunction(NamedTuple):
    """A gradient function, with its part in the key of a compiled step."""

    key: Hashable
    """It must tell `compute` from every other one for the same job and parameters."""
    compute: Callable[[Params, Leaves, StepBatch], Slope]


class Report(NamedTuple):
    losses: Array
    """Each step's loss, and 0 for the steps that were not taken."""
    is_finite: Array
    """Whether the losses and the trained arrays all are."""


StepFunction = Callable[[State, Operands, Steps, jax.Array], tuple[State, Array]]
"""Takes the step that has a given place in `Steps`. Gives the next state, and the loss."""


def make_step(
    job: Job, wrt: ParamSet, batch_size: int, gradient: GradientFunction, update: Update
) -> StepFunction:
    def step(state: State, operands: Operands, steps: Steps, i: jax.Array) -> tuple[State, Array]:
        batch = _batch_at(job, batch_size, state.leaves, operands, steps, i)
        params = wrt.get(state.leaves) | state.masters
        slope = gradient.compute(params, state.leaves, batch)
        updates, moments = update(slope, state.optimizer, params, steps.rates[i])
        params = optax.apply_updates(params, updates)
        masters = {path: params[path] for path in state.masters}
        return State(_with_params(wrt, slope.leaves, params), moments, masters), slope.loss

    return step


def loss_gradient(job: Job, wrt: ParamSet) -> GradientFunction:
    """The gradient of the job's loss over a batch, with the model in training mode."""

    def compute(params: Params, leaves: Leaves, batch: StepBatch) -> Slope:
        # The weights make a mean. A loss with reduction="sum" descends the sum, as in PyTorch.
        gain = batch.size if job.loss.is_summed else None

        def objective(params: Params) -> tuple[jax.Array, list[Array]]:
            before = _with_params(wrt, leaves, params)
            outputs, after = job.network.train(before, batch.x, batch.key)
            predictions, y = job.for_loss(leaves, batch.x, outputs), jnp.asarray(batch.y)
            loss = job.loss.weighted(batch.loss_consts, predictions, y, batch.weights)
            return loss if gain is None else gain * loss, after

        (value, after), gradients = jax.value_and_grad(objective, has_aux=True)(params)
        mean = value if gain is None else value / gain
        return Slope(gradients, after, mean, value, lambda params: objective(params)[0])

    return GradientFunction("loss", compute)  # The job's own key has the loss.


def on_own_rows(gradient: GradientFunction, *, is_topped_up: bool) -> GradientFunction:
    """As in PyTorch's loop: the loss is the batch's own mean, and BatchNorm sees no other row."""

    def compute(params: Params, leaves: Leaves, batch: StepBatch) -> Slope:
        mask = jnp.arange(len(batch.weights)) < batch.size if is_topped_up else None
        masked = counting(mask)  # As a decorator, since a line search traces the model later.
        batch = batch._replace(weights=batch.weights / batch.size)
        slope = masked(gradient.compute)(params, leaves, batch)
        return slope._replace(value_fn=masked(slope.value_fn))

    return GradientFunction(("own rows", is_topped_up, gradient.key), compute)


def take_steps(
    step: Callable[[State, jax.Array], tuple[State, Array]],
    state: State,
    steps: Steps,
    count: Array,
) -> tuple[State, jax.Array]:
    """Calls `step` for the places from 0 to `count`. The losses have the shape of the sizes."""

    def body(i: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, losses = carry
        state, loss = step(state, i)
        return state, losses.at[..., i].set(loss)

    losses = jnp.zeros_like(steps.sizes, steps.rates.dtype)
    return looped(body, (state, losses), count, most=steps.sizes.shape[-1])


def looped(
    body: Callable[[jax.Array, T], T], start: T, count: Array | np.uint32, *, most: int
) -> T:
    """`count` is traced, so that one program takes any. With room for one there is no loop."""
    if most == 1:
        return body(jnp.uint32(0), start)
    return jax.lax.fori_loop(jnp.uint32(0), count, body, start)


def report_on(job: Job, wrt: ParamSet, state: State, losses: jax.Array) -> Report:
    # The weights are watched too, since a gradient can be NaN where the loss is not.
    trained = [state.leaves[i] for i in (*wrt.indices, *job.network.indices(nnx.BatchStat))]
    watched = jnp.concatenate([jnp.isfinite(array).reshape(-1) for array in (losses, *trained)])
    return Report(losses, watched.all())


def state_of(like: StateLike) -> State:
    return State(like.leaves, like.optimizer, like.masters)


def masters_of(params: Params) -> Params:
    return {
        path: each.astype(np.float32) for path, each in params.items() if each.dtype.itemsize < 4
    }


def _batch_at(
    job: Job, batch_size: int, leaves: Leaves, operands: Operands, steps: Steps, i: jax.Array
) -> StepBatch:
    # Indexed first: slicing off the padding first would gather the block on each device.
    payload, weights = jax.tree.map(lambda a: a[i][:batch_size], (steps.payload, steps.weights))
    size = jnp.asarray(steps.sizes)[i]
    weights = jnp.where(jnp.arange(batch_size) < size, weights, 0)
    x, y = job.gather(leaves, operands.source, payload)
    root = key_of_bits(jnp.asarray(steps.seed))
    number = jnp.asarray(steps.numbers)[i]
    key = jax.random.fold_in(root, number)
    return StepBatch(x, y, weights, size, key, operands.loss, number, operands.argument)


def _with_params(wrt: ParamSet, leaves: Leaves, params: Params) -> list[Array]:
    """A parameter that has a float32 master goes back to its own dtype."""
    own = wrt.get(leaves)
    return wrt.set(leaves, {path: params[path].astype(own[path].dtype) for path in own})
