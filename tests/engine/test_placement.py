import signal
import socket

import jax
import numpy as np
import optax
import pytest

import jaxgrad as jg
from jaxgrad._base.progress import Bar
from jaxgrad._door import prepare
from jaxgrad._gradients.derivatives import Example
from jaxgrad._gradients.kernel import Embedding, Pool
from tests.helpers import (
    assert_close,
    assert_same_model,
    compiles,
    finish,
    last_program,
    mlp,
    slow_except,
    start,
    table,
)
from tests.scripts import two_processes

X, Y = table(203)
WINDOWS = jg.Windows(Y, length=3, horizon=1)


@pytest.fixture
def mesh():
    return jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu"))


@pytest.mark.parametrize(
    "data", [(X, Y), pytest.param((WINDOWS,), marks=pytest.mark.slow)], ids=["arrays", "windows"]
)
@pytest.mark.parametrize("batch_size", slow_except([30], [3, 30]))
def test_training_equals_one_device(mesh, data, batch_size):
    options = {
        "steps": 20,
        "batch_size": batch_size,
        "optimizer": optax.sgd(1e-3),
        "subset": range(59),
    }
    one, four = mlp(dropout=0.2), mlp(dropout=0.2)
    expected = jg.fit(one, *data, **options, validation=(X, Y))
    history = jg.fit(four, *data, **options, validation=(X, Y), mesh=mesh)
    assert_same_model(four, one, atol=1e-5)
    assert_close(history.train_loss, expected.train_loss)
    assert_close(history.val_loss, expected.val_loss)
    assert len(four.head.kernel[...].devices()) == 1


def test_norms_equal_one_device(mesh):
    assert_close(jg.grad_norms(mlp(), X, Y, mesh=mesh).norm, jg.grad_norms(mlp(), X, Y).norm)


@pytest.mark.slow
@pytest.mark.parametrize("data", [(X, Y), (WINDOWS,)], ids=["arrays", "windows"])
def test_scores_equal_one_device(mesh, data):
    model, x = mlp(), data[0]
    for score in (
        lambda **on: jg.predict(model, x, **on),
        lambda **on: jg.losses(model, *data, chunk_size=7, **on),
        lambda **on: jg.grad_norms(model, *data, **on).norm,
        lambda **on: jg.expected_grad_norms(model, x, loss="mse", **on),
        lambda **on: jg.select(model, x, 9, labeled=[1, 2, 3], **on),
        lambda **on: jg.select(model, x, 5, method="badge", loss="binary_cross_entropy", **on),
    ):
        assert_close(score(mesh=mesh), score())


@pytest.fixture
def on_cpu():
    """For tests that compare one device's memory with that of the mesh's, which are CPUs."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.slow
def test_each_device_holds_only_its_share(mesh, on_cpu):
    model = mlp(width=64)
    held = []
    for on in (None, mesh):
        jg.grad_norms(model, X, Y, chunk_size=4096, mesh=on)
        held.append(last_program().run.compiled.memory_analysis().temp_size_in_bytes)
    assert held[1] < 0.3 * held[0]
    assert "all-gather" not in last_program().run.compiled.as_text()

    job = prepare(model, X, mesh=mesh)
    pool = Pool(Embedding(job, Example.jacobian, None, 64), job.rows, Bar(False))
    for factor in jax.tree.leaves([block for _, block in pool.blocks]):
        assert [4 * shard.data.size for shard in factor.addressable_shards] == [factor.size] * 4


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1024, 1023])
def test_a_training_batch_is_shared_out(mesh, batch_size, on_cpu):
    held = []
    for on in (None, mesh):
        jg.fit(mlp(width=64), X, Y, epochs=1, batch_size=batch_size, mesh=on)
        held.append(last_program().compiled.memory_analysis().temp_size_in_bytes)
    assert held[1] < 0.4 * held[0]


@pytest.mark.slow
def test_compile_once_holds(mesh):
    def work(seed, rows, mesh):
        model, (x, y) = mlp(seed=seed), table(rows)
        jg.fit(model, x, y, epochs=1 + seed, batch_size=30, seed=seed, mesh=mesh)
        jg.grad_norms(model, x, y, mesh=mesh)
        jg.select(model, x, 3 + seed, labeled=[5], mesh=mesh)

    work(0, 100, mesh)
    with compiles() as seen:
        work(1, 9001, jax.make_mesh((4,), ("other",), devices=jax.devices("cpu")))
    assert not seen


def start_pair(folder, task):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [start("two_processes", rank, port, folder, task) for rank in range(2)]


@pytest.mark.slow
def test_two_processes_agree_refuse_and_resume(tmp_path):
    survivor, victim = start_pair(tmp_path, "die")
    try:
        finish(victim, -signal.SIGKILL)
    finally:
        survivor.kill()
        survivor.communicate()

    pair = start_pair(tmp_path, "run")
    try:
        (first, first_errors), (second, second_errors) = map(finish, pair)
    finally:
        for process in pair:
            process.kill()
    expected = two_processes.everything(None)
    for rank, output in enumerate((first, second)):
        lines = [line for line in output.splitlines() if line.startswith(("epoch", "refused"))]
        assert lines[:2] == ["epoch 2", "epoch 3"] and len(lines) == 7
        assert "50 of 50 rows" in lines[2] and "51 of 51 rows" in lines[2]
        assert "rows of shape (4,)" in lines[3]
        assert "subset" in lines[5] and "1 members" in lines[6] and "2 members" in lines[6]
        with np.load(tmp_path / f"results{rank}.npz") as results:
            for name, values in expected.items():
                np.testing.assert_allclose(results[name], values, 1e-3, 1e-5, err_msg=name)
    # Processes with secrets of their own would each add other noise.
    np.testing.assert_array_equal(*(np.load(tmp_path / f"private{rank}.npy") for rank in range(2)))
    assert [path.name for path in tmp_path.glob("run*")] == ["run0.safetensors"]
    assert "fit: 100%" in first_errors and "fit:" not in second_errors
