"""What a model remembers of its windows, `Windows.like`, and the warnings for other questions."""

import copy
import json
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._files import container
from tests.helpers import ROOT, assert_close, finish, mlp, slow_except, start
from tests.scripts.format3_files import sales
from tests.windows.test_categories import (
    DAYS,
    LIBRARIES,
    OPTIONS,
    codes_of,
    expected,
    in_library,
    stores,
    vocabulary,
)

LEVELS = jg.Quantiles([0.1, 0.9])
FIXTURE = ROOT / "tests" / "fixtures" / "format3" / "categories.safetensors"


def trained(windows, loss="mse", **options):
    levels = (2,) if loss is LEVELS else ()
    model = mlp(windows.input_shape, (*windows.target_shape, *levels), depth=0)
    jg.fit(model, windows, epochs=1, loss=loss, **options)
    return model


@pytest.fixture(scope="module")
def model():
    windows = jg.Windows(stores(), "sold", **OPTIONS, on_nan="mask", min_length=2)
    return trained(windows.split(DAYS[18])[0], LEVELS)


@pytest.mark.parametrize("library", slow_except(LIBRARIES[:1], LIBRARIES))
def test_like_gives_a_new_frame_the_codes_of_training(model, library):
    frame = stores(1 + LIBRARIES.index(library), holes=0.1)
    frame = frame[frame["store"] != 3].assign(note="unread")
    known = vocabulary(stores(), before=DAYS[18])
    # In another order, and with the floats that one missing id would have made.
    given = frame[frame.columns[::-1]].astype({"store": float})
    windows = jg.Windows.like(model, in_library(given, library))
    assert windows.categories == known == windows.split(DAYS[3])[0].categories
    assert codes_of(windows) == expected(frame, known, "mask", min_length=2)


def test_windows_that_are_made_by_hand_get_the_models_codes(model):
    frame = stores(3).query("store != 3")
    by_hand = jg.Windows(frame, "sold", **OPTIONS, on_nan="mask", min_length=2)
    alike = jg.Windows.like(model, frame)
    assert by_hand.categories != alike.categories
    np.testing.assert_array_equal(jg.predict(model, by_hand), jg.predict(model, alike))
    with pytest.warns(match="'nw', which the model takes for a new category, though it knows 'NW'"):
        jg.Windows.like(model, frame.replace("NW", "nw"))


@pytest.mark.parametrize(
    ("values", "now", "message"),
    [
        ([0.1, 0.5], np.float32([0.1, 0.5]), r"has 0.1000\d+, .* knows 0.1"),
        ([1.0, 0.5], ["1.0", "0.5"], "has '1.0', .* knows 1"),
        (["yes", "no"], ["Y", "N"], "knows none of the values in column 'flag'"),
    ],
)
def test_categories_that_changed_their_type_or_spelling_are_told_of(values, now, message):
    frame = pd.DataFrame({"sold": np.arange(20.0), "flag": np.tile(values, 10)})
    model = trained(jg.Windows(frame, "sold", length=2, horizon=1, categorical="flag"))
    with pytest.warns(match=message):
        jg.Windows.like(model, frame.assign(flag=np.tile(now, 10)))


@pytest.mark.parametrize(("before", "now"), [(bool, int), (int, bool), (bool, float)])
def test_a_flag_keeps_its_codes_as_numbers(before, now):
    frame = pd.DataFrame({"sold": np.arange(20.0), "flag": np.arange(20) % 3 == 0})
    options = {"length": 2, "horizon": 1, "categorical": "flag"}
    model = trained(windows := jg.Windows(frame.astype({"flag": before}), "sold", **options))
    later, expected = frame[1:].astype({"flag": now}), jg.predict(model, windows)[1:]
    for each in (jg.Windows.like(model, later), jg.Windows(later, "sold", **options)):
        assert_close(jg.predict(model, each), expected)


def animals(*kinds):
    frame = pd.DataFrame({"legs": np.arange(3.0), "kind": kinds})
    return jg.Windows(frame, "kind", length=1, horizon=0, inputs=["legs"])


def classifier(windows):
    jg.fit(model := mlp((1, 1), 4, depth=0), windows, epochs=1, loss="cross_entropy")
    return model


def test_predicted_classes_are_named_by_the_models_codes_or_with_a_warning():
    names = lambda windows: list(windows.to_frame(np.array([1, 2, 3]))["kind_predicted"])
    model, later = classifier(animals("ant", "bee", "cat")), animals("bee", "cat", "ant")
    with pytest.warns(match="No model was given these windows"):
        assert names(later) == ["bee", "cat", "ant"]
    jg.predict(classifier(animals("ant", "bee", "bee")), later)  # Fewer codes are no other codes.
    jg.predict(model, later)
    assert names(later) == ["ant", "bee", "cat"]

    jg.predict(other := classifier(animals("cat", "ant", "bee")), later)
    with pytest.warns(match="Models with different codes for 'kind'"):
        assert names(later) == ["cat", "ant", "bee"]
    frame = pd.DataFrame({"legs": np.arange(3.0), "kind": ["bee", "cat", "ant"]})
    assert names(jg.Windows.like(model, frame)) == ["ant", "bee", "cat"]
    assert names(jg.Windows.like(other, frame)) == ["cat", "ant", "bee"]


def test_scoring_a_model_that_has_forgotten_its_codes_warns():
    forgetful = pickle.loads(pickle.dumps(classifier(animals("ant", "bee", "cat"))))
    classifier(later := animals("bee", "cat", "ant"))  # Training another model settles nothing.
    with pytest.warns(match="remembers no codes for 'kind'"):
        jg.losses(forgetful, later, loss="cross_entropy")


@pytest.mark.parametrize("holder", ["collate_fn", "ConcatDataset"])
def test_items_with_other_codes_than_the_models_warn(holder):
    data = pytest.importorskip("torch").utils.data

    def held(windows):
        if holder == "ConcatDataset":
            return data.ConcatDataset([data.Subset(windows, range(3))])
        return data.DataLoader(windows, 3, collate_fn=lambda items: data.default_collate(items))

    model, later = classifier(first := animals("ant", "bee", "cat")), animals("bee", "cat", "ant")
    losses = lambda x: jg.losses(model, x, loss="cross_entropy")
    fit = lambda x, **options: jg.fit(model, x, epochs=1, loss="cross_entropy", **options)
    frame = pd.DataFrame({"legs": np.arange(3.0), "kind": ["bee", "cat", "ant"]})
    assert_close(losses(held(jg.Windows.like(model, frame))), losses(later))
    losses(held(animals("ant", "bee", "bee")))  # Fewer codes are no other codes.
    history = fit(held(first), validation=later)  # Plain windows get the model's codes.
    assert_close(history.val_loss[-1], losses(later).mean())
    for use in (losses, fit, lambda x: fit(held(first), validation=x)):
        with pytest.warns(match="other codes for 'kind'"):
            use(held(later))
    with pytest.warns(match="other codes for 'kind'"):
        classifier(data.ConcatDataset([first, later]))


@pytest.mark.slow
def test_training_gives_new_values_codes_and_validation_the_same():
    frame = stores()
    windows = jg.Windows(frame, "sold", **OPTIONS)
    first, second, _ = windows.split(DAYS[10], DAYS[26])
    other = jg.Windows(frame.query("store != 3 and day > '2024-01-12'"), "sold", **OPTIONS)
    model = mlp(windows.input_shape, 2, depth=0)
    for part, stop in ((first, DAYS[10]), (second, DAYS[26])):
        history = jg.fit(model, part, epochs=1, validation=other, learning_rate=0.1)
        assert jg.Windows.like(model, frame).categories == vocabulary(frame, before=stop)
        assert_close(history.val_loss[-1], jg.losses(model, other).mean())

    many = frame.assign(wind=[f"w{i % 70}" for i in range(len(frame))])
    with pytest.raises(ValueError, match=r"category 'w\d+' of 'wind' has the code.*Windows.like"):
        jg.fit(model, jg.Windows(many, "sold", **OPTIONS), epochs=1)
    with pytest.warns(match="knows none of the values in column 'wind'"):
        jg.fit(model, jg.Windows.like(model, many), epochs=1)
        assert jg.Windows.like(model, many).categories == vocabulary(frame, before=DAYS[26])

    earlier = trained(first)
    assert jg.Windows.like(jg.Ensemble([earlier, model]), frame).categories["store"][-1] == 9
    with pytest.raises(ValueError, match="Members 0 and 1 of the Ensemble have other codes"):
        jg.Ensemble([model, trained(other)])
    with pytest.raises(ValueError, match="differ in the categories"):
        jg.fit_many([earlier, trained(other)], first, epochs=1, stack=True)


def air(freq="h", rows=40):
    times = pd.date_range("2024-01-01", periods=rows, freq=freq)
    return pd.DataFrame(
        {"t": times, "pm": np.sin(np.arange(rows)), "temp": np.cos(np.arange(rows))}
    )


def air_windows(frame, target="pm", **options):
    return jg.Windows(frame, target, **{"length": 3, "horizon": 2, "time": "t"} | options)


def test_another_question_warns_also_after_saving(tmp_path):
    windows = air_windows(air())
    jg.save(trained(windows, LEVELS, checkpoint=tmp_path / "run"), tmp_path / "model")
    assert '"jaxgrad.format":"1"' in (tmp_path / "model").read_bytes().decode("latin1")
    others = {
        r"the target 'pm' \(not 'temp'\)": air_windows(air(), "temp"),
        r"a step of 1 hour \(not 1 day\)": air_windows(air("D")),
        r"gap=0 \(not 1\)": air_windows(air(), gap=1),
        r"dilation=1 \(not 2\)": air_windows(air(), dilation=2),
        r"columns 'pm', 'temp' \(not 'pm', 'dew'\)": air_windows(
            air().rename(columns={"temp": "dew"})
        ),
    }
    for file in ("model", "run"):
        model = copy.deepcopy(jg.load(tmp_path / file))
        jg.predict(model, air_windows(air(), stride=2, on_nan="skip").ahead())
        for message, other in others.items():
            with pytest.warns(match=message):
                jg.predict(model, other)
    with pytest.warns(match=r"quantile levels \[0.1, 0.9\] \(not \[0.2, 0.8\]\)"):
        jg.losses(model, windows, loss=jg.Quantiles([0.2, 0.8]))

    predictions = jg.predict(model, windows.ahead())
    assert list(windows.ahead().to_frame(predictions))[-2:] == ["pm_q0.1", "pm_q0.9"]
    windows.ahead().to_frame(predictions, quantiles=np.float32([0.1, 0.9]))
    windows.ahead().to_frame(predictions[..., 1:], quantiles=[0.9])
    with pytest.warns(match=r"levels \[0.2, 0.8\], but .* trained on \[0.1, 0.9\]"):
        windows.ahead().to_frame(predictions, quantiles=[0.2, 0.8])


@pytest.mark.slow
def test_training_on_another_question_warns_once():
    model, later = trained(air_windows(air())), air_windows(air(), gap=1)
    other = copy.deepcopy(model)
    with pytest.warns(match="validation asks another question"):
        jg.fit(model, air_windows(air()), epochs=1, validation=later)
    with pytest.warns(match=r"gap=0 \(not 1\)"):
        jg.fit(model, later, epochs=1)
    jg.fit(model, *later.batch(np.arange(8)), epochs=1)
    assert jg.Windows.like(model, air()).target_rows.tolist() == later.target_rows.tolist()
    with pytest.warns(match="Ensemble averages answers to other questions"):
        jg.Ensemble([model, other])


STEPS = ["15min", "h", "D", "B", "W-TUE", "SMS", "MS", "QE"]


@pytest.mark.parametrize("freq", slow_except(["B"], STEPS))
def test_like_keeps_the_step_though_a_few_rows_suggest_another(freq):
    frame = air(freq)
    tomorrow = jg.Windows.like(trained(air_windows(frame)), frame[1:5]).ahead()
    assert tomorrow.to_frame(np.zeros((1, 2)))["t"].tolist() == frame["t"][5:7].tolist()


@pytest.mark.parametrize("freq", ["MS", "BME", "BMS", "QS", "SME"])
def test_one_row_shows_the_day_on_which_a_named_step_falls(freq):
    frame = air(freq)
    for row in (2, 5):
        windows = jg.Windows(frame[row : row + 1], "pm", length=1, horizon=1, time="t", freq=freq)
        assert windows.ahead().to_frame([[0.0]])["cutoff"].item() == frame["t"][row]


def test_a_forecast_from_a_model_that_has_forgotten_its_codes_warns(model):
    frame = stores()
    frame["sold"] = frame["sold"].where(frame["day"] < DAYS[-2])
    windows = jg.Windows(frame, "sold", **OPTIONS, on_nan="mask", min_length=2)
    forgetful = pickle.loads(pickle.dumps(model))
    with pytest.warns(match="remembers no codes for 'event', 'region', 'store', 'wind'"):
        jg.predict(forgetful, windows.ahead())
    alike = jg.Windows.like(model, frame).ahead()
    assert_close(jg.predict(forgetful, alike), jg.predict(model, windows.ahead()))
    windows.split(DAYS[18])[0][0]  # A loop of the user's own trains on these very codes.
    jg.predict(forgetful, windows.ahead())


@pytest.mark.slow
def test_a_table_of_the_logs_of_means_warns_also_after_saving(tmp_path):
    windows = jg.Windows(np.arange(30) % 5, length=4, horizon=2)
    jg.save(trained(windows, "poisson"), tmp_path / "model")
    tomorrow = windows.ahead()
    logs = jg.predict(jg.load(tmp_path / "model"), tomorrow)
    with pytest.warns(match=r"logs of means.*np\.exp\(predictions\)"):
        tomorrow.to_frame(logs)
    assert_close(tomorrow.to_frame(np.exp(logs))["target_predicted"], np.exp(logs[0]))
    with pytest.raises(TypeError, match=r"ahead\(\) have none"):
        jg.losses(mlp((4, 2), 2), air_windows(air()).ahead())


def test_like_says_what_it_lacks():
    frame = air()
    with pytest.raises(ValueError, match="This MLP remembers no windows"):
        jg.Windows.like(mlp(), frame)
    model = trained(air_windows(frame, on_nan="ffill"))
    with pytest.raises(ValueError, match="read the column 'temp', but the series has"):
        jg.Windows.like(model, frame.drop(columns="temp"))
    with pytest.warns(match="step of 1 hour, but these rows are 24 or more"):
        jg.Windows.like(model, air("D"))
    assert len(jg.Windows.like(model, frame, stride=2)) == 18

    model = trained(air_windows(frame, frame["pm"] * 2))
    with pytest.raises(TypeError, match=r"Pass targets= to Windows\.like too"):
        jg.Windows.like(model, frame)
    assert len(jg.Windows.like(model, frame, targets=frame["pm"] * 2)) == 36

    offset = pd.offsets.CustomBusinessDay(holidays=["2024-01-03"])
    model = trained(air_windows(air(offset), freq=offset))
    with pytest.raises(TypeError, match="Pass that offset as freq="):
        jg.Windows.like(model, air(offset))
    assert len(jg.Windows.like(model, air(offset), freq=offset)) == 36


@pytest.mark.slow
def test_like_takes_arrays_and_indexes():
    frame = air().set_index("t")
    array = np.c_[frame.to_numpy(), np.arange(40) // 20]
    cases = [
        (frame, {"targets": ["temp", "pm"], "time": "t"}),
        (frame, {"future": "temp"}),
        (frame["pm"], {}),
        (array, {"targets": 1, "groups": 2}),
    ]
    for series, options in cases:
        windows = jg.Windows(series, length=3, horizon=2, **options)
        alike = jg.Windows.like(trained(windows), series)
        np.testing.assert_equal(*(jax.device_get(w.batch(np.arange(9))) for w in (alike, windows)))


class Own(nnx.Module):
    def __init__(self, rngs):
        self.wind = nnx.Embed(5, 2, rngs=rngs)

    def __call__(self, past, wind):
        return self.wind(wind).sum(axis=1) + past[:, -2:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("library", ["flax", "torch"])
def test_a_model_of_the_users_own_remembers_too(library, is_wrapped, tmp_path):
    network = Own(nnx.Rngs(0))
    if library == "torch":
        torch = pytest.importorskip("torch")

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.wind = torch.nn.Embedding(5, 2)

            def forward(self, past, wind):
                return self.wind(wind).sum(1) + past[:, -2:, 0]

        network = Net()
    frame, roles = stores(), {"groups": "store", "time": "day", "inputs": ["sold", "wind"]}
    train, _ = jg.Windows(frame, "sold", length=4, horizon=2, **roles).split(DAYS[18])
    model = jg.standardized(network, train) if is_wrapped else network
    jg.fit(model, train, epochs=1)
    new = jg.Windows(stores(5), "sold", length=4, horizon=2, **roles)
    alike = jg.Windows.like(network, stores(5))
    assert alike.categories == train.categories != new.categories
    predictions = jg.predict(model, alike.batch(np.arange(len(alike)))[0])
    assert_close(jg.predict(model, new), predictions)

    is_module = library == "torch" and not is_wrapped
    jg.save(jg.from_torch(model, train) if is_module else model, tmp_path / "model")
    loaded = jg.load(tmp_path / "model", like=network if library == "flax" else None)
    assert_close(jg.predict(loaded, new), predictions)
    with pytest.warns(match=r"gap=0 \(not 1\)"):
        jg.predict(model, jg.Windows.like(loaded, frame, gap=1))


@pytest.mark.slow
def test_a_run_resumes_from_its_checkpoint_with_the_same_codes(tmp_path):
    train, _ = jg.Windows(stores(), "sold", **OPTIONS).split(DAYS[18])
    whole, resumed = (mlp(train.input_shape, 2, depth=0) for _ in "ab")
    jg.fit(whole, train, epochs=2)
    options = {"epochs": 2, "checkpoint": tmp_path / "run"}
    stop = lambda epoch: jg.Windows.like(epoch.model, stores()).categories == train.categories
    assert len(jg.fit(copy.deepcopy(resumed), train, on_epoch=stop, **options).seconds) == 1
    jg.fit(resumed, train, **options)
    np.testing.assert_array_equal(jg.predict(resumed, train), jg.predict(whole, train))


def test_the_fixture_opens_and_forecasts():
    model = jg.load(FIXTURE)
    tomorrow = jg.Windows.like(model, sales(shops=("south", "new"))).ahead()
    assert tomorrow.categories == {"event": ["sale", "none"], "shop": ["north", "south"]}
    assert_close(jg.predict(model, tomorrow), json.loads(FIXTURE.with_suffix(".json").read_text()))


@pytest.mark.slow
def test_the_fixture_forecasts_without_torch_or_pandas():
    output, _ = finish(start("without_frames", FIXTURE))
    assert_close(json.loads(output), json.loads(FIXTURE.with_suffix(".json").read_text()))


def test_a_file_keeps_the_embeddings_and_refuses_a_damaged_question(model, tmp_path):
    jg.save(model, path := tmp_path / "model")
    assert '"jaxgrad.format":"3"' in path.read_bytes().decode("latin1")
    assert repr(jg.load(path)) == repr(model)
    for damage in ({"categories": {"wind": [[1]]}}, {"windows": {"length": 4}}, []):
        contents = container.read(path)
        container.write(
            tmp_path / "bad",
            container.Contents(contents.header | {"question": damage}, contents.tensors),
        )
        with pytest.raises(ValueError, match="the question is malformed"):
            jg.load(tmp_path / "bad")
