"""Set-up for the tests and for the examples in docstrings."""

import collections
import dataclasses
import gc
import importlib.util
import os
import tempfile

import jax
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._data import resident
from jaxgrad._engine import placement, programs

# Most of the suite's time is compiling, and most of that is LLVM optimising code that then runs
# once. Each option has its quick value and XLA's default.
QUICK_COMPILE = {"xla_backend_optimization_level": (0, 3)}
if jax.__version__.startswith("0.10."):  # Later versions abort on a flag that they have retired.
    QUICK_COMPILE["xla_cpu_use_fusion_emitters"] = (False, True)

OPTIMIZED_PROGRAMS = collections.OrderedDict()

# The tests also run without torch, and looking for examples in these modules would import it.
NEED_TORCH = ["jaxgrad/_torch/*", "jaxgrad/_scaling/in_torch.py", "tests/pytorch/zoo.py"]
collect_ignore_glob = [] if importlib.util.find_spec("torch") else NEED_TORCH


def pytest_addoption(parser):
    parser.addoption(
        "--optimized", action="store_true", help="Compile every program as it is for users."
    )
    parser.addoption(
        "--as-accelerator", action="store_true", help="Run the code for a GPU on the CPU."
    )


def pytest_configure(config):
    """The environment carries the settings to the scripts that tests start."""
    os.environ["MPLBACKEND"] = "agg"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
    for library in ("OMP", "OPENBLAS", "MKL"):  # Their idle threads spin on other workers' cores.
        os.environ.setdefault(f"{library}_NUM_THREADS", "1")
    if not config.getoption("optimized"):
        flags = [f"--{name}={str(quick).lower()}" for name, (quick, _) in QUICK_COMPILE.items()]
        os.environ["XLA_FLAGS"] = " ".join([*flags, "--xla_cpu_parallel_codegen_split_count=1"])
    if config.getoption("as_accelerator"):
        resident.HOST_PLATFORMS = set()
    jax.config.update("jax_traceback_in_locations_limit", 0)  # They slow every lowering down.
    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
    if not hasattr(config, "workerinput"):  # The workers share one cache, which is not the user's.
        folder = tempfile.TemporaryDirectory(prefix="jaxgrad-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["JAXGRAD_CACHE_DIR"] = folder.name
    jax.config.update("jax_num_cpu_devices", 4)
    programs.PROGRAMS.capacity = 512  # Tests far apart use the same small models.
    # The oracles are plain JAX, which on a GPU would multiply in TF32. The library asks for full
    # float32 by itself, and one test removes this setting to see that it does.
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_collection_finish():
    # Tracing makes many short-lived objects, and each full collection would walk every library.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def own_programs(monkeypatch):
    """The test starts with no compiled program, and leaves none behind."""
    monkeypatch.setattr(programs.PROGRAMS, "_slots", collections.OrderedDict())
    monkeypatch.setenv("JAXGRAD_CACHE_DIR", "")


@pytest.fixture
def optimized(monkeypatch):
    """The library's programs are compiled as they are for users, even in a quick run."""
    monkeypatch.setattr(programs.PROGRAMS, "_slots", OPTIMIZED_PROGRAMS)
    monkeypatch.setenv("JAXGRAD_CACHE_DIR", os.environ["JAXGRAD_CACHE_DIR"] + "/optimized")
    defaults = {name: default for name, (_, default) in QUICK_COMPILE.items()}
    monkeypatch.setattr(programs, "_CPU_OPTIONS", programs._CPU_OPTIONS | defaults)


@pytest.fixture
def accelerator(monkeypatch):
    """Takes the default device for an accelerator, with blocks small enough to need many."""
    small = dataclasses.replace(
        placement.ACCELERATOR, chunk_rows=64, block_rows=64, training_rows=512
    )
    monkeypatch.setattr(resident, "HOST_PLATFORMS", set())
    monkeypatch.setattr(placement, "ACCELERATOR", small)


@pytest.fixture(params=["host", "accelerator"])
def host_or_accelerator(request, monkeypatch):
    """Runs a test both ways, whatever the default device is."""
    if request.param == "accelerator":
        request.getfixturevalue("accelerator")
    else:
        monkeypatch.setattr(resident, "HOST_PLATFORMS", {jax.default_backend()})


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
