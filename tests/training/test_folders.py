import errno
import itertools
import os
import shutil
import signal

import numpy as np
import pytest

import jaxgrad as jg
from jaxgrad._training import checkpoint as folders
from tests.helpers import assert_same_model, finish, mlp, slow_except, start, table
from tests.scripts.killed_networks import X, Y, assert_same_tree, grow, make, sweep

both_ways = pytest.mark.parametrize("stack", [False, True])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def moments(tmp_path, monkeypatch):
    """Copies of tmp_path / "run", as a kill would leave it just before each rename."""
    copies, real_replace = [], os.replace

    def replace(draft, target):
        if target.parent.name == "run":
            copies.append(shutil.copytree(target.parent, tmp_path / f"moment {len(copies)}"))
        real_replace(draft, target)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr("jaxgrad._engine.placement.Placement.concurrent_runs", 1)
    monkeypatch.setattr("jaxgrad._engine.placement.Placement.workers", 1)
    monkeypatch.setattr(folders, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(folders, "_SECONDS_FOR_EACH_IN_A_STACK", 0)
    return copies


@pytest.mark.slow
def test_calls_that_are_killed_end_as_unbroken_ones(tmp_path):
    for death in ("in the sweep", "in the tree"):
        finish(start("killed_networks", tmp_path, death), -signal.SIGKILL)
    assert finish(start("killed_networks", tmp_path, "never"))[0] == "trained [1]\n"


@pytest.mark.parametrize("stack", slow_except([True], [False, True]))
def test_a_sweep_resumes_from_any_moment_and_repeats_no_saved_epoch(stack, moments, tmp_path):
    models, expected, epochs = sweep(None, stack=stack)
    assert [len(history.seconds) for history in expected] == [4, 3, 2]
    sweep(tmp_path / "run", stack=stack)
    assert len(moments) == 1 + len(epochs)
    for count, folder in enumerate([*moments, tmp_path / "run"], start=-1):
        resumed, histories, repeated = sweep(folder, stack=stack)
        assert sorted(repeated) == sorted(epochs[max(count, 0) :])
        for i, history in enumerate(histories):
            assert_same_model(resumed[i], models[i])
            np.testing.assert_array_equal(history.train_loss, expected[i].train_loss)
            np.testing.assert_array_equal(history.val_loss, expected[i].val_loss)
            np.testing.assert_equal(history.metrics, expected[i].metrics)
        assert len(os.listdir(folder)) == 4


@pytest.mark.parametrize("stack", slow_except([False], [False, True]))
def test_a_tree_resumes_from_any_moment(stack, moments, tmp_path):
    expected = grow(None, stack=stack)
    assert len(expected.nodes) == 3
    assert_same_tree(grow(tmp_path / "run", stack=stack), expected)
    for folder in moments:
        assert_same_tree(grow(folder, stack=stack), expected)
    assert len(moments) >= 4


@both_ways
def test_after_ctrl_c_the_same_models_go_on(stack, tmp_path):
    def interrupt(e):
        if (e.index, e.epoch) == (1, 1):
            raise KeyboardInterrupt

    expected, models = ([make(seed) for seed in range(3)] for _ in range(2))
    options = {"epochs": 4, "stack": stack, "batch_size": 32}
    jg.fit_many(expected, X, Y, **options)
    with pytest.raises(KeyboardInterrupt):
        jg.fit_many(models, X, Y, checkpoint=tmp_path, on_epoch=interrupt, **options)
    assert_same_model(jg.load(tmp_path / "network-1.safetensors"), models[1])
    for _ in range(2):
        jg.fit_many(models, X, Y, checkpoint=tmp_path, **options)
        for model, unbroken in zip(models, expected, strict=True):
            assert_same_model(model, unbroken)


@pytest.mark.parametrize(
    ("stack", "writes"), slow_except([(False, 2)], itertools.product([False, True], [0, 1, 2, 5]))
)
def test_after_a_full_disk_the_same_models_go_on(stack, writes, moments, tmp_path, monkeypatch):
    def fsync(descriptor):
        if next(count) >= writes:
            raise OSError(errno.ENOSPC, "No space left on device")

    expected, models = ([make(seed) for seed in range(2)] for _ in range(2))
    options = {"epochs": 3, "stack": stack, "batch_size": 32, "on_epoch": lambda epoch: None}
    histories, count = jg.fit_many(expected, X, Y, **options), itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        for _ in range(2):
            with pytest.raises(OSError, match="No space"):
                jg.fit_many(models, X, Y, checkpoint=tmp_path, **options)
    for i, history in enumerate(jg.fit_many(models, X, Y, checkpoint=tmp_path, **options)):
        np.testing.assert_array_equal(history.train_loss, histories[i].train_loss)
        assert_same_model(models[i], expected[i])
        assert_same_model(jg.load(tmp_path / f"network-{i}.safetensors"), expected[i])


def test_a_folder_that_looks_empty_is_taken(tmp_path):
    (tmp_path / ".DS_Store").write_text("Finder's.")
    (tmp_path / "Thumbs.db").touch()
    (tmp_path / ".ipynb_checkpoints").mkdir()
    jg.fit_many([model := make(0)], X, Y, epochs=1, batch_size=32, checkpoint=tmp_path)
    assert_same_model(jg.load(tmp_path / "network-0.safetensors"), model)
    assert (tmp_path / ".DS_Store").read_text() == "Finder's."


@pytest.mark.parametrize("has_file", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"models": [make(0)], "each": None}, r"number of networks \(2, not 1\)"),
        ({"models": [make(0), make(5)]}, "network 1 was a run with other starting weights"),
        ({"models": [make(0), make(1, width=3)]}, "network 1 was a run of another model"),
        ({"each": [{}, {"seed": 1}]}, r"network 1 was a run with other seed \(0, not 1\)"),
        ({"each": [{}, {"subset": range(50)}]}, "network 1 was a run with other data"),
        ({"stack": True}, r"its stack \(False, not True\)"),
    ],
)
def test_the_folder_of_another_call_is_refused_and_left_whole(change, message, has_file, tmp_path):
    def call(**options):
        given = {"models": [make(0), make(1)], "epochs": 1, "batch_size": 32} | options
        jg.fit_many(x=X, y=Y, checkpoint=tmp_path, **given)

    call()
    for index in range(2 - has_file):
        (tmp_path / f"network-{index}.safetensors").unlink()
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"written by another call, .*{message}"):
        call(**change)
    assert contents(tmp_path) == before


def test_the_folder_of_another_tree_is_refused_and_left_whole(tmp_path):
    grow(tmp_path)
    before = contents(tmp_path)
    for call, message in (
        (lambda: grow(tmp_path, max_depth=2), r"max_depth \(1, not 2\)"),
        (lambda: grow(tmp_path, y=-Y), r"its data\."),
        (lambda: grow(tmp_path, learning_rate=0.5), "other learning_rate"),
        (lambda: sweep(tmp_path), r"function \('fit_tree', not 'fit_many'\)"),
    ):
        with pytest.raises(ValueError, match=f"written by another call, .*{message}"):
            call()
    assert contents(tmp_path) == before


def test_other_files_are_refused_and_left_whole(tmp_path):
    (tmp_path / "notes").write_text("Mine.")
    with pytest.raises(ValueError, match=r"is no checkpoint .* holds 'notes'"):
        sweep(tmp_path)
    with pytest.raises(ValueError, match="must be a folder's path"):
        sweep(tmp_path / "notes")
    jg.save(make(0), tmp_path / "call.safetensors")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="is no checkpoint"):
        grow(tmp_path)
    assert contents(tmp_path) == before


def test_a_second_call_on_the_same_folder_is_refused(tmp_path):
    def again(epoch):
        grow(tmp_path)

    with pytest.raises(ValueError, match="Another run is writing"):
        grow(tmp_path, on_epoch=again)


def test_loading_the_record_of_a_call_points_to_the_networks(tmp_path):
    jg.fit_many([mlp()], *table(), epochs=1, checkpoint=tmp_path)
    with pytest.raises(ValueError, match=r"such as network-0\.safetensors"):
        jg.load(tmp_path / "call.safetensors")
