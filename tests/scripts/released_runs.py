"""Runs whose checkpoints are fixtures. Usage, with a release's jaxgrad: released_runs FOLDER

For each run it writes the starting model, a checkpoint after two of five epochs, and the
training losses of an unbroken run. So it may use only what that release has.
"""

import json
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxgrad as jg

X = np.sin(np.arange(150.0) ** 2).reshape(50, 3)
Y = X[:, 0] * X[:, 1]
IDS = (np.arange(50) * 7 % 11)[:, None]


def mlp():
    return jg.MLP(3, 1, depth=2, width=4, dropout=0.2, activation="tanh", rngs=nnx.Rngs(0))


def flax_layers():
    rngs = nnx.Rngs(0)
    first = nnx.Linear(3, 4, use_bias=False, rngs=rngs)
    middle = nnx.BatchNorm(4, rngs=rngs), nnx.relu, nnx.Dropout(0.2, rngs=rngs)
    return nnx.Sequential(first, *middle, nnx.Linear(4, 1, rngs=rngs))


def embedding():
    lookup = lambda x: x[:, 0].astype(jnp.int32)
    return nnx.Sequential(lookup, nnx.Embed(11, 1, rngs=nnx.Rngs(0)))


def bfloat16():
    return nnx.Linear(3, 1, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))


RUNS = {
    "batch_norm": (mlp, (X, Y), {"validation": (X, Y), "patience": 9, "decay": "cosine"}),
    "windows": (
        lambda: jg.standardized(mlp(), jg.Windows(Y, length=3, horizon=1)),
        (jg.Windows(Y, length=3, horizon=1),),
        {"learning_rate": optax.exponential_decay(1e-3, 10, 0.5), "subset": np.arange(5, 40)},
    ),
    "flax_layers": (
        flax_layers,
        (X, Y),
        {
            "optimizer": optax.adamw(0.01),
            "loss": lambda prediction, target: jnp.log1p((prediction - target) ** 2),
            "sample_weight": 1 + np.arange(50),
        },
    ),
    "large_targets": (
        lambda: jg.standardized(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), X, 2e8 * Y),
        (X, 2e8 * Y),
        {"loss": lambda prediction, target: (prediction - target) ** 2, "learning_rate": 0.01},
    ),
    "embedding": (embedding, (IDS, Y), {}),
    "bfloat16": (bfloat16, (X, Y), {}),
}


def train(name, model, **more):
    _, data, options = RUNS[name]
    return jg.fit(model, *data, epochs=5, batch_size=8, seed=3, **options, **more)


def main(folder):
    losses = {}
    for name, (make, _, _) in RUNS.items():
        jg.save(make(), folder / f"{name}.start.safetensors")
        checkpoint = folder / f"{name}.safetensors"
        train(name, make(), checkpoint=checkpoint, on_epoch=lambda each: each.epoch == 1)
        losses[name] = train(name, make()).train_loss.tolist()
    (folder / "losses.json").write_text(json.dumps(losses) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
