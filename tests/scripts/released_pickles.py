"""Pickles that are fixtures. Usage: released_pickles FILE, with a release's jaxgrad."""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from flax import nnx
from torch import nn

import jaxgrad as jg

SERIES = 50 + np.sin(np.arange(60.0) ** 2).reshape(30, 2).astype(np.float32)
WINDOWS = jg.Windows(SERIES, length=3, horizon=1)
X, Y = (np.asarray(each).copy() for each in WINDOWS.batch(np.arange(8)))


def use(item):
    if isinstance(item, nn.Module):
        return item(torch.tensor(X)).detach().numpy()
    return jg.predict(item, X)


if __name__ == "__main__":
    like = lambda: nn.Sequential(nn.Flatten(), nn.Linear(6, 2), nn.Unflatten(1, (1, 2)))
    mlp = jg.MLP((3, 2), (1, 2), depth=1, width=2, rngs=nnx.Rngs(0))
    models = {
        "standardized": jg.standardized(mlp, X, Y, skip=[1]),
        "graph": jg.from_torch(nn.Sequential(nn.Conv1d(3, 1, 1), nn.Dropout()), X),
        "module": jg.standardized(like(), WINDOWS, per_window=True),
    }
    models["exported"] = jg.to_torch(models["module"], like=like())
    others = jg.Quantiles([0.1, 0.9]), jg.grad_norms(mlp, X, Y)
    results = {name: use(model) for name, model in models.items()}
    Path(sys.argv[1]).write_bytes(pickle.dumps((models, results, others)))
