import contextlib
import json
import random
import warnings

import jax
import numpy as np
import pytest
import safetensors

import jaxgrad as jg
from tests.files.forging import FORMAT1, forge, mutated, opened
from tests.helpers import assert_same_model, mlp, table
from tests.scripts.scaling_files import forecaster

FIXTURE = FORMAT1.with_name("format2") / "per_window.safetensors"
LOSS = jg.Quantiles([0.1, 0.9])


def version(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()["jaxgrad.format"]


@pytest.mark.slow
def test_each_form_comes_back_in_the_oldest_format_that_holds_it(tmp_path):
    x, y, path = table()[0], table(columns=2)[0], tmp_path / "model"
    for model, rows, expected in (
        (jg.standardized(mlp(3, 2), x, y, skip=[]), x, "1"),
        (jg.standardized(mlp(3, (2, 2)), x, y), x, "2"),
        (jg.standardized(mlp(3, 2), x, y, skip=[1]), x, "2"),
        (jg.standardized(mlp(3, 2), x, y, skip="x"), x, "2"),
        (*forecaster(), "2"),
    ):
        jg.save(model, path)
        assert version(path) == expected
        np.testing.assert_array_equal(jg.predict(jg.load(path), rows), jg.predict(model, rows))


def test_the_fixture_opens_with_its_losses_in_the_windows_units():
    windows, loaded = forecaster()[1], jg.load(FIXTURE)
    expected = json.loads(FIXTURE.with_suffix(".json").read_text())
    np.testing.assert_allclose(jg.predict(loaded, windows, subset=[0, 59]), expected, 1e-5)
    assert jg.losses(loaded, windows, loss=LOSS).max() < 2
    assert opened(FIXTURE)[0]["model"].keys() >= {"inputs", "window", "target_shape"}


@pytest.mark.slow
def test_a_run_resumes(tmp_path):
    (whole, windows), (broken, _), (resumed, _) = (forecaster() for _ in range(3))
    options = {"epochs": 3, "loss": LOSS}
    jg.fit(whole, windows, **options)

    def interrupt(epoch):
        if epoch.epoch == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jg.fit(broken, windows, **options, checkpoint=tmp_path / "run", on_epoch=interrupt)
    jg.fit(resumed, windows, **options, checkpoint=tmp_path / "run")
    assert_same_model(resumed, whole)


@pytest.mark.parametrize(
    "edit",
    [
        lambda recipe, _: recipe["window"]["floors"].pop(),
        lambda recipe, _: recipe["window"].update(floors=[0.0, 1.0, 1.0]),
        lambda recipe, _: recipe["window"].update(targets=[1, 3]),
        lambda recipe, _: recipe["inputs"].reverse(),
        lambda recipe, _: recipe["inputs"][1].update(skipped=[3]),
        lambda recipe, _: recipe["inputs"][2].update(channels=2),
        lambda recipe, _: recipe.pop("target_shape"),
        lambda recipe, _: recipe.update(target_shape=[2, 3]),
        lambda recipe, _: recipe.update(more=1),
        lambda _, arrays: arrays.update(x_scale=0 * arrays["x_scale"]),
        lambda _, arrays: arrays.update(y_mean=np.ones(2, "f4"), y_scale=np.ones(2, "f4")),
    ],
)
def test_a_plan_that_does_not_fit_its_arrays_is_refused(edit, tmp_path):
    header, tensors = opened(FIXTURE)
    del header["layout"]
    edit(header["model"], tensors)
    with pytest.raises(ValueError, match="describes no model"):
        jg.load(forge(tmp_path / "forged", header, tensors))


@pytest.mark.slow
def test_random_damage_to_the_plan_is_refused_by_name_or_harmless(tmp_path):
    (header, tensors), rng = opened(FIXTURE), random.Random(0)
    del header["layout"]
    inner, refused = header["model"].pop("model"), 0
    x = forecaster()[1].batch(np.arange(2))[0]
    for _ in range(100):
        changed, arrays = mutated({"model": header["model"]}, tensors, rng)
        with contextlib.suppress(TypeError, KeyError):
            changed["model"]["model"] = inner
        try:
            with warnings.catch_warnings(action="ignore"):
                model = jg.load(forge(tmp_path / "forged", header | changed, arrays))
        except ValueError as error:
            assert str(error).startswith(f"Cannot load {str(tmp_path / 'forged')!r}: ")
            refused += 1
            continue
        # A plan may be valid, and for other rows than these.
        with contextlib.suppress(ValueError):
            assert jax.eval_shape(lambda x, model=model: model(x), x).shape == (2, 3, 2, 2)
    assert refused > 50
