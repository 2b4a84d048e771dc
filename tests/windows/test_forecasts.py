"""`folds`, `ahead` and `to_frame`."""

import pickle
import types

import jax
import numpy as np
import pandas as pd
import pytest

import jaxgrad as jg
from jaxgrad._windows.rows import WindowRows
from tests.helpers import assert_close, compiles, mlp


def shops(lengths=(10, 10), first="2024-01-01", **options):
    parts = [
        pd.DataFrame({"shop": shop, "day": pd.date_range(first, periods=n), "v": np.arange(n) / 4})
        for shop, n in zip("abc", lengths, strict=False)
    ]
    frame = pd.concat(parts).assign(promo=1.0)
    options = {"length": 3, "horizon": 2, "groups": "shop", "time": "day"} | options
    return jg.Windows(frame, options.pop("targets", "v"), **options)


def test_one_short_series_is_left_out_by_ahead_and_named_by_latest():
    windows, model = shops((10, 2, 5)), mlp((3, 2), 2)
    with pytest.raises(ValueError, match=r"has 2 \(its id is 'b'\)\. ahead\(\) leaves"):
        windows.latest()
    with (
        pytest.warns(UserWarning, match="1 of 3 series. In series 'b', there are fewer than the 3"),
        pytest.warns(UserWarning, match="1 of 2 series end before 2024-01-10"),
    ):
        ahead = windows.ahead()
    assert ahead.dropped == {"short history": 1}
    x, y = ahead.batch([0, 1])
    assert y is None and x[..., 0].tolist() == [[1.75, 2, 2.25], [0.5, 0.75, 1]]
    table = ahead.to_frame(jg.predict(model, ahead))
    assert table.shop.tolist() == list("aacc") and table.day.dt.day.tolist() == [11, 12, 6, 7]
    assert_close(table.v_predicted.to_numpy(), jg.predict(model, ahead.latest()).ravel())
    for use in (lambda: ahead.target_rows, lambda: ahead.split(0.5), lambda: ahead.folds(1)):
        with pytest.raises(ValueError, match=r"ahead\(\) have none"):
            use()
    with pytest.raises(TypeError, match="needs targets"):
        jg.losses(model, ahead)


def test_ahead_of_a_part_takes_its_future_from_the_next():
    windows = shops(future="promo")
    with pytest.raises(ValueError, match="'a', 'b', the future columns are not known for all 2"):
        windows.ahead()
    table = windows.split("2024-01-06")[0].ahead().to_frame(np.zeros((2, 2)))
    assert table.day.dt.day.tolist() == [6, 7] * 2 and table.v.tolist() == [1.25, 1.5] * 2


def test_trailing_rows_are_never_filled():
    frame = pd.DataFrame({"v": [1, 2, 3, np.nan, np.nan], "promo": [0, 0, 0, 1, np.nan]})
    options = {"length": 2, "future": "promo", "inputs": "v", "on_nan": "ffill"}
    x = jg.Windows(frame, "v", horizon=1, **options).latest()
    assert x["past"].ravel().tolist() == [2, 3] and x["future"].ravel().tolist() == [1]
    with pytest.raises(ValueError, match="future columns are not known"):
        jg.Windows(frame, "v", horizon=2, **options).ahead()


def test_a_static_value_may_be_given_once_but_not_never():
    frame = pd.DataFrame({"id": [0] * 4 + [1] * 4, "v": 0.0, "size": [np.nan] * 7 + [5]})
    options = {"length": 2, "horizon": 1, "groups": "id", "static": ["size", "id"]}
    with pytest.raises(ValueError, match="static has NaN at row 0, column 'size'"):
        jg.Windows(frame, **options)
    windows = jg.Windows(frame, on_nan="skip", **options)
    assert WindowRows(windows).example(9)["static"].tolist() == [[5, 1]] * 2
    with pytest.warns(UserWarning, match="In series 0, a static column has no value"):
        assert len(windows.ahead()) == 1


def test_a_checkpoints_digest_covers_every_input():
    def contents(**changes):
        frame = pd.DataFrame({"v": np.arange(6.0), "promo": 0, "size": 1} | changes)
        windows = jg.Windows(frame, length=2, horizon=1, inputs="v", future="promo", static="size")
        return b"".join(slab.tobytes() for each in WindowRows(windows).contents() for slab in each)

    assert len({contents(), contents(), contents(promo=1), contents(size=2)}) == 3


def test_folds_without_times_count_back_from_each_end():
    windows = jg.Windows(np.arange(22.0), length=2, horizon=2, groups=[0] * 12 + [1] * 10)
    (train, first), (_, last) = windows.folds(2)
    assert first.target_rows.tolist() == [[8, 9], [18, 19]] and train.target_rows.max() == 17
    table = last.to_frame(np.zeros((2, 2)))
    assert list(table) == ["series", "cutoff", "time", "step", "target", "target_predicted"]
    assert table.time.tolist() == [10, 11, 8, 9] and table.target.tolist() == [10, 11, 20, 21]


def test_folds_that_would_be_empty_or_thin_say_so():
    with pytest.raises(ValueError, match="no window to train"):
        shops().folds(3)
    with pytest.raises(ValueError, match="size must be at least 2"):
        shops().folds(2, size=1)
    with pytest.raises(ValueError, match=r"no window to test on.*stride=1"):
        shops(stride=2).folds(1)
    ragged = jg.Windows(np.zeros(21), length=2, horizon=2, stride=2, groups=[0] * 10 + [1] * 11)
    with pytest.warns(UserWarning, match="no window of 1 series.*size=3"):
        ragged.folds(1)
    assert len(ragged.folds(1, size=3)[0][1]) == 2


def test_quantiles_and_several_targets_get_a_column_each():
    windows = shops(targets=["promo", "v"])
    predictions = np.random.default_rng(0).normal(size=(12, 2, 2, 3))
    for levels in ([0.1, 0.5, 0.975], types.SimpleNamespace(levels=np.float32([0.1, 0.5, 0.975]))):
        table = windows.to_frame(predictions, quantiles=levels)
        assert list(table)[-5:] == ["promo_q0.975", "v", "v_q0.1", "v_q0.5", "v_q0.975"]
        np.testing.assert_array_equal(table["v_q0.1"], predictions[:, :, 1, 0].ravel())
    for values, levels, message in (
        (predictions, None, "pass their levels as quantiles="),
        (predictions, [0.1, 0.9], r"shape \(12, 2, 2, 2\)"),
        (predictions, [10, 50, 90], "between 0 and 1"),
        (predictions[:5, ..., 0], None, "these same windows"),
    ):
        with pytest.raises(ValueError, match=message):
            windows.to_frame(values, quantiles=levels)


def test_a_label_is_at_step_0_and_names_must_not_clash():
    table = shops(horizon=0, inputs="promo").to_frame(np.zeros(16))
    assert (table.cutoff == table.day).all() and (table.step == 0).all()
    frame = pd.DataFrame({"step": range(5), "v": 0.0})
    with pytest.raises(ValueError, match="two columns named 'step'"):
        jg.Windows(frame, length=2, horizon=1, time="step").to_frame(np.zeros(3))


def test_dates_cost_no_compile_and_are_never_another_windows():
    first, second = shops(), shops(first="2030-01-01")
    same = jax.jit(lambda windows: windows)
    for copy in (same(first), jax.device_put(first), pickle.loads(pickle.dumps(first))):
        assert copy.split("2024-01-09")[1].to_frame(np.ones((2, 2))).day.dt.day[0] == 9
    with compiles() as seen:
        returned = same(second)
    assert not seen
    with pytest.raises(ValueError, match="does not carry ids and times"):
        returned.to_frame(np.ones((12, 2)))
    undated = [same(jg.Windows(np.zeros(8), length=1, horizon=1, groups=[i] * 8)) for i in (0, 1)]
    assert [len(part) for part in undated[1].split(0.5)] == [3, 4]


@pytest.mark.slow
def test_a_pytorch_module_takes_the_parts_by_name(tmp_path):
    torch = pytest.importorskip("torch")

    class Forecaster(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.shops, self.head = torch.nn.Embedding(2, 1), torch.nn.Linear(6, 2)

        def forward(self, past, future, static):
            parts = past, future, self.shops(static)
            return self.head(torch.cat([part.flatten(1) for part in parts], 1))

    torch.manual_seed(0)
    frame = pd.DataFrame({"shop": [0, 1] * 9, "t": np.arange(18) // 2, "v": np.arange(18) / 9})
    frame = frame.assign(promo=frame.t / 8, v=frame.v.where(frame.t < 7))
    roles = {"groups": "shop", "time": "t", "inputs": "v", "future": "promo", "static": "shop"}
    windows, module = jg.Windows(frame, "v", length=3, horizon=2, **roles), Forecaster()
    jg.fit(module, windows, epochs=1)
    x = {name: torch.tensor(values) for name, values in windows.latest().items()}
    jg.save(jg.from_torch(module, windows.latest()), tmp_path / "model")
    for model in (module, jg.load(tmp_path / "model")):
        assert_close(jg.predict(model, windows.ahead()), module(**x).detach().numpy())
