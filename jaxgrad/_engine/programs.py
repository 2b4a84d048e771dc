"""Compiling a program, and the caches of programs and of what tracing has shown."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from jaxgrad._base.cache import Executable, LastingCache, compiled, jitted
from jaxgrad._base.settings import full_precision, is_jit_disabled, settings, signature
from jaxgrad._base.types import PyTree
from jaxgrad._engine.cpu.rewriting import is_slow, run_rewritten

T = TypeVar("T")

_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_copy_insertion_use_region_analysis": True,  # A loop then updates its state in place.
}
_UNSPLIT_LOOPS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


class _Programs(LastingCache):
    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        # Without jit a program is a closure, which holds its caller's data and must not be kept.
        return build() if is_jit_disabled() else super().get(key, build)


PROGRAMS = _Programs(64, doing="compiling")
"""Compiled programs."""
FACTS = LastingCache(512, doing="tracing the model")
"""What tracing has shown about a model, such as the shape of its output."""


@dataclasses.dataclass(frozen=True)
class _Uncompiled:
    """Under `jax.disable_jit`, a model runs an operation at a time and can be stepped through."""

    function: Callable[..., PyTree]

    def __call__(self, *args: PyTree) -> PyTree:
        with full_precision():
            return self.function(*jax.tree.map(jnp.asarray, args))

    def working_bytes(self) -> int:
        return 0


Program: TypeAlias = Executable | _Uncompiled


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
    """`function`, compiled for arguments of these shapes, on their devices.

    `out` gives the shardings of the results. `split_loops` lets a CPU share each elementwise
    loop among threads. For small arrays, handing over a part costs more than it saves.
    """
    if is_jit_disabled():
        return _Uncompiled(function)
    with full_precision():
        traced = jitted(function, out).trace(*args)
        if _is_for_cpu(args) and is_slow(traced.jaxpr):
            traced = jitted(_rewritten(traced), out).trace(*args)
        lowered = traced.lower()
    return compiled(lowered, _CPU_OPTIONS if split_loops else _CPU_OPTIONS | _UNSPLIT_LOOPS)


def _is_for_cpu(args: PyTree) -> bool:
    placed = (leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array))
    return all(device.platform == "cpu" for leaf in placed for device in leaf.devices())


def _rewritten(traced: jax.stages.Traced) -> Callable[..., PyTree]:
    structure = jax.tree.structure(traced.out_info)
    return lambda *args: jax.tree.unflatten(
        structure, run_rewritten(traced.jaxpr, *jax.tree.leaves(args))
    )
