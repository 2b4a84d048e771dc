"""Where arrays go and programs run: JAX's default device, a mesh, or a mesh over processes.

This is the one place that tells a CPU from an accelerator. Other code asks a `Placement` to do
the thing, or reads a number from its `Limits`.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxgrad._base import machine
from jaxgrad._base.threads import ordered_map, run_ahead
from jaxgrad._base.types import Array, PyTree
from jaxgrad._data import resident
from jaxgrad._data.indices import power_of_two_above, spans
from jaxgrad._models.structure import is_key

Staged = TypeVar("Staged")
Launched = TypeVar("Launched")
Finished = TypeVar("Finished")


@dataclasses.dataclass(frozen=True)
class Limits:
    """How much work one device takes at a time.

    A chunk is the rows that a model sees at once. A block is what one call is given.
    """

    chunk_rows: int
    chunk_bytes: int
    """The memory that a call is meant to hold."""
    chunk_activation_bytes: int
    """The size of a chunk's layers along sequences and over images, or that of the weights."""
    chunk_moved_bytes: int
    """The size of a chunk's rows and results."""
    block_rows: int
    block_bytes: int
    """The size of a block's rows and results, unless one chunk alone is larger."""
    loops_wait: bool
    """Whether each turn of a loop with a traced count waits for the host. Separate calls do not."""
    training_rows: int
    """The rows of all the steps in one call."""
    training_bytes: int
    """Their size, if `block_bytes` has room for only a few steps."""
    light_model_bytes: int
    """A dense model with no more weights than this takes only about a microsecond per row."""
    heavy_row_bytes: float
    """With such activations in a row, one training step is as long as a call should be."""

    stack_networks: int
    stack_step_bytes: int
    """The weights, optimizer state and activations of one step of all a stack's networks."""
    stack_call_bytes: int
    """The same over a call's steps. It keeps a call short, so that Ctrl-C is soon seen."""
    stack_block_bytes: int
    """The rows of a call's steps."""

    sums_repeat: bool
    """Whether the same sum always has the same bits. A GPU's scatter-add has no fixed order."""
    workers: int
    """The programs to keep running."""
    staging_threads: int
    """The threads that may shuffle and copy rows for the steps to come."""
    picks_per_call: int
    """Of a greedy selection. With 0, programs only measure distances and NumPy picks."""


CPU = Limits(
    chunk_rows=512,  # The activations of a small network then stay in cache.
    chunk_bytes=2**25,
    chunk_activation_bytes=2**22,
    chunk_moved_bytes=2**25,
    block_rows=2**14,
    block_bytes=2**22,
    loops_wait=False,
    training_rows=2**20,
    training_bytes=2**24,
    light_model_bytes=2**17,
    heavy_row_bytes=2**17,
    stack_networks=64,
    stack_step_bytes=2**23,  # A step then stays in cache, and several stacks run side by side.
    stack_call_bytes=2**30,
    stack_block_bytes=2**22,
    sums_repeat=True,
    workers=8,  # On one small program XLA cannot keep several cores busy.
    staging_threads=0,  # They would take their cores from the steps.
    picks_per_call=0,
)

ACCELERATOR = Limits(
    chunk_rows=2**17,
    chunk_bytes=2**30,
    chunk_activation_bytes=2**27,
    chunk_moved_bytes=2**26,
    block_rows=2**17,
    block_bytes=2**26,
    loops_wait=True,
    training_rows=2**20,
    training_bytes=2**26,
    light_model_bytes=-1,  # Not even a model without weights.
    heavy_row_bytes=math.inf,
    stack_networks=512,
    stack_step_bytes=2**31,
    stack_call_bytes=2**37,
    stack_block_bytes=2**28,
    sums_repeat=False,
    workers=2,
    staging_threads=8,  # It steps through rows faster than one core shuffles and copies them.
    picks_per_call=32,
)

_CORE_FLOPS, _ACCELERATOR_FLOPS = 3e10, 1e13
_SHARE_OF_CARD = 0.75
"""What JAX takes of a card by default. The driver and other libraries need the rest."""


@dataclasses.dataclass
class Agreement:
    """What a process says of its work at the end of `Processes.agreement`."""

    view: str = ""


@dataclasses.dataclass(frozen=True)
class Processes:
    """The processes that share a piece of work. They keep in step, and fail together.

    Alone, a process says nothing to anyone.
    """

    are_several: bool = False

    @property
    def is_leader(self) -> bool:
        """Whether this is the process that writes files and draws bars."""
        return not self.are_several or jax.process_index() == 0

    def share(self, message: bytes) -> list[bytes]:
        """Every process's message, in order of rank. All must call this at the same point."""
        if not self.are_several:
            return [message]
        own = np.frombuffer(message, np.uint8)
        # An all-gather takes arrays of one shape, so the lengths go first.
        lengths = multihost_utils.process_allgather(np.int32(len(own)))
        room = power_of_two_above(max(int(lengths.max()), 1024))  # Few sizes, few compiles.
        rows = multihost_utils.process_allgather(np.pad(own, (0, room - len(own))))
        return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]

    def in_any(self, is_so: bool) -> bool:
        """Whether it is so in any process, for a choice that all must make alike."""
        return any(self.share(b"yes" if is_so else b""))

    @contextlib.contextmanager
    def agreement(self) -> Iterator[Agreement]:
        """Raises in every process if the block fails in one, or if they give different views.

        Otherwise the rest would wait for ever in their next collective.
        """
        agreement = Agreement()
        try:
            yield agreement
        except Exception as error:
            # The others are in the `share` below, and get this in place of a view.
            self.share(f"{type(error).__name__}: {error}".encode())
            raise
        views = [view.decode() for view in self.share(agreement.view.encode())]
        if len(set(views)) > 1:
            raise ValueError(
                "Every process must pass the same model, data and options, but they differ."
                + "".join(f"\n  Process {i}: {view or 'no error'}" for i, view in enumerate(views))
            )


@dataclasses.dataclass(frozen=True)
class Placement:
    """JAX's default device. Blocks of rows have shape (chunks, rows of a chunk, ...)."""

    size = 1
    """The devices that share each chunk."""
    processes = Processes()

    @property
    def devices(self) -> list[jax.Device]:
        """The devices of this process."""
        chosen = jax.default_device.value
        if chosen is None or isinstance(chosen, str):  # The name of a platform, such as "cpu".
            return jax.local_devices(backend=chosen)[:1]
        return [chosen]

    @property
    def on_host(self) -> bool:
        """Whether the devices share the host's memory and cores. Only this file should ask."""
        return self.devices[0].platform in resident.HOST_PLATFORMS

    @property
    def keeps_rows(self) -> bool:
        """Whether rows are better kept and checked on the devices than on the host."""
        return not self.on_host and not self.processes.are_several

    @property
    def limits(self) -> Limits:
        return CPU if self.on_host else ACCELERATOR

    @property
    def workers(self) -> int:
        """How many programs to keep running."""
        return min(machine.cores(), self.limits.workers)

    @property
    def concurrent_runs(self) -> int:
        """How many networks or stacks to train side by side."""
        return machine.cores() if self.on_host and self.size == 1 else self.workers

    @property
    def flops(self) -> float:
        """A rough speed of matrix products, only to tell seconds from minutes."""
        return _CORE_FLOPS * self.workers if self.on_host else _ACCELERATOR_FLOPS

    @property
    def whole(self) -> NamedSharding | None:
        """The sharding of what every device holds."""
        return None

    @property
    def by_rows(self) -> NamedSharding | None:
        """The sharding of a block."""
        return None

    def round_up(self, rows: int) -> int:
        """To a number that the devices can share evenly."""
        return -(-rows // self.size) * self.size

    def replicate(self, tree: PyTree) -> PyTree:
        """Puts a whole copy of each array on every device."""
        here = set(self.devices)

        def put(leaf: Array) -> jax.Array:
            if isinstance(leaf, jax.Array) and leaf.devices() == here:
                if not resident.is_explicit(leaf):  # A program would refuse the mesh in its type.
                    return leaf
            return jax.device_put(_to_numpy(leaf))

        return _map_once(put, tree)

    def scatter(self, block: PyTree) -> PyTree:
        """Starts to send each device its rows of a block."""
        device, on_host = self.devices[0], self.on_host

        def put(array: Array) -> Array:
            if isinstance(array, np.ndarray):
                return array if on_host else jax.device_put(array)  # A CPU reads it in place.
            return array if array.devices() == {device} else jax.device_put(array, device)

        return jax.tree.map(put, block)

    def stack(self, trees: Sequence[PyTree | None], sharding: NamedSharding | None) -> PyTree:
        """The trees' arrays along a new first axis. A None gets a copy of the first tree."""
        given = {slot: tree for slot, tree in enumerate(trees) if tree is not None}
        first = next(iter(given.values()))
        if self.on_host:  # NumPy reads a CPU's arrays in place, and compiles nothing.
            every = [given.get(slot, first) for slot in range(len(trees))]
            return jax.device_put(jax.tree.map(lambda *parts: np.stack(parts), *every), sharding)
        # One call for each tree, where indexing would be one for each of its arrays.
        whole = _repeated(first, len(trees))
        for slot, tree in given.items():
            whole = _put(whole, tree, np.int32(slot))
        return self.scatter(whole) if sharding is None else jax.device_put(whole, sharding)

    def cut(self, rows: int, shape: tuple[int, int], share: int) -> list[slice]:
        """The rows of each block of `shape`. `share` rows are enough work for one worker."""
        chunks, chunk_size = shape
        if self.on_host:  # A block runs on one core, so even rows that fit in one are cut up.
            chunks = min(chunks, -(-share // chunk_size))
        return spans(rows, chunks * chunk_size)

    def pipeline(
        self,
        parts: Sequence[slice],
        stage: Callable[[slice], Staged],
        launch: Callable[[Staged], Launched],
        finish: Callable[[Launched], Finished],
        *,
        workers: int,
        senders: int,
        depth: int,
    ) -> Iterator[Finished]:
        """`finish(launch(stage(part)))` for each part, in order. Only `finish` may wait.

        On a CPU, `workers` threads each take a part from start to finish. For an accelerator,
        `senders` threads stage parts, and up to `depth` launches are queued before one is finished.
        """
        if self.on_host:
            return ordered_map(lambda part: finish(launch(stage(part))), parts, workers)
        # Only the caller's thread launches, so every device sees the same order.
        launched = (launch(staged) for staged in ordered_map(stage, parts, senders))
        return map(finish, run_ahead(launched, depth))

    def split_batch(self, batch: PyTree) -> PyTree:
        """Inside a program, spreads a batch over the devices. Its size need not divide."""
        return batch

    def unsplit(self, tree: PyTree) -> PyTree:
        """Inside a program, gives every device the whole of each array."""
        return tree if self.whole is None else jax.lax.with_sharding_constraint(tree, self.whole)

    def start_fetch(self, tree: PyTree) -> None:
        """Has each array sent to the host as soon as it is computed, without waiting."""
        if self.keeps_rows:
            jax.copy_to_host_async(tree)

    def fetch(self, tree: PyTree) -> PyTree:
        """The whole of each array, in NumPy. This is where the host waits for the devices."""
        self.start_fetch(tree)
        return jax.tree.map(_to_numpy, tree)

    def release(self, tree: PyTree) -> PyTree:
        """Replicated arrays as ordinary ones, to hand to the caller."""
        return tree

    def free_bytes(self) -> float:
        """The room that is left on all the devices together. Infinite if they do not say."""
        if self.devices[0].platform != "cpu":
            return min(map(_free_on_card, self.devices)) * self.size
        # This process's devices share the host's memory, and every other process has as much.
        return machine.free_bytes() * self.size / len(self.devices)


@dataclasses.dataclass(frozen=True)
class _OnMesh(Placement):
    """Devices along one axis, "rows". Each holds the whole model and a part of each chunk."""

    mesh: Mesh

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.mesh.size

    @property
    def devices(self) -> list[jax.Device]:
        return self.mesh.local_devices

    @property
    def workers(self) -> int:
        return 1  # Collectives must start in the same order on every device.

    @property
    def whole(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def by_rows(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(None, "rows"))

    def replicate(self, tree: PyTree) -> PyTree:
        return _distribute(tree, self.whole)

    def scatter(self, block: PyTree) -> PyTree:
        return _distribute(block, self.by_rows)

    def split_batch(self, batch: PyTree) -> PyTree:
        sharding = NamedSharding(self.mesh, PartitionSpec("rows"))
        return jax.lax.with_sharding_constraint(batch, sharding)

    def release(self, tree: PyTree) -> PyTree:
        return jax.device_put(self.fetch(tree))


@dataclasses.dataclass(frozen=True)
class _AcrossProcesses(_OnMesh):
    """Every process has all the data, and takes the same steps in the same order."""

    processes = Processes(are_several=True)

    def fetch(self, tree: PyTree) -> PyTree:
        def whole(leaf: Array) -> Array:
            # Other processes hold parts of it, and NumPy can read only this one's.
            if isinstance(leaf, jax.Array) and not leaf.is_fully_replicated:
                return multihost_utils.process_allgather(leaf, tiled=True)
            return _to_numpy(leaf)

        return jax.tree.map(whole, tree)

    def free_bytes(self) -> float:
        # The least of all, so that every process makes the same choices by it.
        own = super().free_bytes()
        return min(float(each) for each in self.processes.share(repr(own).encode()))


def place(mesh: Mesh | None) -> Placement:
    """The placement for a user's `mesh` argument."""
    if mesh is None:
        return Placement()
    if not isinstance(mesh, Mesh):
        raise TypeError(
            "mesh must be a jax.sharding.Mesh, such as jax.make_mesh((jax.device_count(),), "
            f'("rows",)), but got {mesh!r}.'
        )
    # On the explicit axes that `jax.make_mesh` gives, plain indexing raises.
    flat = Mesh(mesh.devices.reshape(-1), ("rows",), axis_types=(AxisType.Auto,))
    processes = len({device.process_index for device in flat.devices})
    if processes not in (1, jax.process_count()):
        raise ValueError(
            f"The mesh spans {processes} of {jax.process_count()} processes. Use one, or all."
        )
    return _OnMesh(flat) if processes == 1 else _AcrossProcesses(flat)


def _free_on_card(device: jax.Device) -> float:
    stats = device.memory_stats() or {}
    if stats.get("bytes_limit"):
        return stats["bytes_limit"] - stats["bytes_in_use"]
    # An allocator such as XLA_PYTHON_CLIENT_ALLOCATOR=platform keeps no account, so we count.
    in_use = sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.live_arrays(device.platform)
        if device in array.sharding.device_set
    )
    whole = getattr(device, "device_memory_bytes_limit", 0) or math.inf
    return max(_SHARE_OF_CARD * whole - in_use, 0)


def _to_numpy(leaf: Array) -> Array:
    """NumPy has no random keys, so those stay as they are."""
    return leaf if is_key(leaf) else np.asarray(leaf)


def _distribute(tree: PyTree, sharding: NamedSharding) -> PyTree:
    def put(leaf: Array) -> jax.Array:
        if (
            isinstance(leaf, jax.Array)
            and leaf.is_fully_addressable
            and sharding.is_fully_addressable
        ):
            return jax.device_put(leaf, sharding)  # From device to device.
        values = _to_numpy(leaf)  # Each process then takes only its own devices' parts.
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    return _map_once(put, tree)


def _map_once(put: Callable[[Array], jax.Array], tree: PyTree) -> PyTree:
    """Sends an array once, however often it is in `tree`. A series may be its own target."""
    distinct = {id(leaf): leaf for leaf in jax.tree.leaves(tree)}
    placed = {key: put(leaf) for key, leaf in distinct.items()}
    return jax.tree.map(lambda leaf: placed[id(leaf)], tree)


@functools.partial(jax.jit, static_argnames="count")
def _repeated(tree: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda a: jnp.full((count, *a.shape), a, a.dtype), tree)


@functools.partial(jax.jit, donate_argnums=0)
def _put(whole: PyTree, tree: PyTree, slot: jax.Array) -> PyTree:
    return jax.tree.map(
        lambda a, b: jax.lax.dynamic_update_index_in_dim(a, b, slot, 0), whole, tree
    )
