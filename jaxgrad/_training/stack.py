"""A stack: many networks in one program, which is `vmap` of one network's step.

Each network has a slot, and is at a step of its own. One that waits, or has ended, keeps its slot:
its step is computed and thrown away, so the program's shapes never change.

The size of a stack decides how its sums are rounded. So it depends on the call and the kind of
device alone, never on free memory or on which networks are finished, and a resumed call ends as an
unbroken one would.
"""

import dataclasses
import functools
import itertools
import math
import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgrad._base import checks
from jaxgrad._base.machine import nbytes
from jaxgrad._base.threads import Prefetcher
from jaxgrad._base.types import Array, Leaves, ModelInput, Params, PyTree, Shape
from jaxgrad._data.indices import power_of_two_above, power_of_two_within
from jaxgrad._data.resident import ResidentTable
from jaxgrad._data.rows import Payload, Rows
from jaxgrad._engine.feed import Residence
from jaxgrad._engine.job import Job, Operands
from jaxgrad._engine.network import Network
from jaxgrad._engine.placement import Placement, place
from jaxgrad._engine.programs import FACTS, PROGRAMS, Program, compile_now
from jaxgrad._models.traits import label
from jaxgrad._training.driver import StepsTaken, most_steps
from jaxgrad._training.failure import blaming
from jaxgrad._training.plan import Plan
from jaxgrad._training.shared import data_key
from jaxgrad._training.staging import BySlot, Stager, covering, real_dtype, shared_out
from jaxgrad._training.step import (
    Report,
    State,
    StateLike,
    StepFunction,
    Steps,
    looped,
    report_on,
    state_of,
    take_steps,
)
from jaxgrad._training.validation import Scorer, ValidationScores, Validator, separate_scorer

_CALLS_PER_ROUND = 4
"""Where nobody needs each epoch. Networks wait for each other at the end of a round."""
_MOST_KEPT_BLOCKS = 2
"""Validation rows that fill no more blocks than this are staged once, and not for each epoch."""
_OWN_LOSS = Operands(loss=0, source=None)  # type: ignore[arg-type]
"""For `vmap`: each network has its own loss's arrays, such as class weights, and all one source."""

_CURE = "Give each kind a call of its own, or pass stack=False."
_CALLBACK = "A host callback, such as jax.pure_callback, never counts as the same."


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
        """The sharding that gives each device of a mesh whole networks."""
        whole = self.placement.whole
        if whole is None:
            return None
        return NamedSharding(whole.mesh, PartitionSpec(*whole.mesh.axis_names))

    def shard(self, tree: PyTree) -> PyTree:
        """Starts to send each device its networks' part of each array."""
        if self.by_slots is None:
            return self.placement.scatter(tree)
        return jax.device_put(tree, self.by_slots)

    def stacked(self, trees: Mapping[int, PyTree]) -> PyTree:
        """A slot with no tree gets a copy of another, so that it computes nothing unusual."""
        return self.placement.stack([trees.get(slot) for slot in range(self.slots)], self.by_slots)

    def operands(self, jobs: Mapping[int, Job]) -> Operands:
        """In the form of `_OWN_LOSS`."""
        consts = {slot: list(job.loss.consts) for slot, job in jobs.items()}
        source = next(iter(jobs.values())).rows.source
        return Operands(self.stacked(consts), self.placement.replicate(source))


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
    _require_alike(plans)
    plan, limits = plans[0], placement.limits
    each = FACTS.get(("step bytes", plan.step_key), lambda: _step_bytes(plan))
    fitting = min(max(limits.stack_step_bytes // each, 1), limits.stack_networks)
    wanted = -(-len(plans) // placement.size)
    # Powers of two, so that another number of networks seldom compiles another program.
    per_device = min(power_of_two_within(fitting), power_of_two_above(wanted))

    batch_size = plan.batches.size
    row_bytes = 8 + sum(table.row_bytes for table in plan.job.rows.tables)
    capacity = min(
        most_steps(plan.step_job),
        limits.training_rows // batch_size,
        limits.stack_call_bytes // (per_device * each),
        limits.stack_block_bytes // (per_device * batch_size * row_bytes),
    )
    return StackLayout(placement, per_device * placement.size, max(capacity, 1), batch_size)


def _step_bytes(plan: Plan) -> int:
    """About what one network's step holds: its state twice, and what its gradient is made from."""
    job, wrt = plan.step_job, plan.wrt

    def kept_for_gradient(leaves: Leaves, x: ModelInput) -> PyTree:
        def outputs(params: Params) -> jax.Array:
            return job.network.trial_train(wrt.set(leaves, params), x)[0]

        # The function that `vjp` returns is a pytree of what the backward pass needs.
        return jax.tree.leaves(jax.vjp(outputs, wrt.get(leaves)))

    batch = job.batch(plan.batches.size)
    activations = jax.eval_shape(kept_for_gradient, job.network.leaves, batch)
    state = job.network.leaves, plan.optimizer.start
    return 2 * nbytes(state) + nbytes((activations, job.operands.loss))


def _require_alike(plans: Sequence[Plan]) -> None:
    first = plans[0]
    if any(plan.guarantee for plan in plans):
        raise ValueError(
            "A stack's batches have one size, but with privacy they have any. Pass stack=False."
        )
    if any("rbg" in str(kind) for kind in first.job.network.parts.key_kinds):
        raise ValueError(
            "The models' random keys are of the kind 'rbg', which gives other numbers in a stack "
            "than alone. Build them with JAX's default keys, or pass stack=False."
        )
    for other in plans[1:]:
        if difference := difference_between(first, other):
            raise ValueError(
                f"Networks {first.index} and {other.index} cannot be stacked, because they differ "
                f"in {difference} {_CURE}"
            )


def difference_between(a: Plan, b: Plan) -> str | None:
    """The last line decides. Those before it name the part of `step_key` that differs."""
    ours, theirs = a.step_job, b.step_job
    if ours.network.architecture is not theirs.network.architecture:
        labels = f"{label(ours.model)} and {label(theirs.model)}"
        found = _array_difference(ours.network, theirs.network)
        return f"architecture: {found or f'{labels} have other layers or settings'}."
    if a.batches.size != b.batches.size:
        return f"batch_size: {a.batches.size} and {b.batches.size}."
    if ours.question.categories != theirs.question.categories:
        return "the categories that they were trained on before."
    if a.wrt != b.wrt:
        return f"wrt: only one trains {checks.listing(sorted({*a.wrt.paths} ^ {*b.wrt.paths}))}."
    if ours.network.held != theirs.network.held:
        return "frozen_stats."
    if (a.model_key, ours.trace_key, ours.output) != (b.model_key, theirs.trace_key, theirs.output):
        if ours.network.objective or theirs.network.objective:
            return "what their Objectives compute, with any number or array that those read."
        return f"traced code: their arrays are alike, but not what they compute. {_CALLBACK}"
    if ours.loss.key != theirs.loss.key:
        return "loss." + ("" if ours.loss.trace is None else f" {_CALLBACK}")
    if a.optimizer.key != b.optimizer.key:
        if a.loan or b.loan:
            return "optimizer: in its class, the members of its groups, amsgrad or centered."
        if a.options.optimizer is b.options.optimizer is None:
            return "optimizer: only one has a weight_decay. Give the other one of 0."
        return (
            "optimizer. An optax optimizer's rate is part of its program, so to vary the rate, "
            "use learning_rate with the default Adam."
        )
    return None if a.step_key == b.step_key else "the form of their inputs, targets or loss."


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


# Taking the steps.


@dataclasses.dataclass(frozen=True, eq=False)
class _StepRanges:
    """For each slot, the numbers in its run of the steps that are staged together: a block."""

    first: np.ndarray
    stop: np.ndarray
    ends_epochs: bool
    """Whether the next block starts a new epoch for every network."""

    def by_slot(self) -> dict[int, range]:
        ranges = map(range, self.first.tolist(), self.stop.tolist())
        return {slot: own for slot, own in enumerate(ranges) if own}


class _Turn(NamedTuple):
    """The part of a block of steps that one call takes."""

    first: Array
    """For each network, the place in the block of its first step."""
    counts: Array
    """The steps that each takes. It is 0 for one that waits, is finished, or is padding."""


class StackDriver:
    """The `Driver` of a stack. Its arrays of step numbers have an entry for each slot."""

    def __init__(self, plans: Sequence[Plan], layout: StackLayout, residence: Residence) -> None:
        self._plans, self._layout = plans, layout
        self._last = np.zeros(layout.slots, int)
        """The step at which each network stops. It is 0 for one that has ended, and for padding."""
        padding = 0, layout.slots - len(plans)
        # Padded with a real length, since it is divided by.
        self._per_epoch = np.pad([plan.batches.per_epoch for plan in plans], padding, "edge")
        # A callback may edit the data in place, and the next epoch must then see that.
        self._reads_ahead = not any(plan.waits_for_epochs for plan in plans)
        self._operands = layout.operands({slot: plan.step_job for slot, plan in enumerate(plans)})
        rows = {slot: plan.job.rows for slot, plan in enumerate(plans)}
        self._stager = stager = Stager(plans, _StackFeed(rows, layout, residence))
        self._staged = Prefetcher[_StepRanges, Steps](
            lambda block: stager.stage(block.by_slot())[0].inputs
        )
        self._sizes = _exact_sizes(plans)
        self._program: Program | None = None
        self.score = _stack_scorer(plans, layout, residence)

    def join(self, states: Mapping[int, StateLike]) -> State:
        return self._layout.stacked({slot: state_of(each) for slot, each in states.items()})

    def split(self, state: State, slots: Iterable[int]) -> dict[int, StateLike]:
        stack = _StackState(state, self._layout.placement)
        return {slot: _SlotState(stack, slot) for slot in slots}

    def calls(
        self, state: State, done: Mapping[int, int], *, one_by_one: bool
    ) -> Iterator[StepsTaken]:
        at = np.zeros(self._layout.slots, int)
        for slot, count in done.items():
            at[slot], self._last[slot] = count, self._plans[slot].steps
        blocks = itertools.chain(self._blocks(at, one_by_one), [None])
        for block, following in itertools.pairwise(blocks):
            assert block is not None
            may_read_on = self._reads_ahead or not block.ends_epochs
            steps = None  # Not yet, since all the block's networks may have been retired.
            while (counts := self._steps_left(at, block.stop)).any():
                if steps is None:
                    upcoming = [following] if following and may_read_on else []
                    steps = self._staged.get(block, upcoming)
                if one_by_one:  # The block may hold several epochs, which then take a call each.
                    counts = np.minimum(counts, self._per_epoch)
                taken = self._call(state, steps, at - block.first, counts)
                state, at = taken.state, at + counts
                yield taken

    def retire(self, slot: int) -> None:
        self._last[slot] = 0

    def close(self) -> None:
        self._staged.close()
        self._stager.close()

    def _steps_left(self, at: np.ndarray, stop: np.ndarray) -> np.ndarray:
        return np.maximum(np.minimum(stop, self._last) - at, 0)

    def _blocks(self, at: np.ndarray, one_by_one: bool) -> Iterator[_StepRanges]:
        """Short epochs share a block, so that staging costs the same for a step of any epoch."""
        capacity, per_epoch = self._layout.capacity, self._per_epoch
        while (is_active := at < self._last).any():
            longest = per_epoch[is_active].max()
            if not one_by_one:  # About as many steps for each, so that few slots stand idle.
                epochs = max(longest, _CALLS_PER_ROUND * capacity) // per_epoch
            elif self._reads_ahead and not self._plans[0].reads_items:
                epochs = max(capacity // longest, 1)
            else:
                epochs = 1
            end = at + epochs * per_epoch
            while (left := self._steps_left(at, end)).any():
                stop = at + np.minimum(left, capacity)
                yield _StepRanges(at, stop, ends_epochs=left.max() <= capacity)
                at = stop

    def _call(
        self, state: State, steps: Steps, first: np.ndarray, counts: np.ndarray
    ) -> StepsTaken:
        plan, layout = self._plans[0], self._layout
        turn = layout.shard(_Turn(first.astype(np.uint32), counts.astype(np.uint32)))
        arguments = state, self._operands, steps, turn, np.uint32(counts.max())
        if self._program is None:
            function = functools.partial(_advance, plan, self._sizes)
            build = functools.partial(compile_now, function, *arguments, out=layout.by_slots)
            self._program = PROGRAMS.get((layout, plan.program_key, self._sizes), build)
        state, report = self._program(*arguments)
        losses, is_finite = layout.placement.fetch(report)  # The one wait of a call.
        own = {slot: losses[slot, :count] for slot, count in enumerate(counts.tolist()) if count}
        not_finite = np.flatnonzero((counts > 0) & ~is_finite).tolist()
        return StepsTaken(state, own, not_finite, figures={})


def _advance(
    plan: Plan,
    sizes: tuple[int, ...],
    state: State,
    operands: Operands,
    steps: Steps,
    turn: _Turn,
    count: Array,
) -> tuple[State, Report]:
    """The program of a stack.

    `count` is the largest of `turn.counts`. Given apart, it leaves devices nothing to exchange.
    """
    step = plan.step() if plan.tops_up else _exact_step(plan, sizes)

    @functools.partial(jax.vmap, in_axes=(0, _OWN_LOSS, 0, 0, None))
    def step_or_wait(
        state: State, operands: Operands, steps: Steps, turn: _Turn, i: jax.Array
    ) -> tuple[State, jax.Array]:
        is_taken = i < turn.counts
        after, loss = step(state, operands, steps, jnp.where(is_taken, turn.first + i, 0))
        # Selected, because a step that is not taken may well be NaN, and 0 * NaN is too.
        state = jax.tree.map(lambda new, old: jnp.where(is_taken, new, old), after, state)
        return state, jnp.where(is_taken, loss, 0)

    state, losses = take_steps(
        lambda state, i: step_or_wait(state, operands, steps, turn, i), state, steps, count
    )
    return state, jax.vmap(functools.partial(report_on, plan.step_job, plan.wrt))(state, losses)


def _exact_sizes(plans: Sequence[Plan]) -> tuple[int, ...]:
    """The sizes of the batches that may not be topped up, ascending."""
    means = [len(plan.job.rows) / plan.batches.per_epoch for plan in plans if not plan.tops_up]
    return tuple(sorted({*map(math.floor, means), *map(math.ceil, means)}))


def _exact_step(plan: Plan, sizes: tuple[int, ...]) -> StepFunction:
    """Networks are at different steps, so `vmap` makes each compute all the sizes and keep one."""
    branches = [plan.variant(size).step() for size in sizes]

    def step(state: State, operands: Operands, steps: Steps, i: jax.Array) -> tuple[State, Array]:
        which = jnp.sum(jnp.asarray(steps.sizes)[i] > np.array(sizes))
        return jax.lax.switch(which, branches, state, operands, steps, i)

    return step


class _StackState:
    """A stack's state after a call. A part leaves a mesh at most once, and only if it is read."""

    def __init__(self, state: State, placement: Placement) -> None:
        self._state, self._placement = state, placement
        self._released: dict[str, PyTree] = {}

    def take(self, part: str, slot: int) -> PyTree:
        if part not in self._released:
            self._released[part] = self._placement.release(getattr(self._state, part))
        whole = self._released[part]
        return _take(whole, np.int32(slot)) if whole else whole


class _SlotState:
    """One network's `StateLike`. It keeps its stack alive, but what is read from it does not."""

    def __init__(self, stack: _StackState, slot: int) -> None:
        self._stack, self._slot = stack, slot

    @functools.cached_property
    def leaves(self) -> list[Array]:
        return self._stack.take("leaves", self._slot)

    @property
    def optimizer(self) -> list[Array]:
        return self._stack.take("optimizer", self._slot)

    @property
    def masters(self) -> Params:
        return self._stack.take("masters", self._slot)


@jax.jit
def _take(whole: PyTree, slot: jax.Array) -> PyTree:
    """One call for a network, where indexing would be one for each of its arrays."""
    return jax.tree.map(lambda a: jax.lax.dynamic_index_in_dim(a, slot, keepdims=False), whole)


class _StackFeed:
    """The `StepFeed` of networks that each read a part of the same data, which is placed once."""

    def __init__(self, parts: dict[int, Rows], layout: StackLayout, residence: Residence) -> None:
        self._layout, self.placement, self.capacity = layout, layout.placement, layout.capacity
        whole = covering(list(parts.values()))
        self._rows = residence.place(whole, layout.placement)
        self._dtype = np.int32 if whole.total < 2**31 else np.int64
        self._subsets = {slot: part.subset for slot, part in parts.items()}
        if whole.subset is not None and self._rows.subset is None:  # Only those rows were placed.
            places = np.empty(whole.total, self._dtype)
            places[whole.subset] = np.arange(len(whole))
            self._subsets = {slot: places[subset] for slot, subset in self._subsets.items()}

    def batches(self, at: BySlot) -> Payload:
        positions = np.zeros(self._layout.shape, self._dtype)

        def locate(slot: int) -> None:
            own, subset = at[slot], self._subsets[slot]
            positions[slot, : len(own)] = own if subset is None else subset.take(own)

        shared_out(locate, list(at), self.placement)
        index = None
        arrays: list[Array] = []
        for typed in self._rows.tables:
            table, field = typed
            if isinstance(table, ResidentTable):
                if index is None:  # One copy serves x and y.
                    index = jax.device_put(positions)
                arrays.append(table.gather(index, field, check=False)[0])
            else:
                arrays.append(_mapped_zeros((*positions.shape, *field.shape), field.dtype))
        # The host reads no padding. It takes a slot's x and y in turn, since a dataset makes them
        # together and keeps only its latest items.
        for slot, own in at.items():
            wanted = positions[slot, : len(own)].reshape(-1)
            for typed, block in zip(self._rows.tables, arrays, strict=True):
                if isinstance(block, np.ndarray):
                    with blaming(slot):
                        values = typed.read(wanted, check=typed.table.is_lazy)
                    block[slot, : len(own)] = values.reshape(*own.shape, *typed.field.shape)
        return self._layout.shard(tuple(arrays))

    def weights(self, weights: BySlot, at: BySlot) -> Array:
        block = np.zeros(self._layout.shape, weights[0].dtype)

        def look_up(slot: int) -> None:
            own = weights[slot]
            block[slot, : len(at[slot])] = own.take(at[slot]) if own.ndim else own

        shared_out(look_up, list(at), self.placement)
        return self._layout.shard(block)

    def equal_weights(self, weights: BySlot) -> Array:
        block = np.zeros(self._layout.shape, weights[0].dtype)
        for slot, own in weights.items():
            block[slot] = own
        return self._layout.shard(block)

    def padded(self, parts: BySlot, shape: Shape, dtype: np.dtype | type) -> Array:
        whole = np.zeros((self._layout.slots, *shape), dtype)
        for slot, part in parts.items():
            whole[slot, : len(part)] = part
        return self._layout.shard(whole)


def _mapped_zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Memory that goes back to the system when it is freed.

    In the heap, the small arrays of finished networks would settle in the blocks' places, and
    every stack would need new ones.
    """
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(count * dtype.itemsize, 1), access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype, count).reshape(shape)


# Validating the networks.


def _stack_scorer(plans: Sequence[Plan], layout: StackLayout, residence: Residence) -> Scorer:
    """One program serves all, if they are scored alike on the same data or on parts of it."""
    validators = {slot: plan.validator for slot, plan in enumerate(plans) if plan.validator}
    kinds = {(data_key(v.rows), v.job.key, v.job.trace_key) for v in validators.values()}
    if len(kinds) == 1 and all(each.is_a_sum for each in validators.values()):
        may_change = any(plan.options.on_epoch for plan in plans)
        return _StackScorer(validators, layout, residence, may_change)

    # These rows are not placed, since hundreds of tables would not fit on a device.
    return separate_scorer(validators, {slot: each.rows for slot, each in validators.items()})


class _ValidationBlock(NamedTuple):
    payload: Payload
    weights: Array
    used: np.uint32
    """The batches in use, in the slot that has most."""


class _StackScorer:
    """Takes the rows a training batch at a time, so it needs less memory than a step does."""

    def __init__(
        self,
        validators: dict[int, Validator],
        layout: StackLayout,
        residence: Residence,
        may_change: bool,
    ) -> None:
        self._validators, self._layout = validators, layout
        self._first = first = next(iter(validators.values()))
        self._feed = _StackFeed({slot: v.rows for slot, v in validators.items()}, layout, residence)
        self._weights = {slot: each.weights() for slot, each in validators.items()}
        self._operands = layout.operands({slot: each.job for slot, each in validators.items()})
        self._block_rows = layout.capacity * layout.batch_size
        longest = max(len(each.rows) for each in validators.values())
        # A dataset may give other items at each read, and a callback may edit an array.
        is_fixed = not may_change and not any(each.table.is_lazy for each in first.rows.tables)
        self._keeps = is_fixed and longest <= _MOST_KEPT_BLOCKS * self._block_rows
        self._kept: list[_ValidationBlock] = []
        self._program: Program | None = None

    def __call__(self, leaves: Leaves, due: Mapping[int, StateLike]) -> dict[int, ValidationScores]:
        layout, added = self._layout, np.zeros(())
        validators = {slot: each for slot, each in self._validators.items() if slot in due}
        if self._keeps and not self._kept:  # A network that is not due now never will be.
            self._kept = list(self._blocks(validators))
        for block in self._kept or self._blocks(validators):
            arguments = leaves, self._operands, block
            if self._program is None:
                function = functools.partial(_sums_by_batch, self._first)
                build = functools.partial(compile_now, function, *arguments, out=layout.by_slots)
                self._program = PROGRAMS.get((layout, self._first.key(layout.batch_size)), build)
            sums = layout.placement.fetch(self._program(*arguments))
            with np.errstate(invalid="ignore"):  # A network that has diverged is not due.
                added = added + sums[:, : block.used].sum(axis=1, dtype=np.float64)
        return {slot: each.scores(*added[slot]) for slot, each in validators.items()}

    def _blocks(self, validators: dict[int, Validator]) -> Iterator[_ValidationBlock]:
        layout, size = self._layout, self._layout.batch_size
        longest = max((len(each.rows) for each in validators.values()), default=0)
        for start in range(0, longest, self._block_rows):
            batches: BySlot = {}
            weights = np.zeros(layout.shape, real_dtype(self._first.job))
            for slot, validator in validators.items():
                at = np.arange(start, min(start + self._block_rows, len(validator.rows)))
                if len(at) == 0:
                    continue
                # The last batch is topped up with real rows, at weight zero.
                batches[slot] = np.resize(at, (-(-len(at) // size), size))
                own = self._weights[slot]
                # A batch's sum is then no larger than its losses, and cannot overflow. Dividing
                # by a power of two rounds nothing.
                share = (1 if own is None else own[at]) / 2 ** size.bit_length()
                weights[slot].reshape(-1)[: len(at)] = share
            used = np.uint32(max(map(len, batches.values())))
            yield _ValidationBlock(self._feed.batches(batches), layout.shard(weights), used)


def _sums_by_batch(
    validator: Validator, leaves: Leaves, operands: Operands, block: _ValidationBlock
) -> Array:
    """With shape (slots, batches, 2, scores): the weighted totals, and the weighted counts."""

    @functools.partial(jax.vmap, in_axes=(0, _OWN_LOSS, 0, 0))
    def of_batch(leaves: Leaves, operands: Operands, payload: Payload, weights: Array) -> jax.Array:
        x, y = validator.job.gather(leaves, operands.source, payload)
        sums = jnp.stack(validator.sums(leaves, operands.loss, x, jnp.asarray(y)))
        return jnp.sum(weights[:, None] * sums, axis=1, where=weights[:, None] > 0)

    def body(i: jax.Array, sums: jax.Array) -> jax.Array:
        batch = jax.tree.map(lambda a: a[:, i], (block.payload, block.weights))
        return sums.at[:, i].set(of_batch(leaves, operands, *batch))

    slots, capacity, _ = block.weights.shape
    empty = jnp.zeros((slots, capacity, 2, 1 + len(validator.metrics)), block.weights.dtype)
    return looped(body, empty, block.used, most=capacity)
