"""Large inputs, and two CPU devices against one. Usage: python -m benchmarks.scale"""

import functools

import jax
import numpy as np
from flax import nnx

import jaxgrad as jg
from benchmarks.harness import Call, Contender, compare, peak_memory, timed
from benchmarks.pages import machine, publish, table


def measured(call: Call) -> str:
    memory, (seconds, _) = peak_memory(lambda: timed(call))
    return f"{seconds:.0f} s" + (
        "" if memory is None else f" and {memory / 2**20:,.0f} MiB at the peak"
    )


def long_series() -> str:
    series = np.random.default_rng(0).random((10_000_000, 5), np.float32)
    model = jg.MLP((256, 5), 5, depth=1, width=16, rngs=nnx.Rngs(0))
    jg.fit(model, jg.Windows(series[:999], length=256, horizon=1), epochs=1)
    cost = measured(lambda: jg.fit(model, jg.Windows(series, length=256, horizon=1), epochs=1))
    return (
        f"A series of 10 million rows x 5 is {series.nbytes / 2**20:.0f} MiB, and its windows of "
        "length 256 would be 48 GiB. Making the `Windows` and training a small network for one "
        f"epoch takes {cost}, compiling included."
    )


def two_devices() -> str:
    x = np.random.default_rng(0).random((262_144, 2), np.float32)
    y, model = np.sin(6 * x[:, 0]), jg.MLP(2, 1, rngs=nnx.Rngs(0))
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu"))

    def fit(size: int, mesh: jax.sharding.Mesh | None) -> np.ndarray:
        options = {"epochs": 1, "batch_size": size, "learning_rate": 0.0, "subset": range(131_072)}
        return jg.fit(nnx.clone(model), x, y, mesh=mesh, **options).train_loss

    jobs = {"`grad_norms`, 262,144 rows": lambda mesh: jg.grad_norms(model, x, y, mesh=mesh).norm}
    jobs |= {f"`fit`, 131,072 rows at batch {n:,}": functools.partial(fit, n) for n in (256, 4096)}
    rows = []
    for name, job in jobs.items():
        both = [Contender(str(on), {"": functools.partial(job, on)}, 1) for on in (None, mesh)]
        rows.append(
            [name, *(f"{row['each']:.2f} s" for row in compare(name, "call", both)["rows"])]
        )
    return table(["5 x 64 BatchNorm MLP", "no mesh", "two CPU devices"], rows)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    publish("windows.md", "long series", f"{long_series()} {machine()}")
    publish("devices.md", "two devices", f"{two_devices()}\n\n{machine()}")
