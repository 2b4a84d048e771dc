"""Loads a forecaster and prints its next forecast, where torch and pandas cannot be imported."""

import sys

sys.modules["torch"] = sys.modules["pandas"] = sys.modules["polars"] = None

import jaxgrad as jg  # noqa: E402
from tests.scripts.format3_files import sales  # noqa: E402

model = jg.load(sys.argv[1])
print(jg.predict(model, jg.Windows.like(model, sales(shops=("south", "new"))).ahead()).tolist())
