"""Set-up for the tests and for the examples in docstrings."""

import os

import jax
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg

os.environ["MPLBACKEND"] = "agg"
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def _docstring_examples(request, doctest_namespace):
    """Examples may use a `model`, and 512 points `x` with values `y`."""
    if not isinstance(request.node, pytest.DoctestItem):
        return
    if "import torch" in request.node.dtest.docstring:
        pytest.importorskip("torch")
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    x = np.random.default_rng(0).random((512, 2))
    model = jg.MLP(2, 1, rngs=nnx.Rngs(0))
    names = {"jax": jax, "jnp": jax.numpy, "np": np, "nnx": nnx, "jg": jg}
    doctest_namespace.update(names, model=model, x=x, y=np.sin(6 * x[:, 0]) * x[:, 1])
