"""Windows of a memmap: equal to plain slices, and to the same windows in memory, with no copy."""

import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg
from jaxgrad._data import indices
from jaxgrad._training import plan
from jaxgrad._windows.rows import WindowRows
from tests.helpers import assert_close, assert_same_model, mlp, slow_except
from tests.windows.files import assert_holds, assert_same, mapped, options_for, recording, sliced
from tests.windows.test_masks import ROLES, panel

KINDS = ["raise", "skip", "ffill", "mask"]


def everything(windows):
    return windows[np.arange(len(windows))], windows.starts, windows.dropped


def measured(windows):
    """What `standardized` and a checkpoint read."""
    rows = WindowRows(windows)
    slabs = rows.channels(targets=True), rows.channels(targets=False)
    digest = b"".join(slab.tobytes() for each in rows.contents() for slab in each)
    return *(np.concatenate(list(each)) for each in slabs), digest


@pytest.mark.parametrize("seed", slow_except(range(8), range(48)))
def test_a_memmap_gives_the_windows_of_plain_slicing(seed, tmp_path, monkeypatch):
    rng, on_nan = np.random.default_rng(seed), KINDS[seed % 4]
    monkeypatch.setattr(indices, "_SLAB_VALUES", int(rng.integers(9, 200)))
    options, series = options_for(rng, on_nan), recording(rng, on_nan)
    expected = sliced(series, **options)
    wide = np.column_stack([series[:, 1], -series[:, 0], series[:, 2], series[:, 0]])
    forms = [
        (series, 0, None),
        (np.asfortranarray(series, ">f8"), 0, None),
        (wide, 3, [3, 0, 2]),
        (np.rec.fromarrays(series.T, formats="f4,f8,f2", names="a,b,c"), "a", None),
    ]
    for array, target, inputs in forms:
        for data in (array, mapped(tmp_path, array)):
            windows = jg.Windows(data, target, inputs=inputs, **options)
            assert windows._source.is_streamed == (data is not array)
            assert_holds(windows, expected)
    before, after = windows.split(70)
    assert_holds(before, [each for each in expected if each[2][-1] < 70])
    assert_holds(after, [each for each in expected if each[2][0] >= 70])
    _, test = windows.folds(2, 6)[0]
    is_tested = lambda rows: len(series) - 12 <= rows[0] and rows[-1] < len(series) - 6
    assert_holds(test, [each for each in expected if is_tested(each[2])])
    known = series[70:][:, [0]]
    np.testing.assert_array_equal(measured(after)[0], known)


@pytest.mark.filterwarnings("ignore:ahead.. leaves out", "ignore:.* series end before")
@pytest.mark.parametrize("seed", slow_except([2], range(9)))
def test_records_with_ids_times_and_categories_are_as_in_memory(seed, tmp_path):
    rng = np.random.default_rng(seed)
    frame = panel(rng).sample(frac=1, random_state=seed)
    records = frame.assign(kind=rng.integers(0, 3, len(frame))).to_records(index=False)
    options = ROLES | options_for(rng, KINDS[1 + seed % 3]) | {"length": 3, "stride": 1}
    options |= {"categorical": "kind", "min_length": 2 if seed % 2 else None}

    def results(data):
        windows = jg.Windows(data, "sold", **options)
        parts = [windows, *windows.split("2024-01-20"), *windows.folds(2, 5)[0]]
        ahead = [windows.ahead(), windows.ahead(cutoff="2024-01-25")]
        tables = [each.to_frame(np.zeros((len(each), *each.target_shape))) for each in ahead]
        return (
            list(map(everything, parts + ahead)),
            measured(parts[1]),
            [t.to_csv() for t in tables],
        )

    assert_same(results(mapped(tmp_path, records)), results(records))


@pytest.mark.parametrize("on_nan", slow_except(["raise"], ["raise", "mask"]))
def test_training_scores_and_checkpoints_are_as_in_memory(on_nan, tmp_path, host_or_accelerator):
    series = recording(np.random.default_rng(0), on_nan)
    found = []
    for data in (series, mapped(tmp_path, series)):
        windows = jg.Windows(data, 0, length=6, horizon=2, on_nan=on_nan)
        train, val = windows.split(0.7)
        network = mlp(windows.input_shape, 2, batch_norm=False)
        model = jg.standardized(network, train, per_window=on_nan == "mask")
        options = {"epochs": 2, "batch_size": 16, "validation": val}
        history = jg.fit(model, train, checkpoint=tmp_path / f"run{len(found)}", **options)
        scores = jg.grad_norms(model, val, subset=[5, 0, 3]).norm
        found.append((model, history.val_loss, scores, jg.predict(model, windows.ahead())))
    assert_same_model(found[0][0], found[1][0], atol=1e-5)
    for ours, theirs in zip(found[1][1:], found[0][1:], strict=True):
        assert_close(ours, theirs)

    # The memmap resumes the run that was begun in memory, and refuses it once the file differs.
    def resume(data):
        train, val = jg.Windows(data, 0, length=6, horizon=2, on_nan=on_nan).split(0.7)
        network = mlp(train.input_shape, 2, batch_norm=False)
        model = jg.standardized(network, original, per_window=on_nan == "mask")
        jg.fit(model, train, checkpoint=tmp_path / "run0", **options | {"validation": val})
        return model

    original = train
    assert_same_model(resume(data), found[0][0])
    with pytest.raises(ValueError, match="other data"):
        resume(mapped(tmp_path, series + 1))


@pytest.mark.slow
def test_a_stack_a_mesh_and_a_computed_shuffle_are_as_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "MOST_LISTED_WINDOWS", 10)
    series, mesh = (
        np.sin(np.arange(99.0)),
        jax.make_mesh((2,), ("rows",), devices=jax.devices()[:2]),
    )
    found = []
    for data in (series, mapped(tmp_path, series)):
        windows = jg.Windows(data, length=4, horizon=1)
        models = [mlp(4, 1, seed, batch_norm=False) for seed in range(3)]
        options = {"epochs": 2, "batch_size": 16, "validation": range(20)}
        jg.fit_many(models[:2], windows, stack=True, **options)
        jg.fit(models[2], windows, mesh=mesh, **options)
        found.append(models)
    for ours, theirs in zip(*found, strict=True):
        assert_same_model(ours, theirs, atol=1e-5)


def test_batch_reads_a_memmap_under_jit(tmp_path):
    windows = jg.Windows(mapped(tmp_path, np.arange(10.0)), length=3, horizon=2)
    x, y = jax.jit(lambda w, i: w.batch(i))(windows, jnp.array([5, 6, -1]))
    assert x[0].tolist() == [5, 6, 7] and y[0].tolist() == [8, 9]
    assert np.isnan(x[1:]).all() and np.isnan(y[1:]).all()
    assert_same(jax.vmap(windows.batch)(jnp.array([2, 0])), windows.batch([2, 0]))
    assert_same(everything(pickle.loads(pickle.dumps(windows))), everything(windows))


def test_bad_values_in_a_memmap_are_named(tmp_path):
    series = np.zeros((300, 2))
    for value, message in [(np.nan, "NaN at row 250, column 1"), (1e300, r"1e\+300 at row 250")]:
        series[250, 1] = value
        with pytest.raises(ValueError, match=message):
            jg.Windows(mapped(tmp_path, series), length=3, horizon=1)
    labels = mapped(tmp_path, np.arange(300) // 100)
    with pytest.raises(ValueError, match="targets has 2 at row 200"):
        windows = jg.Windows(np.zeros(300), labels, length=3, horizon=0)
        jg.losses(mlp(3, 2), windows, loss="cross_entropy")


@pytest.mark.parametrize(
    "options", slow_except([{}], [{}, {"on_nan": "mask", "min_length": 2}, {"on_nan": "ffill"}])
)
def test_nothing_is_held_for_each_row_of_a_narrow_series(options, tmp_path, monkeypatch):
    monkeypatch.setattr(indices, "_SLAB_VALUES", 2**12)
    series = np.sin(np.arange(2**21, dtype=np.float32))
    series[::50_000] = np.nan if options else 0
    file = mapped(tmp_path, series[:, None])

    def use(data):
        halves = [jg.Windows(half, 0, length=8, horizon=2, **options) for half in np.split(data, 2)]
        train, _ = jg.Windows.concat(halves).folds(2, 99)[0]
        jg.standardized(mlp(train.input_shape, 2), train, per_window=True)
        return sum(len(each) for each in WindowRows(train).contents())

    use(file[:9000])  # What is allocated only once does not count.
    tracemalloc.start()
    try:
        use(file)
        assert tracemalloc.get_traced_memory()[1] < len(series)  # Under one byte for each row.
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_rows_past_the_range_of_int32(tmp_path):
    file = np.memmap(tmp_path / "sparse", np.int8, "w+", shape=2**31 + 100)  # It takes no disk.
    file[-5:] = [1, 2, 3, 4, 5]
    windows = jg.Windows(file, length=3, horizon=2, min_length=2)
    _, test = windows.folds(1)[0]
    assert len(windows) == 2**31 + 97 and test.starts.tolist() == [2**31 + 95]
    for x, y in (windows[-1], test[0]):
        assert x["past"].tolist() == [1, 2, 3] and y.tolist() == [4, 5]
    assert windows.ahead(cutoff=2**31 + 98)[0]["past"].tolist() == [2, 3, 4]
