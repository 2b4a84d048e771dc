"""How many networks share a program, and how many steps one call of it takes.

The size of a stack decides how its sums are rounded. So it depends on the call and the kind of
device alone, never on free memory or on which networks are finished, and a resumed call ends as an
unbroken one would.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgrad._base import checks
from jaxgrad._base.machine import nbytes
from jaxgrad._base.types import Leaves, ModelInput, Params, PyTree
from jaxgrad._data.indices import power_of_two_above, power_of_two_within
from jaxgrad._engine.network import Network
from jaxgrad._engine.placement import Placement, place
from jaxgrad._engine.programs import FACTS
from jaxgrad._models.traits import label, wrapped_by
from jaxgrad._scaling.model import Standardized, plan_of
from jaxgrad._training.loop import most_steps
from jaxgrad._training.plan import Plan

# Which networks can share a program.

_CURE = "Give each kind a call of its own, or pass stack=False."
_CALLBACK = "A host callback, such as jax.debug.print, never counts as the same."


def require_alike(plans: Sequence[Plan]) -> None:
    first = plans[0]
    if any("rbg" in str(kind) for kind in first.job.network.parts.key_kinds):
        raise ValueError(
            "The models' random keys are of the kind 'rbg', which gives other numbers in a stack "
            "than alone. Build them with JAX's default keys, or pass stack=False."
        )
    for other in plans[1:]:
        if difference := _difference(first, other):
            raise ValueError(
                f"Networks {first.index} and {other.index} cannot be stacked, because they differ "
                f"in {difference} {_CURE}"
            )


def _difference(a: Plan, b: Plan) -> str | None:
    ours, theirs = a.step_job, b.step_job
    if ours.network.architecture is not theirs.network.architecture:
        floors = _floors(ours.model), _floors(theirs.model)
        if all(floors) and floors[0] != floors[1]:
            return (
                "the rows that they were standardized on. With per_window=True, those set a least "
                "deviation that is part of the program, so standardize all on the same rows, such "
                "as the first fold's."
            )
        labels = f"{label(ours.model)} and {label(theirs.model)}"
        found = _array_difference(ours.network, theirs.network)
        return f"architecture: {found or f'{labels} have other layers or settings'}."
    if a.batches.size != b.batches.size:
        return f"batch_size: {a.batches.size} and {b.batches.size}."
    if a.wrt != b.wrt:
        return f"wrt: only one trains {checks.listing(sorted({*a.wrt.paths} ^ {*b.wrt.paths}))}."
    if ours.network.held != theirs.network.held:
        return "frozen_stats."
    if (a.model_key, ours.trace_key, ours.output) != (b.model_key, theirs.trace_key, theirs.output):
        return f"traced code: their arrays are alike, but not what they compute. {_CALLBACK}"
    if ours.loss.key != theirs.loss.key:
        return "loss." + ("" if ours.loss.trace is None else f" {_CALLBACK}")
    if a.optimizer.key != b.optimizer.key:
        return (
            "optimizer. An optax optimizer's rate is part of its program, so to vary the rate, "
            "use learning_rate with the default Adam."
        )
    return None if a.step_key == b.step_key else "the form of their inputs, targets or loss."


def _floors(model: nnx.Module) -> list[tuple[float, ...]]:
    """Those of each wrapper that scales by window, at any depth."""
    window = plan_of(model).window if isinstance(model, Standardized) else None
    inner = [floors for each in wrapped_by(model).values() for floors in _floors(each)]
    return [window.floors, *inner] if window else inner


def _array_difference(a: Network, b: Network) -> str | None:
    ours, theirs = (
        {
            path: f"{leaf.dtype}{list(leaf.shape)}"
            for path, leaf in zip(each.architecture.paths, each.leaves, strict=True)
        }
        for each in (a, b)
    )
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            return f"{path!r} is {ours.get(path, 'absent')} and {theirs.get(path, 'absent')}"
    return None


# How many networks share a program, and how many steps one call of it takes.


class _StackLimits(NamedTuple):
    """Each is for one device."""

    networks: int
    step_bytes: int
    """The weights, optimizer state and activations of one step of all the networks."""
    call_bytes: int
    """The same over a call's steps. It keeps a call short, so that Ctrl-C is soon seen."""
    block_bytes: int
    """The rows of a call's steps."""


# A CPU is quickest while a step stays in cache, and it runs several stacks side by side.
_CPU = _StackLimits(networks=64, step_bytes=2**23, call_bytes=2**30, block_bytes=2**22)
_ACCELERATOR = _StackLimits(networks=512, step_bytes=2**31, call_bytes=2**37, block_bytes=2**28)


@dataclasses.dataclass(frozen=True)
class StackLayout:
    placement: Placement
    slots: int
    """The networks in a stack, with padding. Each device has a power of two of them."""
    capacity: int
    """The steps that one call has room for."""
    batch_size: int

    @property
    def shape(self) -> tuple[int, int, int]:
        """The leading axes of a block of rows."""
        return self.slots, self.capacity, self.batch_size

    @property
    def by_slots(self) -> NamedSharding | None:
        whole = self.placement.whole
        return whole and NamedSharding(whole.mesh, PartitionSpec(*whole.mesh.axis_names))

    def shard(self, tree: PyTree) -> PyTree:
        """Starts to send each device its networks' part of each array."""
        if self.by_slots is None:
            return self.placement.scatter(tree)
        return jax.device_put(tree, self.by_slots)


def stack_placement(stack: bool, mesh: Mesh | None) -> Placement | None:
    """The devices of a call's stacks, or None if it has none."""
    if not isinstance(stack, bool):
        raise TypeError(f"stack must be True or False, but got {stack!r}.")
    if not stack and mesh is not None:
        raise TypeError("mesh= shares out the networks of a stack, so it needs stack=True.")
    placement = place(mesh)
    if placement.processes.are_several:
        raise ValueError(
            "A stack's mesh must lie within one process. Give each process some of the networks, "
            "and a mesh of its jax.local_devices()."
        )
    return placement if stack else None


def lay_out(plans: Sequence[Plan], placement: Placement) -> StackLayout:
    """Refuses networks that cannot share a program."""
    require_alike(plans)
    plan, limits = plans[0], _CPU if placement.on_host else _ACCELERATOR
    each = FACTS.get(("step bytes", plan.step_key), lambda: _step_bytes(plan))
    fitting = min(max(limits.step_bytes // each, 1), limits.networks)
    wanted = -(-len(plans) // placement.size)
    per_device = min(power_of_two_within(fitting), power_of_two_above(wanted))

    batch_size = plan.batches.size
    row_bytes = 8 + sum(table.row_bytes for table in plan.job.rows.tables)
    capacity = min(
        most_steps(plan.step_job),
        placement.limits.training_rows // batch_size,
        limits.call_bytes // (per_device * each),
        limits.block_bytes // (per_device * batch_size * row_bytes),
    )
    return StackLayout(placement, per_device * placement.size, max(capacity, 1), batch_size)


def _step_bytes(plan: Plan) -> int:
    """About what one network's step holds: its state twice, and what its gradient is made from."""
    job, wrt = plan.step_job, plan.wrt

    def kept_for_gradient(leaves: Leaves, x: ModelInput) -> PyTree:
        def outputs(params: Params) -> jax.Array:
            key = jax.random.key(0, impl="threefry2x32")
            return job.network.train(wrt.set(leaves, params), x, key)[0]

        return jax.tree.leaves(jax.vjp(outputs, wrt.get(leaves)))

    batch = job.rows.x_field.batch(plan.batches.size)
    activations = jax.eval_shape(kept_for_gradient, job.network.leaves, batch)
    state = job.network.leaves, plan.optimizer.start
    return 2 * nbytes(state) + nbytes((activations, job.operands.loss))
