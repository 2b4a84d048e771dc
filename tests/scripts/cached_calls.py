"""Calls in a new process, to see what the disk cache saves. Usage: cached_calls WORK [NAME=VALUE]

It prints, as JSON, the digests of the results, how many programs XLA compiled, and how many modules
were read or checked. The settings stand for edits to a user's script.
"""

import hashlib
import json
import os
import resource
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxgrad as jg
from tests.helpers import compiles, mlp, table

X, Y = table(40)
LABELS = np.arange(40) % 3
EDITS = {"gain": 1.0, "offset": 0.0, "power": 2.0, "rate": 0.1, "x64": 0, "kill": 0, "room": 0}


class Own(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(3, 1, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return EDITS["gain"] * jnp.tanh(self.layer(x + np.full(3, EDITS["offset"], np.float32)))


def module():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(3, 1)

        def forward(self, x):
            x = x.view(len(x), -1) + torch.tensor([EDITS["offset"]] * 3)
            return EDITS["gain"] * self.layer(x).tanh()

    return Net()


def scored_and_trained(model):
    loss = lambda prediction, target: jnp.abs(prediction - target) ** EDITS["power"]
    norms = lambda: jg.grad_norms(model, X, Y, loss=loss).norm
    options = {"epochs": 2, "loss": loss, "optimizer": optax.sgd(EDITS["rate"])}
    return [norms, lambda: jg.fit(model, X, Y, **options).train_loss]


def every_function():
    net, classifier, many, series = mlp(), mlp(3, 3), [mlp(), mlp(seed=1)], np.sin(np.arange(60.0))
    nodes = iter([mlp(seed=seed) for seed in range(6)])
    windows = jg.Windows(series, length=3, horizon=1)
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices()[:2])
    labels = {"loss": "cross_entropy"}
    return [
        lambda: jg.predict(net, X, mesh=mesh),
        lambda: jg.losses(net, windows),
        lambda: jg.grads(net, X, Y)["head.kernel"],
        lambda: jg.grad_kernel(net, X),
        lambda: jg.influence(net, X, Y, on=(X[:2], Y[:2])),
        lambda: jg.expected_grad_norms(classifier, X, **labels),
        lambda: jg.select(net, X, 3, labeled=[0]),
        lambda: jg.select(classifier, X, 3, method="badge", **labels),
        lambda: jg.select(classifier, X, 3, method="margin", **labels),
        lambda: jg.select(net, X, 3, method="bait", loss="mse", sketch=8),
        lambda: jg.fit(net, X, Y, epochs=2, validation=[0, 1], metrics={"m": "mae"}).val_loss,
        lambda: jg.fit_many(many, X, Y, epochs=1, stack=True, validation=[0])[1].val_loss,
        lambda: jg.predict(jg.fit_tree(lambda _: next(nodes), X, Y, max_depth=0, epochs=1), X),
    ]


def main(work, *edits):
    EDITS.update((name, float(value)) for name, value in (each.split("=") for each in edits))
    jax.config.update("jax_enable_x64", bool(EDITS["x64"]))
    jax.config.update("jax_num_cpu_devices", 2)
    if EDITS["kill"]:  # Between the write of a draft and its renaming.
        os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
    if EDITS["room"]:  # A write then fails part of the way, as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(EDITS["room"]),) * 2)
    torch_runs = []
    if work == "module":
        from jaxgrad._torch import check
        from jaxgrad._torch import read as reading

        for owner, name in ((reading, "read"), (check.ModeCheck, "in_torch")):
            plain = getattr(owner, name)
            setattr(owner, name, lambda *args, f=plain: torch_runs.append(1) or f(*args))
    if work == "everything":
        calls = every_function()
    else:
        calls = scored_and_trained({"module": module, "flax": Own}[work]())
    with compiles() as seen:
        results = [hashlib.sha256(np.asarray(call()).tobytes()).hexdigest() for call in calls]
    programs = sum("program" in each["fun_name"] for each in seen)
    slow = [name for name in ("sympy", "torch._dynamo") if name in sys.modules]
    print(
        json.dumps(
            {"results": results, "programs": programs, "read": len(torch_runs), "slow": slow}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
