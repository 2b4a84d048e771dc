"""Small models, data, and the plain autodiff that the library is compared with."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._engine.programs import PROGRAMS

ROOT = Path(__file__).parents[1]


def slow_except(quick, cases):
    """A table for `parametrize`, whose long tail only `make test-all` runs."""
    cases = list(cases)
    assert all(case in cases for case in quick), "A quick case is not in the table."
    return [
        pytest.param(
            *(case if type(case) is tuple else [case]),
            marks=() if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]


def mlp(inputs=3, outputs=1, seed=0, **options):
    return jg.MLP(inputs, outputs, **{"depth": 2, "width": 8} | options, rngs=nnx.Rngs(seed))


def table(rows=64, columns=3, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, columns)).astype(np.float32)
    return x, np.sin(x[:, 0]) + x[:, -1] ** 2


def arrays(model):
    """Every array of a model by path, random keys as their bits."""
    found = {}
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        value = variable[...]
        value = jax.random.key_data(value) if isinstance(variable, nnx.RngKey) else value
        found[".".join(map(str, path))] = np.array(value)
    return found


def assert_same_model(a, b, atol=0.0):
    a, b = arrays(a), arrays(b)
    assert a.keys() == b.keys()
    for path in a:
        np.testing.assert_allclose(a[path], b[path], rtol=0, atol=atol, err_msg=path)


def assert_close(actual, expected, rtol=1e-4):
    """Relative, but for entries that are tiny beside the largest."""
    expected = np.asarray(expected, np.float64)
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(actual, expected, rtol, atol=0.02 * rtol * np.abs(expected).max())


def _by_path(state):
    flat = nnx.to_flat_state(state)
    return {".".join(map(str, path)): np.asarray(v[...], np.float64) for path, v in flat}


def _pure(model):
    model = nnx.clone(model)
    model.eval()
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)
    return params, lambda p, row: nnx.merge(graphdef, p, rest, copy=True)(row[None]).reshape(-1)


def plain_grads(model, x, y, loss=lambda p, t: jnp.mean((p - t.reshape(-1)) ** 2)):
    """Losses, and gradients by path, from `vmap(grad)`."""
    params, forward = _pure(model)
    one = jax.value_and_grad(lambda p, row, target: loss(forward(p, row), target))
    values, gradients = jax.jit(jax.vmap(one, (None, 0, 0)))(params, x, y)
    return np.asarray(values), _by_path(gradients)


def plain_jacobians(model, x, prefix=""):
    """Each row's Jacobian, flat."""
    params, forward = _pure(model)
    jacobians = _by_path(jax.jit(jax.vmap(jax.jacrev(forward), (None, 0)))(params, x))
    return flat({path: v for path, v in jacobians.items() if path.startswith(prefix)})


def flat(by_path):
    return np.concatenate([v.reshape(len(v), -1) for v in by_path.values()], axis=1)


@contextlib.contextmanager
def compiles():
    """Yields a list that gains an entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def last_program():
    """Of the work itself. A probe may be compiled beside it."""
    return next(slot.value for key, slot in reversed(PROGRAMS._slots.items()) if key[0] != "probe")


def start(script, *args):
    """Starts one of tests/scripts in a process of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", f"tests.scripts.{script}", *map(str, args)],
        cwd=ROOT,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, returncode=0):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == returncode, errors
    return output, errors
