"""Whether two cores can usefully share one training step."""

import functools

import jax
import numpy as np
from flax import nnx

import jaxgrad as jg
from benchmarks.harness import alternating
from benchmarks.pages import table
from benchmarks.report import duration

_ROWS = 2**17


def case(size: int) -> list[str]:
    x = np.random.default_rng(0).random((_ROWS, 2), np.float32)
    y, steps = np.sin(6 * x[:, 0]), _ROWS // size
    model, *halves = (jg.MLP(2, 1, rngs=nnx.Rngs(seed)) for seed in range(3))
    fit = functools.partial(jg.fit, model, x, y, steps=steps, batch_size=size)
    whole, *shared = alternating(
        fit,
        functools.partial(fit, mesh=jax.make_mesh((2,), ("rows",))),
        # Two networks exchange nothing, so no way to halve one network's batch could be faster.
        lambda: jg.fit_many(halves, x[::2], y[::2], steps=steps, batch_size=size // 2),
    )
    against = (f"{duration(each / steps)} ({whole / each:.2f}x)" for each in shared)
    return [f"{size:,}", duration(whole / steps), *against]


def run() -> list[str]:
    jax.config.update("jax_num_cpu_devices", 2)  # It must come before JAX's first array.
    if jax.default_backend() != "cpu":
        return []
    header = ["batch", "`fit`", "split over two CPU devices", "two halves that exchange nothing"]
    return [table(header, map(case, (256, 4096)))]
