"""Checkpoints that a release wrote resume here, and end as that release's unbroken run did."""

import json
import shutil
import warnings

import jax
import numpy as np
import optax
import pytest

import jaxgrad as jg
from jaxgrad._training import identity
from tests.helpers import ROOT, assert_same_model, mlp, table
from tests.scripts.released_runs import RUNS, flax_layers, train

FOLDER = ROOT / "tests" / "fixtures" / "format1" / "runs"
X, Y = table()


# "earlier" is from a commit whose BatchNorm traced differently under the same version number.
@pytest.mark.parametrize("file", [*RUNS, "batch_norm.earlier"])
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


def test_after_an_upgrade_other_functions_are_warned_of(tmp_path, monkeypatch):
    options = {"epochs": 3, "checkpoint": tmp_path / "run", "on_epoch": lambda epoch: True}
    jg.fit(flax_layers(), X, Y, optimizer=optax.sgd(0.1), **options)
    monkeypatch.setattr(identity, "source_digest", lambda: "a later commit")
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
