"""Prints the memory that windowing and training add, as a multiple of the series' size."""

import numpy as np

import jaxgrad as jg
from tests.helpers import mlp
from tests.scripts.memory import peak_bytes

model = mlp((256, 5), 5, depth=0)
jg.fit(model, jg.Windows(np.ones((999, 5)), length=256, horizon=1), epochs=1)
series = np.ones((10_000_000, 5), np.float32)
before = peak_bytes()
windows = jg.Windows(series, length=256, horizon=1)
jg.fit(model, windows, epochs=1, subset=np.arange(0, len(windows), 100))
print((peak_bytes() - before) / series.nbytes)
