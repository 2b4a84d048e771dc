"""Columns are matched by position, so names in another order are refused or warned of."""

import numpy as np
import pandas as pd
import pytest

import jaxgrad as jg
from tests.helpers import mlp, table

X = pd.DataFrame(table(64, 2)[0], columns=["a", "b"])
Y = pd.DataFrame(table(64, 2, seed=1)[0], columns=["u", "v"])
SWAPPED_X, SWAPPED_Y = X[["b", "a"]], Y[["v", "u"]]


@pytest.mark.slow
def test_a_tree_keeps_its_columns(tmp_path):
    fitted = jg.fit_tree(lambda rngs: mlp(2, 2), X, Y, max_depth=0, epochs=1)
    jg.save(fitted, tmp_path / "tree")
    for tree in (fitted, jg.load(tmp_path / "tree")):
        assert tree.columns == ("a", "b")
        for use in (jg.predict, jg.standardized, type(tree).__call__):
            with pytest.raises(ValueError, match="another order: 'b', 'a'"):
                use(tree, SWAPPED_X)
        renamed = X.set_axis(["b", "c"], axis=1)
        np.testing.assert_array_equal(jg.predict(tree, renamed), jg.predict(tree, X))


def test_two_tables_of_one_call_must_agree():
    with pytest.raises(ValueError, match="validation y has them in another order: 'v', 'u'"):
        jg.fit(mlp(2, 2), X, Y, epochs=1, validation=(X, SWAPPED_Y))
    frame = pd.concat([X, Y], axis=1)
    train, validation = (jg.Windows(frame, list(y), length=1, horizon=1) for y in (Y, SWAPPED_Y))
    with pytest.raises(ValueError, match="validation y has them in another order"):
        jg.fit(mlp((1, 4), (1, 2)), train, epochs=1, validation=validation)
    with pytest.raises(ValueError, match="x2 has them in another order"):
        jg.grad_kernel(mlp(2), X, SWAPPED_X)


@pytest.mark.slow
def test_any_trained_model_warns_of_another_order(tmp_path):
    jg.fit(trained := mlp(2, 2), X, Y, epochs=1, checkpoint=tmp_path / "run")
    jg.save(trained, tmp_path / "model")
    for model in (trained, jg.load(tmp_path / "model"), jg.load(tmp_path / "run")):
        with pytest.warns(UserWarning, match="input columns 'a', 'b'.*order: 'b', 'a'"):
            swapped = jg.predict(model, SWAPPED_X)
        np.testing.assert_array_equal(swapped, jg.predict(model, SWAPPED_X.to_numpy()))
        with pytest.warns(UserWarning, match="input columns"):
            model(SWAPPED_X)
        with pytest.warns(UserWarning, match="target columns 'u', 'v'"):
            jg.losses(model, X, SWAPPED_Y)
    with pytest.warns(UserWarning, match="target columns 'u', 'v'"):
        jg.fit(jg.standardized(mlp(2, 2), X, Y), X, SWAPPED_Y, epochs=1)


def test_targets_in_another_order_than_the_frame_warn():
    frame = pd.DataFrame(table()[0])
    y = frame[0].sort_values()
    with pytest.warns(UserWarning, match=r"y has the index of x in another order.*y\.loc"):
        by_position = jg.losses(mlp(), frame, y)
    np.testing.assert_array_equal(by_position, jg.losses(mlp(), frame, y.to_numpy()))


def test_the_advice_on_reordered_windows_works():
    frame = pd.DataFrame(np.random.default_rng(0).random((50, 2)), columns=["promo", "sold"])
    options = {"length": 4, "horizon": 2, "future": ["promo"]}
    windows, swapped = jg.Windows(frame, "sold", **options), frame[["sold", "promo"]]
    model = jg.standardized(mlp(windows.input_shape, 2, depth=0), windows)
    with pytest.raises(ValueError, match="takes them as inputs="):
        jg.predict(model, jg.Windows(swapped, "sold", **options))
    mended = jg.Windows(swapped, "sold", inputs=["promo", "sold"], **options)
    np.testing.assert_array_equal(jg.predict(model, mended), jg.predict(model, windows))
