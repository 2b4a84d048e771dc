"""A compiled program that can be pickled, and so kept on disk."""

import copyreg
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout

from jaxgrad._base import disk
from jaxgrad._types import PyTree

_X86_FEATURES = re.compile(rb"\+64bit(,\+[\w.-]+){8,}")

# JAX 0.12 compares this by identity. With a copy, a loaded program's results have other types.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


class Executable:
    """It is never traced again, so it cannot see what its function closed over."""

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


def jitted(function: Callable[..., PyTree], out: PyTree = None) -> jax.stages.Wrapped:
    """`jax.jit`, for a program that is to become an `Executable`. `out` has its shardings."""

    def program(*args: PyTree) -> PyTree:
        return function(*args)

    if jax.config.values["jax_compilation_cache_dir"] and disk.folder():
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
