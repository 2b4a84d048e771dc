"""`Windows.concat`, against plain slices of each file and against one frame of all of them."""

import numpy as np
import pandas as pd
import pytest

import jaxgrad as jg
from tests.helpers import assert_same_model, mlp, slow_except
from tests.windows.files import assert_holds, assert_same, mapped, options_for, recording, sliced
from tests.windows.test_masks import LIBRARIES, ROLES, in_library, panel

KINDS = ["raise", "skip", "ffill", "mask"]


@pytest.mark.parametrize("seed", slow_except(range(4), range(24)))
def test_joined_files_give_the_plain_slices_of_each(seed, tmp_path):
    rng, on_nan = np.random.default_rng(seed), KINDS[seed % 4]
    options, files = options_for(rng, on_nan), [recording(rng, on_nan) for _ in range(3)]
    files.insert(1, np.ones((1, 3), np.int16))  # Too short for a window.
    own = [sliced(each, **options) for each in files]
    shifts = np.cumsum([0, *map(len, files)])

    def expected(keeps=lambda rows: True):
        pairs = zip(own, shifts, strict=False)
        return [(x, y, rows + shift) for each, shift in pairs for x, y, rows in each if keeps(rows)]

    for on_disk in ([], [2], range(4)):
        data = [mapped(tmp_path, each) if i in on_disk else each for i, each in enumerate(files)]
        parts = [jg.Windows(each, 0, **options) for each in data]
        whole = jg.Windows.concat([jg.Windows.concat(parts[:2]), *parts[2:]])
        assert whole._source.is_streamed == bool(on_disk)
        assert_holds(whole, expected())
        assert sum(whole.dropped.values()) == sum(sum(p.dropped.values()) for p in parts)
        assert_holds(whole.split(70)[1], expected(lambda rows: rows[0] >= 70))
        later = jg.Windows.concat(
            each.split(min(70, len(f)))[1] for each, f in zip(parts, files, strict=True)
        )
        assert_holds(later, expected(lambda rows: rows[0] >= 70))
        table = whole.to_frame(np.zeros((len(whole), options["horizon"])))
        numbers = np.repeat(range(4), [len(each) * options["horizon"] for each in own])
        assert table["part"].tolist() == numbers.tolist()


@pytest.mark.filterwarnings("ignore:ahead.. leaves out", "ignore:.* series end before")
@pytest.mark.parametrize("seed", slow_except([0], range(12)))
def test_joined_frames_are_as_one_frame_of_them_all(seed):
    rng = np.random.default_rng(seed)
    frames = [panel(rng), panel(rng).assign(shop=lambda frame: frame.shop + 6)]
    for frame, kinds in zip(frames, (["a", "b"], ["c", "b"]), strict=True):
        frame["kind"] = rng.choice(kinds, len(frame))
    options = ROLES | options_for(rng, KINDS[3 - seed % 3]) | {"length": 3, "stride": 1}
    options |= {"inputs": ["sold", "price", "kind"], "min_length": 2 if seed % 2 else None}
    make = lambda frame: jg.Windows(in_library(frame, LIBRARIES[seed % 4]), "sold", **options)

    def results(windows):
        found = []
        parts = *windows.split("2024-01-20"), *windows.folds(2, 5)[0]
        for each in (windows, *parts, windows.ahead(), windows.ahead(cutoff="2024-01-25")):
            table = each.to_frame(np.zeros((len(each), *each.target_shape)))
            columns = [table[name].to_numpy() for name in ("shop", "cutoff", "day", "sold")]
            found.append((each[np.arange(len(each))], each.starts, each.dropped, each.categories))
            found.append(columns)
        return found

    whole = make(pd.concat(frames, ignore_index=True))
    assert_same(results(jg.Windows.concat(map(make, frames))), results(whole))


def test_labels_of_text_get_one_set_of_codes():
    files = [pd.DataFrame({"v": np.arange(4.0), "is": list(each)}) for each in ("baab", "ccac")]
    whole = jg.Windows.concat(jg.Windows(each, "is", length=2, horizon=0) for each in files)
    names = np.array(["", *whole.categories["is"]])
    assert names[whole[np.arange(6)][1]].tolist() == list("aabcac")


def test_training_on_joined_windows_is_as_on_groups():
    series = np.random.default_rng(0).normal(size=(80, 2))
    parts = [jg.Windows(each, length=4, horizon=2) for each in np.split(series, [30])]
    models = []
    for windows in (
        jg.Windows.concat(parts),
        jg.Windows(series, length=4, horizon=2, groups=np.arange(80) >= 30),
    ):
        train, _ = windows.split(0.8)
        models.append(jg.standardized(mlp((4, 2), (2, 2)), train))
        jg.fit(models[-1], train, epochs=2, batch_size=16)
    assert_same_model(*models)


FRAME = pd.DataFrame({"a": np.arange(9.0), "b": 1.0}, pd.date_range("2024-01-01", periods=9))


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (FRAME, {"length": 4}, "parts 0 and 1 differ in length: 3 and 4"),
        (FRAME, {"on_nan": "skip"}, "differ in on_nan"),
        (FRAME, {"targets": "b"}, "differ in their targets"),
        (FRAME, {"time": None}, "differ in having times"),
        (FRAME[["b", "a"]], {}, "differ in their columns"),
        (FRAME[["a"]], {}, "differ in input_shape"),
        (FRAME[::2], {}, "differ in their step: '1 day' and '2 days'"),
        (FRAME.tz_localize("Asia/Tokyo"), {}, "one calendar"),
    ],
)
def test_parts_that_differ_are_refused(frame, options, message):
    usual = {"targets": "a", "length": 3, "horizon": 1, "time": "index"}
    with pytest.raises(ValueError, match=message):
        jg.Windows.concat([jg.Windows(FRAME, **usual), jg.Windows(frame, **usual | options)])


def test_concat_takes_a_list_of_windows():
    windows = jg.Windows(np.zeros(9), length=3, horizon=1)
    for parts, message in [([], "none"), (windows, "a list"), ([windows, FRAME], "a DataFrame")]:
        with pytest.raises((TypeError, ValueError), match=message):
            jg.Windows.concat(parts)
    with pytest.raises(ValueError, match="differ in having targets"):
        jg.Windows.concat([windows, windows.ahead()])
