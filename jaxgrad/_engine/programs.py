"""Compiling a program, and the caches of programs and of what tracing has shown."""

import copyreg
import dataclasses
import re
import secrets
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout

from jaxgrad._base.cache import LastingCache, cache_folder
from jaxgrad._base.settings import full_precision, is_jit_disabled, settings, signature
from jaxgrad._base.types import PyTree
from jaxgrad._engine.cpu import is_slow, run_rewritten

T = TypeVar("T")

_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_copy_insertion_use_region_analysis": True,  # A loop then updates its state in place.
}
_UNSPLIT_LOOPS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_X86_FEATURES = re.compile(rb"\+64bit(,\+[\w.-]+){8,}")

# JAX 0.12 compares this by identity. With a copy, a loaded program's results have other types.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


class _Programs(LastingCache):
    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        # Without jit a program is a closure, which holds its caller's data and must not be kept.
        return build() if is_jit_disabled() else super().get(key, build)


PROGRAMS = _Programs(64, doing="compiling")
"""Compiled programs."""
FACTS = LastingCache(512, doing="tracing the model")
"""What tracing has shown about a model, such as the shape of its output."""


class Executable:
    """A compiled program that can be pickled, and so kept on disk.

    It is never traced again, so it cannot see what its function closed over.
    """

    def __init__(self, compiled: jax.stages.Compiled) -> None:
        self.compiled = compiled

    def __call__(self, *args: PyTree) -> PyTree:
        return self.compiled(*args)

    def working_bytes(self) -> int:
        """What a call needs besides its arguments and results, by the compiler's own account."""
        return getattr(self.compiled.memory_analysis(), "temp_size_in_bytes", 0)

    def __reduce__(self) -> tuple[Callable[..., "Executable"], tuple[Any, ...]]:
        code, inputs, outputs = serialize_executable.serialize(self.compiled)
        devices = self.compiled.runtime_executable().local_devices()  # type: ignore[union-attr]
        place = devices[0].platform, [device.id for device in devices]
        return _load, (_without_feature_check(code), inputs, outputs, *place)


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


def call_compiled(
    function: Callable[..., PyTree], *args: PyTree, key: Hashable = None, out: PyTree = None
) -> PyTree:
    """Compiles it for new shapes or devices. A closure needs a `key` that says what it computes."""
    key = key or function, signature(args), out, settings()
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
        # XLA runs a few operations far slower on a CPU than their equivalents. Those are swapped.
        if _is_for_cpu(args) and is_slow(traced.jaxpr):
            traced = jitted(_rewritten(traced), out).trace(*args)
        lowered = traced.lower()
    return compiled(lowered, _CPU_OPTIONS if split_loops else _CPU_OPTIONS | _UNSPLIT_LOOPS)


def jitted(function: Callable[..., PyTree], out: PyTree = None) -> jax.stages.Wrapped:
    """`jax.jit`, for a program that is to become an `Executable`. `out` has its shardings."""

    def program(*args: PyTree) -> PyTree:
        return function(*args)

    if jax.config.values["jax_compilation_cache_dir"] and cache_folder():
        # A program that came from JAX's own cache on disk is pickled without its machine code, and
        # fails when it is next run. That cache goes by name too, so a new name keeps clear of it.
        program.__name__ += f"_{secrets.token_hex(8)}"
    return jax.jit(program, out_shardings=out)


def compiled(lowered: jax.stages.Lowered, options: Mapping[str, Any]) -> Executable:
    try:
        return Executable(lowered.compile(dict(options)))
    except jax.errors.JaxRuntimeError as error:
        if "compile option" not in str(error):
            raise
        return Executable(lowered.compile())  # They are only tuning, and XLA may retire any.


def _load(
    code: bytes, inputs: PyTree, outputs: PyTree, kind: str, ids: Sequence[int]
) -> Executable:
    by_id = {device.id: device for device in jax.devices(kind)}
    devices = [by_id[each] for each in ids]
    return Executable(
        serialize_executable.deserialize_and_load(code, inputs, outputs, kind, devices)
    )


def _without_feature_check(code: bytes) -> bytes:
    """Switches off the processor's features in a program's header. Its machine code stays.

    On loading, JAX 0.10 compares them with the host's, and for any AVX-512 processor prints two
    false errors (openxla/xla#44565). An entry's name holds the features, so nothing is lost.
    """
    return _X86_FEATURES.sub(lambda features: features[0].replace(b"+", b"-"), code)


def _is_for_cpu(args: PyTree) -> bool:
    placed = (leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array))
    return all(device.platform == "cpu" for leaf in placed for device in leaf.devices())


def _rewritten(traced: jax.stages.Traced) -> Callable[..., PyTree]:
    structure = jax.tree.structure(traced.out_info)
    return lambda *args: jax.tree.unflatten(
        structure, run_rewritten(traced.jaxpr, *jax.tree.leaves(args))
    )
