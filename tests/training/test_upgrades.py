"""Checkpoints that a release wrote resume here, and end as that release's unbroken run did."""

import json
import shutil
import warnings

import jax
import numpy as np
import optax
import pytest

import jaxgrad as jg
from jaxgrad._base import naming
from jaxgrad._training import identity
from tests.helpers import ROOT, assert_same_model, mlp, slow_except, table
from tests.scripts.released_folders import CALLS, predictions
from tests.scripts.released_runs import RUNS, flax_layers, train

FOLDER = ROOT / "tests" / "fixtures" / "format1" / "runs"
FOLDERS = ROOT / "tests" / "fixtures" / "format2" / "folders"
X, Y = table()


# "earlier" is from a commit whose BatchNorm traced differently under the same version number.
@pytest.mark.parametrize("file", slow_except(["batch_norm"], [*RUNS, "batch_norm.earlier"]))
def test_a_released_checkpoint_resumes(file, tmp_path):
    name, epochs = file.removesuffix(".earlier"), []
    path = shutil.copy(FOLDER / f"{file}.safetensors", tmp_path)
    model = jg.load(FOLDER / f"{name}.start.safetensors", like=RUNS[name][0]())
    with warnings.catch_warnings():
        if name != "batch_norm":  # The others have something of the user's, known only by a trace.
            warnings.filterwarnings("ignore", ".*written with other versions")
        history = train(name, model, checkpoint=path, on_epoch=lambda e: epochs.append(e.epoch))
    assert epochs == [2, 3, 4]
    expected = json.loads((FOLDER / "losses.json").read_text())[name]
    if name == "bfloat16":  # The release rounded most of its steps away.
        assert history.train_loss[-1] < expected[-1] < history.train_loss[1]
    else:
        np.testing.assert_allclose(history.train_loss, expected, rtol=1e-4)


@pytest.mark.parametrize("name", slow_except(["stacked"], CALLS))
def test_a_released_folder_resumes(name, tmp_path):
    """A warning here means that jaxgrad now traces differently: raise `TRACE_VERSION`."""
    if name == "modules":
        pytest.importorskip("torch")
    path, epochs = shutil.copytree(FOLDERS / name, tmp_path / name), []
    with warnings.catch_warnings():
        if jax.__version__ != "0.10.1" or name == "modules":
            warnings.filterwarnings("ignore", ".*written with other versions")
        models = CALLS[name](checkpoint=path, on_epoch=lambda e: epochs.append((e.index, e.epoch)))
    assert epochs and (0, 0) not in epochs
    expected = json.loads((FOLDERS / "predictions.json").read_text())[name]
    np.testing.assert_allclose(predictions(models), expected, rtol=2e-3, atol=1e-5)


def test_a_runs_identity_holds_nothing_of_the_source(tmp_path):
    path = tmp_path / "run"
    jg.fit(flax_layers(), X, Y, epochs=1, optimizer=optax.sgd(0.1), checkpoint=path)
    assert naming.source_digest().encode() not in path.read_bytes()


def test_after_an_upgrade_other_functions_are_warned_of(tmp_path, monkeypatch):
    options = {"epochs": 3, "checkpoint": tmp_path / "run", "on_epoch": lambda epoch: True}
    jg.fit(flax_layers(), X, Y, optimizer=optax.sgd(0.1), **options)
    monkeypatch.setattr(identity, "TRACE_VERSION", "a later one")
    assert len(jg.fit(flax_layers(), X, Y, optimizer=optax.sgd(0.1), **options).seconds) == 2
    monkeypatch.setattr(identity, "_version", lambda package: "a later version")
    with pytest.warns(UserWarning, match="the optimizer of this call cannot be shown"):
        assert len(jg.fit(flax_layers(), X, Y, optimizer=optax.sgd(0.2), **options).seconds) == 3


def test_a_setting_that_changes_dropout_is_refused(tmp_path):
    options = {"epochs": 2, "checkpoint": tmp_path / "run"}
    first, second, expected = (mlp(dropout=0.5) for _ in range(3))
    jg.fit(first, X, Y, on_epoch=lambda epoch: True, **options)
    with jax.threefry_partitionable(False), pytest.raises(ValueError, match="jax_threefry_part"):
        jg.fit(second, X, Y, **options)
    jg.fit(second, X, Y, **options)
    jg.fit(expected, X, Y, epochs=2)
    assert_same_model(second, expected)
