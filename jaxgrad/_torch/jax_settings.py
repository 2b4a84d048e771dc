"""How JAX is set while a model is checked against its module."""

import contextlib
from collections.abc import Iterator

import jax

# A check runs a few times on a few rows, so optimising it costs more than it saves.
QUICK_COMPILE = {"xla_backend_optimization_level": 0}
if jax.__version__.startswith("0.10."):  # Later versions have retired this option.
    QUICK_COMPILE["xla_cpu_use_fusion_emitters"] = False


@contextlib.contextmanager
def full_float64() -> Iterator[None]:
    """NaN is let through, since random weights may give it in both libraries."""
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), jax.debug_nans(False):
        yield
