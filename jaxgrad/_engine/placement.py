"""Where arrays go: JAX's default device, a mesh, or a mesh over several processes."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxgrad._data.memory import free_bytes
from jaxgrad._engine import threads
from jaxgrad._engine.processes import Processes
from jaxgrad._models.structure import is_key
from jaxgrad._types import Array, PyTree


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
        if chosen is None or isinstance(chosen, str):
            return jax.local_devices(backend=chosen)[:1]
        return [chosen]

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def workers(self) -> int:
        """How many programs to keep running. On small ones XLA cannot keep several cores busy."""
        return min(threads.cores(), 8 if self.on_cpu else 2)

    @property
    def block_bytes(self) -> int:
        """About the most data to move for one call of a program."""
        return 2**22 if self.on_cpu else 2**26

    @property
    def whole(self) -> NamedSharding | None:
        """The sharding of what every device holds."""
        return None

    @property
    def by_rows(self) -> NamedSharding | None:
        """The sharding of a block."""
        return None

    def round_up(self, rows: int) -> int:
        return -(-rows // self.size) * self.size

    def replicate(self, tree: PyTree) -> PyTree:
        here = set(self.devices)

        def put(leaf: Array) -> jax.Array:
            if isinstance(leaf, jax.Array) and leaf.sharding.device_set == here:
                return leaf
            return jax.device_put(_on_host(leaf))

        return _map_once(put, tree)

    def scatter(self, block: PyTree) -> PyTree:
        return block

    def split_batch(self, batch: PyTree) -> PyTree:
        """Inside a program, spreads a batch over the devices. Its size need not divide."""
        return batch

    def fetch(self, tree: PyTree) -> PyTree:
        """The whole of each array, in NumPy."""
        return jax.tree.map(_on_host, tree)

    def release(self, tree: PyTree) -> PyTree:
        """Replicated arrays as ordinary ones, to hand to the caller."""
        return tree

    def free_bytes(self) -> float:
        """The room that is left on all the devices together."""
        stats = None if self.on_cpu else self.devices[0].memory_stats()
        if stats and "bytes_limit" in stats:
            return (stats["bytes_limit"] - stats["bytes_in_use"]) * self.size
        return free_bytes() * self.size / len(self.devices)


@dataclasses.dataclass(frozen=True)
class _OnMesh(Placement):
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
    processes = Processes(are_several=True)

    def fetch(self, tree: PyTree) -> PyTree:
        def whole(leaf: Array) -> Array:
            if isinstance(leaf, jax.Array) and not leaf.is_fully_replicated:
                return multihost_utils.process_allgather(leaf, tiled=True)
            return _on_host(leaf)

        return jax.tree.map(whole, tree)

    def free_bytes(self) -> float:
        own = super().free_bytes()
        return min(float(each) for each in self.processes.share(repr(own).encode()))


def place(mesh: Mesh | None) -> Placement:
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


def _on_host(leaf: Array) -> Array:
    """NumPy has no random keys, so those stay as they are."""
    return leaf if is_key(leaf) else np.asarray(leaf)


def _distribute(tree: PyTree, sharding: NamedSharding) -> PyTree:
    def put(leaf: Array) -> jax.Array:
        values = _on_host(leaf)
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    return _map_once(put, tree)


def _map_once(put: Callable[[Array], jax.Array], tree: PyTree) -> PyTree:
    """Sends an array once, however often it is in `tree`. A series may be its own target."""
    distinct = {id(leaf): leaf for leaf in jax.tree.leaves(tree)}
    placed = {key: put(leaf) for key, leaf in distinct.items()}
    return jax.tree.map(lambda leaf: placed[id(leaf)], tree)
