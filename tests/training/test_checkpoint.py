import errno
import os
import signal

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from tests.helpers import assert_same_model, finish, mlp, start, table

X, Y = table(101)


def own(dropout):
    return nnx.Sequential(mlp(dropout=dropout))


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    finish(start("killed_run", whole, "never"))
    for death in ("after an epoch", "in a write"):
        finish(start("killed_run", broken, death), -signal.SIGKILL)
    assert finish(start("killed_run", broken, "never"))[0] == "[3, 4, 5]\n"
    a, b = (folder / "final.safetensors" for folder in (whole, broken))
    assert_same_model(jg.load(a), jg.load(b))
    assert jg.load_metadata(a) == jg.load_metadata(b)


@pytest.mark.parametrize(
    "data", [(X, Y), pytest.param((jg.Windows(Y, length=3, horizon=1),), marks=pytest.mark.slow)]
)
def test_the_same_model_object_resumes_and_a_finished_run_stays(data, tmp_path):
    expected, model, options = mlp(), mlp(), {"epochs": 5, "decay": "cosine"}
    unbroken = jg.fit(expected, *data, **options)
    options["checkpoint"] = tmp_path / "run"
    jg.fit(model, *data, **options, on_epoch=lambda e: e.epoch == 1)
    assert_same_model(jg.load(tmp_path / "run"), model)
    for each in (model, model, mlp()):
        history = jg.fit(each, *data, **options)
        assert_same_model(each, expected)
        np.testing.assert_array_equal(history.train_loss, unbroken.train_loss)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"y": np.where(np.arange(101) == 57, 0, Y)}, "other data"),
        ({}, {"subset": np.arange(100)}, "other data"),
        ({}, {"model": mlp(seed=1)}, "other starting weights"),
        ({}, {"model": mlp(activation="tanh")}, "another model"),
        pytest.param(
            {"model": own(0.1)}, {"model": own(0.5)}, "another model", marks=pytest.mark.slow
        ),
        ({}, {"epochs": 3}, r"other epochs \(2, not 3\)"),
        ({}, {"seed": 1}, "other seed"),
        ({}, {"learning_rate": 0.1}, "other learning_rate"),
        ({}, {"validation": (X, Y)}, "other validation"),
        ({"learning_rate": lambda t: 0.1}, {"learning_rate": lambda t: 0.2}, "learning_rate"),
        ({"optimizer": optax.sgd(0.1)}, {"optimizer": optax.sgd(0.2)}, "another optimizer"),
        pytest.param(
            {"loss": lambda p, t: p * t},
            {"loss": lambda p, t: p + t},
            "another loss",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_kept(first, second, message, tmp_path):
    base = {"x": X, "y": Y, "epochs": 2, "checkpoint": tmp_path / "run"}
    jg.fit(**{"model": mlp()} | base | first)
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(ValueError, match=f"run' was written by .*{message}"):
        jg.fit(**{"model": mlp()} | base | second)
    assert (tmp_path / "run").read_bytes() == before


@pytest.mark.parametrize("after_rename", [False, True])
def test_ctrl_c_in_a_write_does_not_block_the_resume(after_rename, tmp_path, monkeypatch):
    def replace(*paths):
        calls.append(paths)
        if len(calls) != 3 or after_rename:
            os.rename(*paths)
        if len(calls) == 3:
            raise KeyboardInterrupt

    calls, expected, model = [], mlp(), mlp()
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        jg.fit(model, X, Y, epochs=5, checkpoint=tmp_path / "run")
    jg.fit(model, X, Y, epochs=5, checkpoint=tmp_path / "run")
    jg.fit(expected, X, Y, epochs=5)
    assert_same_model(model, expected)


def test_other_files_are_not_overwritten(tmp_path):
    jg.save(mlp(), tmp_path / "model")
    (tmp_path / "notes").write_text("Not a checkpoint at all.")
    for name, message in (("model", "not by fit"), ("notes", "not a jaxgrad file")):
        with pytest.raises(ValueError, match=message):
            jg.fit(mlp(), X, Y, epochs=1, checkpoint=tmp_path / name)


def test_a_second_run_on_the_same_path_is_refused(tmp_path):
    path, other, refusals = tmp_path / "run", mlp(seed=1), []
    (tmp_path / "link").symlink_to(path)

    def on_epoch(epoch):
        before = path.read_bytes()
        path.unlink()  # As when both start together, before either has written.
        for name in (path, tmp_path / "link"):
            with pytest.raises(ValueError, match="Another run is writing") as refusal:
                jg.fit(other, X, Y, epochs=1, checkpoint=name)
            refusals.append(refusal)
        path.write_bytes(before)

    jg.fit(model := mlp(), X, Y, epochs=1, checkpoint=path, on_epoch=on_epoch)
    assert len(refusals) == 2 and sorted(os.listdir(tmp_path)) == ["link", "run"]
    assert_same_model(other, mlp(seed=1))
    assert_same_model(jg.load(path), model)


def test_a_file_system_without_locks_is_warned_of(tmp_path, monkeypatch):
    def flock(descriptor, operation):
        raise OSError(errno.ENOSYS, "No locks here")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    with pytest.warns(UserWarning, match=r"cannot lock .*run' \(No locks here\)"):
        jg.fit(model := mlp(), X, Y, epochs=1, checkpoint=tmp_path / "run")
    assert os.listdir(tmp_path) == ["run"]
    assert_same_model(jg.load(tmp_path / "run"), model)


@pytest.mark.slow
def test_a_forked_worker_does_not_keep_a_killed_runs_lock(tmp_path):
    holder = start("lock_holder", tmp_path / "run")
    try:
        assert holder.stdout.readline() == "locked\n"
        with pytest.raises(ValueError, match="Another run is writing"):
            jg.fit(mlp(), X, Y, epochs=1, checkpoint=tmp_path / "run")
        holder.kill()
        holder.wait()
        assert len(jg.fit(mlp(), X, Y, epochs=1, checkpoint=tmp_path / "run").seconds) == 1
    finally:
        holder.kill()
        (tmp_path / "run.done").touch()
        holder.communicate()


class Drifting(nnx.Module):
    """Its one weight rises by 1 at each step of `DRIFT`, whose loss is infinite from 6 on."""

    def __init__(self):
        self.w = nnx.Param(jnp.zeros(1))

    def __call__(self, x):
        return x * self.w[...]


DRIFT = {
    "x": [[1.0]],
    "y": [0.0],
    "loss": lambda p, t: jnp.where(t > 0, (p - t) ** 2, jnp.where(p > 5.5, jnp.inf, -p)),
    "optimizer": optax.sgd(1.0),
    "validation": ([[1.0]], [2.0]),
    "batch_size": 1,
}


def test_with_patience_every_ending_keeps_the_best_epoch(tmp_path):
    def interrupt(epoch):
        if epoch.epoch == 3:
            raise KeyboardInterrupt

    model, options = (
        Drifting(),
        DRIFT | {"epochs": 99, "patience": 50, "checkpoint": tmp_path / "a"},
    )
    with pytest.raises(KeyboardInterrupt):
        jg.fit(model, on_epoch=interrupt, **options)
    assert model.w[0] == 2
    with pytest.raises(FloatingPointError, match=r"in epoch 6.*epoch 1, the best"):
        jg.fit(model, **options)
    assert model.w[0] == jg.load(tmp_path / "a", like=model, best=True).w[0] == 2
    assert jg.load(tmp_path / "a", like=model).w[0] == 6


def test_without_patience_the_checkpoint_still_holds_the_best_epoch(tmp_path):
    jg.fit(model := Drifting(), epochs=5, checkpoint=tmp_path / "run", **DRIFT)
    assert (model.w[0], jg.load(tmp_path / "run", like=model, best=True).w[0]) == (5, 2)
