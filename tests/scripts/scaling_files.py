"""Writes the fixture of a model that is scaled for each window into a folder."""

import json
import sys
from pathlib import Path

import jaxgrad as jg
from tests.helpers import mlp
from tests.scaling.forecasts import shops, windows_of


def forecaster():
    windows = windows_of(shops(), ["price", "sales"], future=["weekday"], static=["size"])
    inner = mlp(windows.input_shape, (*windows.target_shape, 2), depth=0)
    return jg.standardized(inner, windows, per_window=True, skip="weekday"), windows


if __name__ == "__main__":
    folder, (model, windows) = Path(sys.argv[1]), forecaster()
    jg.save(model, folder / "per_window.safetensors")
    predictions = jg.predict(model, windows, subset=[0, 59])
    (folder / "per_window.json").write_text(json.dumps(predictions.tolist()))
