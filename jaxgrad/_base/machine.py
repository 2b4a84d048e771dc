"""The cores and the memory that this process may use, which a container can limit."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxgrad._base.types import PyTree, Shape

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_ALIGNMENT = 64
"""In bytes. XLA copies an array that starts anywhere else."""


def cores() -> int:
    return max(1, math.ceil(min(visible_cores(), _cpu_quota())))


def visible_cores() -> int:
    """Those that it may run on, whatever its quota."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_bytes() -> float:
    """The memory that this process can still take. Infinite where the system does not say."""
    available = _read(_PROC / "meminfo", r"MemAvailable:\s+(\d+) kB")
    if available is None:  # Not Linux. All of the memory is the best bound that there is.
        try:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        except (AttributeError, ValueError):
            return math.inf
    free = [1024 * available]
    for group in _groups("memory"):
        # Version 2's names, and then version 1's. Cached files count as free.
        for limit_file, in_use in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            if (limit := _read(group / limit_file)) is not None:
                free.append(limit - (_read(group / "memory.stat", rf"(?m)^{in_use} (\d+)") or 0))
    return min(free)


def require_room(needed: int, what: str, way_out: str, *, free: float | None = None) -> None:
    """Refuses work that would exhaust memory, before it starts."""
    if free is None:
        if needed < 2**26:  # Not worth asking the system.
            return
        free = free_bytes()
    if needed > 0.9 * free:  # The work needs some room beside its largest arrays.
        raise ValueError(
            f"{what} would take {_size(needed)}, but {_size(free)} of memory is free. {way_out}"
        )


def nbytes(tree: PyTree) -> int:
    """The size of a pytree of arrays, or of their shapes and dtypes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def aligned_zeros(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """Zeros that JAX adopts on the CPU without a copy. Pages never written take no memory."""
    return _aligned(np.zeros, shape, dtype)


def aligned_empty(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """The same, for a caller that writes all of it."""
    return _aligned(np.empty, shape, dtype)


def _aligned(allocate: Callable[..., np.ndarray], shape: Shape, dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = allocate(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


@functools.cache
def _cpu_quota() -> float:
    """The seconds of work allowed in each second."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        quota = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us")
        period = _read(group / "cpu.max", r" (\d+)") or _read(group / "cpu.cfs_period_us")
        if quota and period:
            quotas.append(quota / period)
    return min(quotas)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and its ancestors. Each one's limit holds.

    In a container the group's own folder is mounted as the root, so the root always counts.
    """
    for controllers, path in re.findall(r"(?m)^\d+:(.*?):/(.*)$", _text(_PROC / "self/cgroup")):
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            yield from (root / each for each in (Path(path), *Path(path).parents))


def _read(path: Path, pattern: str = r"^(\d+)") -> int | None:
    """A number in a file. "No limit" is written as -1 or as "max", and both give None."""
    match = re.search(pattern, _text(path))
    return int(match[1]) if match else None


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
