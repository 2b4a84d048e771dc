"""The data sets and the network that the figures on active learning and influence share."""

import numpy as np
from flax import nnx

import jaxgrad as jg
from benchmarks.common.data import data_file

CLASSES = 10
TRAINING = {"steps": 1000, "batch_size": 64, "learning_rate": 0.01, "decay": "cosine"}


def mnist(folder: str) -> tuple[np.ndarray, np.ndarray]:
    values = np.loadtxt(data_file(folder, "mnist-5k.csv.gz"), np.float32, delimiter=",")
    return values[:, :-1] / 255, values[:, -1].astype(np.int64)


def flipped(labels: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """The labels, with this share of them changed to another class at random."""
    rows = rng.choice(len(labels), round(share * len(labels)), replace=False)
    noisy = labels.copy()
    noisy[rows] = (labels[rows] + rng.integers(1, CLASSES, len(rows))) % CLASSES
    return noisy


def network(inputs: int, outputs: int, activation: str, seed: int, dropout: float = 0.0) -> jg.MLP:
    options = {"depth": 2, "width": 64, "batch_norm": False, "activation": activation}
    return jg.MLP(inputs, outputs, **options, dropout=dropout, rngs=nnx.Rngs(seed))
