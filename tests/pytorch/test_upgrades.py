"""Checkpoints of modules that torch.export read, in the release of format 2, resume here."""

import contextlib
import json
import shutil

import numpy as np
import pytest

import jaxgrad as jg
from tests.helpers import ROOT

torch = pytest.importorskip("torch")

from jaxgrad._torch.errors import torch_version  # noqa: E402
from tests.scripts.released_modules import MODULES, OPTIONS, X, Y, made  # noqa: E402

FOLDER = ROOT / "tests" / "fixtures" / "format2" / "modules"
LOSSES = json.loads((FOLDER / "losses.json").read_text())


def expecting(name):
    # Its fixture was written with torch 2.13. An older one makes attention of other operations.
    if name == "attending" and torch_version() >= (2, 13):
        return contextlib.nullcontext()
    return pytest.warns(UserWarning, match="the model of this call cannot be shown")


@pytest.mark.parametrize("name", MODULES)
def test_a_run_ends_as_the_releases_did_with_the_same_dropout(name, tmp_path):
    path, epochs = shutil.copy(FOLDER / f"{name}.safetensors", tmp_path), []
    with expecting(name):
        history = jg.fit(
            made(name), X, Y, **OPTIONS, checkpoint=path, on_epoch=lambda e: epochs.append(e.epoch)
        )
    assert epochs == [2, 3, 4]
    np.testing.assert_allclose(history.train_loss, LOSSES[name], rtol=2e-3)


@pytest.mark.parametrize("name", MODULES)
def test_a_folder_resumes_also_a_network_that_had_not_begun(name, tmp_path):
    path, epochs = shutil.copytree(FOLDER / name, tmp_path / name), []
    note = lambda each: epochs.append((each.index, each.epoch))
    with expecting(name):
        histories = jg.fit_many(
            [made(name), made(name)], X, Y, **OPTIONS, checkpoint=path, on_epoch=note
        )
    assert sorted(epochs) == [(0, 2), (0, 3), (0, 4), *((1, epoch) for epoch in range(5))]
    for history in histories:
        np.testing.assert_allclose(history.train_loss, LOSSES[name], rtol=2e-3)


def test_another_module_is_still_refused(tmp_path):
    path = shutil.copy(FOLDER / "attending.safetensors", tmp_path)
    with pytest.raises(ValueError, match="a run of another model"):
        jg.fit(made("halving"), X, Y, **OPTIONS, checkpoint=path)
    net, own = made("halving"), tmp_path / "own"
    jg.fit(net, X, Y, **OPTIONS, checkpoint=own)
    net.head = torch.nn.Sequential(net.head, torch.nn.Tanh())
    with pytest.raises(ValueError, match="a run of another model"):
        jg.fit(net, X, Y, **OPTIONS, checkpoint=own)
