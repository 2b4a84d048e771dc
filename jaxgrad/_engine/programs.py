"""The compile cache: bounded, shared by threads, and holding none of the caller's data."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp

from jaxgrad._engine.cpu.rewriting import is_slow, run_rewritten
from jaxgrad._engine.settings import full_precision, is_jit_disabled, settings
from jaxgrad._types import PyTree

T = TypeVar("T")

_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_copy_insertion_use_region_analysis": True,  # A loop then updates its state in place.
}
_UNSPLIT_LOOPS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: Any = None


class Cache:
    """Keeps the values used last. Threads that want the same one wait for a single build."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: collections.OrderedDict[Hashable, _Slot] = collections.OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._slots)

    def clear(self) -> None:
        with self._lock:
            self._slots.clear()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        with self._lock:
            slot = self._slots.setdefault(key, _Slot())
            self._slots.move_to_end(key)
            while len(self._slots) > self.capacity:
                self._slots.popitem(last=False)
        with slot.lock:
            if slot.value is None:
                slot.value = build()
            return slot.value


class _Programs(Cache):
    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        # Without jit a program is a closure, which holds its caller's data and must not be kept.
        return build() if is_jit_disabled() else super().get(key, build)


PROGRAMS = _Programs(64)
"""Compiled programs."""
FACTS = Cache(512)
"""What tracing has shown about a model, such as the shape of its output."""


class Program(Protocol):
    def __call__(self, *args: PyTree) -> PyTree: ...

    def memory_analysis(self) -> object: ...


@dataclasses.dataclass(frozen=True)
class _Uncompiled:
    """Under `jax.disable_jit`, a model runs an operation at a time and can be stepped through."""

    function: Callable[..., PyTree]

    def __call__(self, *args: PyTree) -> PyTree:
        with full_precision():
            return self.function(*jax.tree.map(jnp.asarray, args))

    def memory_analysis(self) -> None:
        return None


def signature(tree: PyTree) -> Hashable:
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def call_compiled(function: Callable[..., PyTree], *args: PyTree, out: PyTree = None) -> PyTree:
    """Calls a function that closes over nothing, compiling it for new shapes or devices."""
    key = function, signature(args), out, settings()
    return PROGRAMS.get(key, lambda: compile_now(function, *args, out=out))(*args)


def compile_now(
    function: Callable[..., PyTree],
    *args: PyTree,
    out: PyTree = None,
    split_loops: bool = False,
) -> Program:
    """An executable that is never traced again, so it cannot see what `function` closes over.

    `out` gives the shardings of the results. `split_loops` lets a CPU share each elementwise
    loop among threads. For small arrays, handing over a part costs more than it saves.
    """
    if is_jit_disabled():
        return _Uncompiled(function)
    with full_precision():
        traced = jax.jit(function, out_shardings=out).trace(*args)
        if _is_for_cpu(args) and is_slow(traced.jaxpr):
            traced = jax.jit(_rewritten(traced), out_shardings=out).trace(*args)
        lowered = traced.lower()
    try:
        return lowered.compile(_CPU_OPTIONS if split_loops else _CPU_OPTIONS | _UNSPLIT_LOOPS)
    except jax.errors.JaxRuntimeError as error:
        if "compile option" not in str(error):
            raise
        return lowered.compile()  # They are only tuning, and XLA may retire any of them.


def _is_for_cpu(args: PyTree) -> bool:
    placed = (leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array))
    return all(device.platform == "cpu" for leaf in placed for device in leaf.devices())


def _rewritten(traced: jax.stages.Traced) -> Callable[..., PyTree]:
    structure = jax.tree.structure(traced.out_info)
    return lambda *args: jax.tree.unflatten(
        structure, run_rewritten(traced.jaxpr, *jax.tree.leaves(args))
    )
