"""Calls jaxgrad in forked processes, before and after the parent has used JAX."""

import os
import signal

from flax import nnx

import jaxgrad as jg
from tests.helpers import mlp, table


def in_a_fork(call):
    if os.fork() == 0:
        signal.alarm(120)  # A child that hangs prints nothing.
        try:
            call()
            print("ran", flush=True)
        except RuntimeError as error:
            print("refused" if '"spawn"' in str(error) else error, flush=True)
        os._exit(0)
    os.wait()


x, y = table()
in_a_fork(lambda: jg.predict(mlp(), x))
model, rngs = mlp(), nnx.Rngs(0)
in_a_fork(lambda: jg.grad_norms(model, x, y))
in_a_fork(lambda: jg.MLP(5, 5, rngs=rngs))
in_a_fork(lambda: model(x))
in_a_fork(lambda: jg.Windows(y, length=4, horizon=1).batch([0]))
in_a_fork(lambda: jg.Windows(y, length=4, horizon=1).split(0.8))
print(jg.predict(model, x).shape)
