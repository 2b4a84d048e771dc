"""Prints the MiB by which memory grows over 250 networks."""

import optax

import jaxgrad as jg
from tests.helpers import mlp, table
from tests.scripts.memory import peak_bytes

x, y = table(400)
for i in range(270):
    if i == 20:
        before = peak_bytes()
    model, rows = mlp(seed=i, depth=1, width=1024), slice(400 - i)
    loss = lambda prediction, target: (prediction - target) ** 2
    jg.fit(model, x[rows], y[rows], epochs=1, optimizer=optax.adamw(1e-3), loss=loss, seed=i)
    jg.grad_norms(model, x[rows], y[rows])
print((peak_bytes() - before) / 2**20)
