"""Runs of PyTorch modules whose checkpoints are fixtures. Usage: released_modules FOLDER

Run it with a release's jaxgrad. For each module it writes a checkpoint and a folder of `fit_many`
after two of five epochs, and the training losses of an unbroken run.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import jaxgrad as jg

X = np.sin(np.arange(240.0) ** 2).reshape(40, 6).astype(np.float32)
Y = X[:, 0] * X[:, 1]


class Attending(nn.Module):
    """Its dropout comes after slices, sizes and constants, each of which is a node."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(2, 1, 2, dropout=0.2, batch_first=True)
        self.norm, self.drop, self.head = nn.BatchNorm1d(2), nn.Dropout(0.3), nn.Linear(2, 1)
        self.places = torch.arange(6.0).view(3, 2) / 6

    def forward(self, x):
        h = self.encoder(x.view(len(x), 3, 2) + self.places)[:, 0] * torch.tensor([1.0, 2.0])
        return self.head(self.drop(self.norm(h)))


class Halving(nn.Module):
    """torch.export wrote the open ends of its slices in another way than a recording does."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 1)

    def forward(self, x):
        if self.training:
            x = x + 0.1 * torch.cat([x[len(x) // 2 :], x[: len(x) // 2]])
        return self.head(functional.dropout(x, 0.2, self.training))


MODULES = {"attending": Attending, "halving": Halving}
OPTIONS = {"epochs": 5, "batch_size": 8, "seed": 3, "learning_rate": 0.01}


def made(name):
    """Its weights do not depend on torch's generator."""
    net = MODULES[name]()
    for parameter in net.parameters():
        values = np.cos(np.arange(parameter.numel()) + parameter.ndim).astype(np.float32)
        parameter.data = torch.from_numpy(values).view(parameter.shape)
    return net


def interrupt(epoch):
    if epoch.epoch == 1:
        raise KeyboardInterrupt


def main(folder):
    losses = {}
    for name in MODULES:
        file = folder / f"{name}.safetensors"
        jg.fit(made(name), X, Y, **OPTIONS, checkpoint=file, on_epoch=lambda e: e.epoch == 1)
        losses[name] = jg.fit(made(name), X, Y, **OPTIONS).train_loss.tolist()
        try:
            nets = [made(name) for _ in range(2)]
            jg.fit_many(nets, X, Y, **OPTIONS, checkpoint=folder / name, on_epoch=interrupt)
        except KeyboardInterrupt:
            (folder / name / "network-1.safetensors").unlink(missing_ok=True)  # As after a kill.
    (folder / "losses.json").write_text(json.dumps(losses) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
