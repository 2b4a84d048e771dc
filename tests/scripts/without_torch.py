"""Loads a graph and prints its predictions, where torch cannot be imported."""

import sys

sys.modules["torch"] = None

import jaxgrad as jg  # noqa: E402
from tests.files.graphs import TEXT_ROWS  # noqa: E402

print(jg.predict(jg.load(sys.argv[1]), TEXT_ROWS).tolist())
