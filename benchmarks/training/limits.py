"""How far jaxgrad is from what the machine can do, and how it grows with the data."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

import jaxgrad as jg
from benchmarks.common.harness import Call, alternating, peak_memory
from benchmarks.common.mlps import CORES, points, tensors
from benchmarks.common.report import mebibytes, ratio
from benchmarks.common.results import Measured, Table
from jaxgrad._engine.programs import compile_now

_FORWARD_FLOPS = 2 * (2 * 64 + 4 * 64 * 64 + 64)


def products_alone(x: np.ndarray, y: np.ndarray, size: int) -> Call:
    """An epoch of the same dense layers by SGD, with no bias, BatchNorm or activation."""
    weights = [np.eye(*shape, dtype=np.float32) for shape in [(2, 64), *[(64, 64)] * 4, (64, 1)]]
    arguments = jax.device_put((weights, (x.reshape(-1, size, 2), y.reshape(-1, size, 1))))

    def loss(weights: list[jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean((functools.reduce(jnp.matmul, weights, x) - y) ** 2)

    def step(weights: list[jax.Array], batch: Any) -> tuple[list[jax.Array], None]:
        return jax.tree.map(
            lambda w, g: w - 1e-3 * g, weights, jax.grad(loss)(weights, *batch)
        ), None

    epoch = compile_now(functools.partial(jax.lax.scan, step), *arguments)
    return lambda: jax.block_until_ready(epoch(*arguments))


def run() -> Table:
    rows = []

    def note(name: str, value: float, show: Callable[[float], str] = ratio) -> None:
        rows.append([name, Measured([value], show)])

    torch.set_num_threads(CORES)
    square = points(2048, 2048)[0]
    ours, (theirs,), product = jax.device_put(square), tensors(square), jax.jit(lambda a: a @ a)
    products = lambda: product(ours).block_until_ready(), lambda: (theirs @ theirs)[0, 0].item()
    xla, blas = (2 * 2048**3 / seconds for seconds in alternating(*products))
    note("XLA's matrix product, 2,048 square", xla, gigaflops)
    note("PyTorch's matrix product", blas, gigaflops)

    n, model = 262_144, jg.MLP(2, 1, rngs=nnx.Rngs(0))
    x, y = points(10 * n, 2)
    norms = lambda size: lambda: jg.grad_norms(model, x[:size], y[:size])
    forward, scored = alternating(lambda: jg.predict(model, x[:n]), norms(n))
    note("`grad_norms` in `predict`s, 5 x 64", scored / forward)
    note("`grad_norms` as a share of XLA's rate", 2 * _FORWARD_FLOPS * n / scored / xla, percent)
    for size in (32, 256, 4096):
        part = x[: min(n, 2048 * size)], y[: min(n, 2048 * size)]
        fit = functools.partial(jg.fit, model, *part, epochs=1, batch_size=size)
        trained, floor = alternating(fit, products_alone(*part, size))
        name, rate = f"`fit` at batch {size:,}", 3 * _FORWARD_FLOPS * len(part[0]) / trained
        note(f"{name} as a share of XLA's rate", rate / xla, percent)
        note(f"{name} against its products alone", trained / floor)

    fit = lambda size: lambda: jg.fit(model, x[:size], y[:size], epochs=1)
    for name, call, base in (("grad_norms", norms, n), ("fit", fit, n // 4)):
        small, large = alternating(call(base), call(10 * base), rounds=3)
        note(f"`{name}` on 10 x {base:,} rows: time", large / small)
        less, more = (peak_memory(call(k * base))[0] for k in (1, 10))
        if less is not None:
            note(f"`{name}` on 10 x {base:,} rows: more memory", more - less, mebibytes)

    tiny, long = alternating(
        lambda: jg.fit(model, x[:30], y[:30], steps=2000, batch_size=30),
        lambda: jg.fit(model, x[:60_000], y[:60_000], steps=2000, batch_size=30),
    )
    note("2,000 epochs of 30 rows, against one epoch of 2,000 steps", tiny / long)
    return Table(["measure", "result"], rows)


def gigaflops(rate: float) -> str:
    return f"{rate / 1e9:,.0f} GFLOP/s"


def percent(share: float) -> str:
    return f"{share:.0%}"
