import json
import os
import pickle
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from flax import nnx

import jaxgrad as jg
from jaxgrad._files import container
from tests.helpers import assert_same_model, mlp, table

FIXTURES = Path(__file__).parents[1] / "fixtures"
X, Y = table(200)


def custom(seed=0, width=4):
    rngs = nnx.Rngs(seed)
    first = nnx.Linear(3, width, param_dtype=jnp.bfloat16, rngs=rngs)
    return nnx.Sequential(first, nnx.Dropout(0.1, rngs=rngs), nnx.Linear(width, 1, rngs=rngs))


def tree(make):
    return jg.fit_tree(lambda rngs: make(), X, Y, max_depth=1, min_points=10, steps=30)


def edited():
    model = mlp()
    model.blocks[0].norm.eps = 0.5
    return model


@pytest.mark.parametrize(
    ("make", "like"),
    [
        (lambda: mlp((1, 3), (2, 2), dropout=0.2, fourier_features=4, activation="gelu"), None),
        (lambda: mlp(depth=0), None),
        (lambda: jg.standardized(mlp(), pd.DataFrame(X), Y), None),
        pytest.param(lambda: jg.standardized(mlp(), X), None, marks=pytest.mark.slow),
        pytest.param(lambda: tree(mlp), None, marks=pytest.mark.slow),
        pytest.param(lambda: jg.standardized(tree(mlp), X), None, marks=pytest.mark.slow),
        (custom, lambda: custom(1)),
        pytest.param(edited, edited, marks=pytest.mark.slow),
        pytest.param(
            lambda: mlp(activation=jnp.cos),
            lambda: mlp(seed=1, activation=jnp.cos),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: jg.standardized(custom(), X, Y), lambda: custom(1), marks=pytest.mark.slow
        ),
        pytest.param(lambda: tree(custom), lambda: custom(1), marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_model_comes_back(make, like, tmp_path):
    model, path = make(), tmp_path / "new folder" / "model.safetensors"
    jg.save(model, path, metadata={"loss": np.float32(0.5), "rows": np.arange(2)})
    template = like and like()
    loaded = jg.load(path, like=template)
    assert_same_model(loaded, model)
    assert repr(loaded) == repr(model) or like
    np.testing.assert_array_equal(jg.predict(loaded, X), jg.predict(model, X))
    assert_same_model(jg.load(path, like=model), model)
    assert jg.load_metadata(path) == {"loss": 0.5, "rows": [0, 1]}
    if like:
        assert_same_model(template, like())
        with pytest.raises(ValueError, match="like="):
            jg.load(path)


def test_float64_is_kept_or_warned_of(tmp_path):
    with jax.enable_x64(True):
        jg.save(mlp(), tmp_path / "m")
        assert_same_model(jg.load(tmp_path / "m"), mlp())
    with pytest.warns(UserWarning, match="holds float64"):
        jg.load(tmp_path / "m")


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    jg.save(mlp(), tmp_path / "m")
    with pytest.raises(TypeError, match="JSON"):
        jg.save(mlp(seed=1), tmp_path / "m", metadata={"f": print})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        jg.save(mlp(seed=1), tmp_path / "m")
    assert_same_model(jg.load(tmp_path / "m"), mlp())
    assert os.listdir(tmp_path) == ["m"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b"leaky_relu", b"leaky_rule"), "checksum"),
        (lambda data: (2**60).to_bytes(8, "little") + data[8:], "cut short"),
        (lambda data: data.replace(b'format":"1"', b'format":"9"'), "version 9.*Upgrade"),
        (lambda data: pickle.dumps(print), "not a jaxgrad file"),
        (lambda data: safetensors.numpy.save({"w": np.ones(2)}), "jaxgrad did not write"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(spoil, message, tmp_path):
    jg.save(mlp(), path := tmp_path / "spoiled.bin")
    path.write_bytes(spoil(path.read_bytes()))
    for read in (jg.load, jg.load_metadata):
        with pytest.raises(ValueError, match=rf"spoiled\.bin.*{message}"):
            read(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 10**6}, "far more"),
        ({"depth": 10**9}, "far more"),
        ({"activation": "os.system"}, "describes no model"),
        ({"unknown": 1}, "describes no model"),
    ],
)
def test_a_header_cannot_ask_for_what_it_likes(options, message, tmp_path):
    jg.save(mlp(), path := tmp_path / "m")
    contents = container.read(path)
    contents.header["model"]["options"] |= options
    container.write(path, contents)
    with pytest.raises(ValueError, match=message):
        jg.load(path)


def test_the_wrong_like_is_named(tmp_path):
    jg.save(custom(), tmp_path / "custom")
    jg.save(mlp(), tmp_path / "mlp")
    for name, like, message in (
        ("custom", custom(width=5), r"has shape \(4,\), but `like` asks for \(5,\)"),
        ("custom", mlp(), "which the file lacks"),
        ("mlp", mlp(activation="tanh"), "leaky_relu.*but `like` has.*tanh"),
    ):
        with pytest.raises(ValueError, match=f"{name}'.*{message}"):
            jg.load(tmp_path / name, like=like)


@pytest.mark.parametrize("name", ["mlp", "chain", "standardized", "tree", "custom", "checkpoint"])
def test_files_of_format_1_still_open(name):
    folder = FIXTURES / "format1"
    expected = json.loads((folder / "predictions.json").read_text())
    model = jg.load(folder / f"{name}.safetensors", like=custom(1) if name == "custom" else None)
    np.testing.assert_allclose(jg.predict(model, expected["x"]), expected[name], 1e-5, 1e-6)


def test_checkpoints_of_format_1_still_resume(tmp_path):
    folder = FIXTURES / "format1"
    path = shutil.copy(folder / "checkpoint.safetensors", tmp_path)
    x = np.array(json.loads((folder / "predictions.json").read_text())["x"])
    options = {"epochs": 5, "batch_size": 4, "validation": (x, x[:, 0]), "patience": 9}
    models, epochs = [jg.load(folder / "start.safetensors") for _ in range(2)], []
    jg.fit(models[0], x, x[:, 0], **options)
    jg.fit(
        models[1], x, x[:, 0], **options, checkpoint=path, on_epoch=lambda e: epochs.append(e.epoch)
    )
    assert epochs == [2, 3, 4]
    assert_same_model(*models, atol=1e-5)
