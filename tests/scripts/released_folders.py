"""Calls whose folders of checkpoints are fixtures. Usage: released_folders FOLDER

Run it with a release's jaxgrad. Each call is interrupted part of the way, and leaves its folder.
Beside those goes what each call predicts when it is not interrupted.
"""

import contextlib
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxgrad as jg

X = np.sin(np.arange(144.0) ** 2).reshape(48, 3).astype(np.float32)
Y = X[:, 0] * X[:, 1]
OPTIONS = {"epochs": 4, "batch_size": 16, "seed": 3}


def mlp(rngs):
    """A run knows its starting weights to the bit, and the last bits depend on the compiler."""
    model = jg.MLP(3, 1, depth=1, width=4, batch_norm=False, dropout=0.2, rngs=rngs)
    rounded = lambda weight: jnp.asarray(np.round(np.asarray(weight) * 64) / 64)
    nnx.update(model, jax.tree.map(rounded, nnx.state(model, nnx.Param)))
    return model


class Own(nnx.Module):
    """A checkpoint knows a class of the user's only by its trace."""

    def __init__(self, rngs):
        self.body = mlp(rngs)

    def __call__(self, x):
        return self.body(x[:, jnp.array([2, 0, 1])]) + 0.1 * x[:, :1]


def log_loss(prediction, target):
    return jnp.log1p((prediction - target) ** 2)


def sweep(**options):
    """All that can be the user's own is: the class, the loss, the optimizer and a metric."""
    models = [Own(nnx.Rngs(seed)) for seed in range(2)]
    own = {"loss": log_loss, "optimizer": optax.adamw(0.01), "metrics": {"log": log_loss}}
    jg.fit_many(models, X, Y, validation=range(8), **OPTIONS, **own | options)
    return models


def stacked(**options):
    models = [mlp(nnx.Rngs(seed)) for seed in range(3)]
    each = [{"learning_rate": 0.01}, {"subset": range(30)}, {"validation": range(8), "patience": 9}]
    jg.fit_many(models, X, Y, each=each, stack=True, **OPTIONS, **options)
    return models


def tree(**options):
    growth = {"max_depth": 1, "min_points": 8, "learning_rate": 0.03}
    return [jg.fit_tree(mlp, X, Y, **growth, **OPTIONS, **options)]


def stacked_tree(**options):
    return tree(stack=True, **options)


def modules(**options):
    """A checkpoint knows PyTorch's loss by its options and its weights."""
    import torch

    from tests.scripts.released_modules import made

    models = [made("attending")]
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2.0]))
    x, y = np.tile(X, 2), (Y > 0).astype(np.float32)
    jg.fit_many(models, x, y, loss=loss, optimizer=optax.sgd(0.1), **OPTIONS, **options)
    return [lambda rows: models[0](torch.from_numpy(np.tile(rows, 2))).detach()]


CALLS = {call.__name__: call for call in (sweep, stacked, tree, stacked_tree, modules)}


def predictions(models):
    for model in models:
        if isinstance(model, nnx.Module):
            model.eval()
    return [np.ravel(model(X[:8])).tolist() for model in models]


def main(folder):
    expected = {}
    for name, call in CALLS.items():
        last = 1 if "tree" in name else 0  # A tree's root is done, and its children are not.

        def interrupt(epoch, last=last):
            if (epoch.index, epoch.epoch) == (last, 1):
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            call(checkpoint=folder / name, on_epoch=interrupt)
        expected[name] = predictions(call())
    (folder / "predictions.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
