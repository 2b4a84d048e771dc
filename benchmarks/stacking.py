"""When `stack=True` pays on this machine. Usage: python -m benchmarks.stacking [--small]

With --small it runs one case, and publishes nothing.
"""

import functools
import itertools
import sys

import numpy as np
from flax import nnx

import jaxgrad as jg
from benchmarks.harness import timed
from benchmarks.pages import machine, publish, table

COUNTS, WIDTHS, BATCHES = (4, 64), (8, 32, 128), (32, 256)
_PER_EPOCH = 16
_SECONDS = 1.0
"""About how long one call should take."""


def case(count: int, width: int, batch: int) -> str:
    """The microseconds of a network's step, without and with a stack."""
    x = np.random.default_rng(0).random((_PER_EPOCH * batch, 2), np.float32)
    models = [jg.MLP(2, 1, depth=2, width=width, rngs=nnx.Rngs(seed)) for seed in range(count)]
    each = [{"seed": seed} for seed in range(count)]
    fit = functools.partial(
        jg.fit_many, models, x, np.sin(6 * x[:, 0]), each=each, batch_size=batch
    )
    guess = 4e-6 + batch * width * (4e-9 + 3e-11 * width)
    epochs = max(round(_SECONDS / (guess * count * _PER_EPOCH)), 1)

    def step(stack: bool) -> float:
        fit(stack=stack, epochs=1)  # Compiles.
        seconds = min(timed(lambda: fit(stack=stack, epochs=epochs))[0] for _ in range(2))
        return 1e6 * seconds / (count * epochs * _PER_EPOCH)

    alone, stacked = step(False), step(True)
    return f"{alone:.3g} to {stacked:.3g} µs ({alone / stacked:.1f}x)"


def main(arguments: list[str]) -> None:
    if "--small" in arguments:
        print(case(COUNTS[0], WIDTHS[0], BATCHES[0]))
        return
    rows = [
        [f"2 x {width}", batch, *(case(count, width, batch) for count in COUNTS)]
        for width, batch in itertools.product(WIDTHS, BATCHES)
    ]
    text = table(["network", "batch", *(f"{count} networks" for count in COUNTS)], rows)
    publish("many-networks.md", "stacking", f"{text}\n\n{machine()}")


if __name__ == "__main__":
    main(sys.argv[1:])
