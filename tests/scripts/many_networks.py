"""Prints the MiB by which memory grows over 250 networks."""

import optax

import jaxgrad as jg
from tests.helpers import mlp, table
from tests.scripts.memory import peak_bytes

x, y = table(2000)
for i in range(270):
    if i == 20:
        before = peak_bytes()
    model, rows = mlp(seed=i, width=64), slice(2000 - 7 * i)
    loss = lambda prediction, target: (prediction - target) ** 2
    jg.fit(model, x[rows], y[rows], epochs=1, optimizer=optax.adamw(1e-3), loss=loss, seed=i)
    jg.grad_norms(model, x[rows], y[rows])
print((peak_bytes() - before) / 2**20)
