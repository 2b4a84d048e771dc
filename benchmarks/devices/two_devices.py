"""Two CPU devices against one."""

import functools

import jax
import numpy as np
from flax import nnx

import jaxgrad as jg
from benchmarks.common.harness import alternating
from benchmarks.common.report import ratio
from benchmarks.common.results import Measured, Table


def run() -> Table:
    jax.config.update("jax_num_cpu_devices", 2)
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
        np.testing.assert_allclose(job(mesh), job(None), rtol=1e-3, atol=1e-5)
        one, two = alternating(*(functools.partial(job, on) for on in (None, mesh)), rounds=3)
        rows.append([name, Measured([one / two], ratio)])
    return Table(["5 x 64 BatchNorm MLP", "times as fast on two CPU devices"], rows)
