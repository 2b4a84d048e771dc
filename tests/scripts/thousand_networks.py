"""Prints the MiB by which memory grows from a call on 256 stacked networks to one on 1,000."""

from flax import nnx

import jaxgrad as jg
from tests.helpers import table
from tests.scripts.memory import peak_bytes

x, y = table(2000, 1024)
models = [nnx.Linear(1024, 1, rngs=nnx.Rngs(seed)) for seed in range(1000)]
peaks = []
for count in (256, 1000):
    each = [{"subset": range(i, i + 64), "seed": i} for i in range(count)]
    options = {"epochs": 1, "batch_size": 16, "validation": range(1990, 2000), "patience": 1}
    jg.fit_many(models[:count], x, y, each=each, stack=True, **options)
    peaks.append(peak_bytes())
print((peaks[-1] - peaks[-2]) / 2**20)
