import dataclasses

import numpy as np
import pytest

import jaxgrad as jg
from jaxgrad._files import container
from tests.files.forging import FORMAT1
from tests.helpers import assert_same_model, mlp, table


def test_best_gives_the_best_epoch(tmp_path):
    (x, y), epochs, path = table(), [], tmp_path / "run"
    options = {"epochs": 4, "patience": 9, "checkpoint": path}
    model = mlp(depth=0)
    # Training moves away from these targets, so that the first epoch is the best.
    validation = x, jg.predict(model, x)
    history = jg.fit(model, x, y, validation=validation, on_epoch=epochs.append, **options)
    assert history.best_epoch < 3
    assert_same_model(jg.load(path, best=True), epochs[history.best_epoch].model)
    assert_same_model(jg.load(path, best=True, like=mlp(depth=0)), model)
    assert_same_model(jg.load(path), epochs[-1].model)


def without_best(path, val_loss):
    contents = container.read(FORMAT1 / "checkpoint.safetensors")
    dropped = "training/best.", "training/val_loss"
    tensors = {name: v for name, v in contents.tensors.items() if not name.startswith(dropped)}
    if val_loss:
        tensors["training/val_loss"] = np.array(val_loss)
    container.write(path, dataclasses.replace(contents, tensors=tensors))
    return path


def test_the_last_epoch_will_do_if_it_is_the_best(tmp_path):
    path = without_best(tmp_path / "run", [2.0, 1.0])
    assert_same_model(jg.load(path, best=True), jg.load(path))


def test_a_file_with_no_best_epoch_says_why(tmp_path):
    for path, message in (
        (without_best(tmp_path / "a", [1.0, 1.0]), "best epoch was 0.*only the weights of epoch 1"),
        (without_best(tmp_path / "b", None), "no validation"),
        (FORMAT1 / "mlp.safetensors", "written by save"),
    ):
        with pytest.raises(ValueError, match=f"{path.name}'.*{message}"):
            jg.load(path, best=True)
