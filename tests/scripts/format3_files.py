"""Writes the fixtures of format 3 into a folder."""

import json
import sys
from pathlib import Path

import numpy as np

import jaxgrad as jg
from tests.helpers import mlp


def signals(steps=6):
    """Inputs and targets as (rows, channels, time), with a unit for each channel."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 3, steps)) * [[1], [50], [1e4]] + [[0], [300], [-1e4]]
    return x, rng.normal(size=(20, 2, steps)) * [[0.1], [1e3]] + [[7], [0]]


if __name__ == "__main__":
    folder, (x, y) = Path(sys.argv[1]), signals()
    model = jg.standardized(mlp((3, 6), (2, 6), depth=0), x, y, axis=1)
    jg.save(model, folder / "axis.safetensors")
    (folder / "axis.json").write_text(json.dumps(jg.predict(model, x[:2]).tolist()))
