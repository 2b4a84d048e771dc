"""An epoch over a series whose windows would not fit in memory."""

import numpy as np
from flax import nnx

import jaxgrad as jg
from benchmarks.common.harness import Call, peak_memory, timed


def measured(call: Call) -> str:
    memory, (seconds, _) = peak_memory(lambda: timed(call))
    return f"{seconds:.0f} s" + (
        "" if memory is None else f" and {memory / 2**20:,.0f} MiB at the peak"
    )


def run() -> str:
    series = np.random.default_rng(0).random((10_000_000, 5), np.float32)
    model = jg.MLP((256, 5), 5, depth=1, width=16, rngs=nnx.Rngs(0))
    jg.fit(model, jg.Windows(series[:999], length=256, horizon=1), epochs=1)
    cost = measured(lambda: jg.fit(model, jg.Windows(series, length=256, horizon=1), epochs=1))
    return (
        f"A series of 10 million rows x 5 is {series.nbytes / 2**20:.0f} MiB, and its windows of "
        "length 256 would be 48 GiB. Making the `Windows` and training a small network for one "
        f"epoch takes {cost}, compiling included."
    )
