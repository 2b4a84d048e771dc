"""`windows[i]`, and a `DataLoader` over a `Windows`."""

import copy

import numpy as np
import pandas as pd
import pytest

import jaxgrad as jg
from tests.helpers import assert_close, mlp, slow_except
from tests.windows.files import assert_same, mapped

SERIES = np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_an_item_is_a_plain_slice():
    windows = jg.Windows(SERIES, length=4, horizon=2)
    assert_same(list(windows), [(SERIES[i : i + 4], SERIES[i + 4 : i + 6]) for i in range(55)])
    assert_same(windows[-1], windows[np.uint8(54)])
    assert_same(windows.ahead()[0], SERIES[-4:])
    windows[0][0][:] = 7  # It is a copy.
    assert_same(windows[0][0], SERIES[:4])
    for index, error in [
        (55, IndexError),
        (-56, IndexError),
        (slice(3), TypeError),
        (1.0, TypeError),
        ("a", TypeError),
    ]:
        with pytest.raises(error):
            windows[index]
    with pytest.raises(TypeError, match="no array"):
        jg.losses(mlp(2), SERIES, windows)


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", slow_except([0], [0, 2]))
def test_a_loader_collates_the_items(workers, torch, tmp_path):
    labels = np.arange(60) % 3
    windows = jg.Windows(mapped(tmp_path, SERIES), labels, length=4, horizon=0, min_length=4)
    batches = list(torch.utils.data.DataLoader(windows, 16, num_workers=workers))
    assert [len(y) for _, y in batches] == [16, 16, 16, 9]
    x, y = batches[1]
    assert (x["past"].dtype, x["observed"].dtype, y.dtype) == (torch.float, torch.bool, torch.long)
    np.testing.assert_array_equal(x["past"], [SERIES[i : i + 4] for i in range(16, 32)])
    np.testing.assert_array_equal(y, labels[19:35])


@pytest.mark.parametrize("kind", slow_except(["plain"], ["plain", "memmap", "subset", "collated"]))
def test_fit_on_a_loader_is_pytorchs_own_loop(kind, torch, tmp_path):
    data, nn = torch.utils.data, torch.nn
    series = mapped(tmp_path, SERIES) if kind == "memmap" else SERIES
    items = jg.Windows(series, 0, length=4, horizon=2)
    items = data.Subset(items, range(50, 3, -1)) if kind == "subset" else items
    collate = (lambda batch: data.default_collate(batch)) if kind == "collated" else None
    seeded = lambda: torch.Generator().manual_seed(0)
    loader = lambda: data.DataLoader(items, 16, True, collate_fn=collate, generator=seeded())
    ours = nn.Sequential(nn.Flatten(), nn.Linear(8, 2))
    theirs, batches = copy.deepcopy(ours), loader()
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    for x, y in (*batches, *batches):
        optimizer.zero_grad()
        nn.functional.mse_loss(theirs(x), y).backward()
        optimizer.step()
    sgd = torch.optim.SGD(ours.parameters(), 0.1)
    history = jg.fit(ours, loader(), epochs=2, optimizer=sgd, validation=loader())
    assert_close(ours[1].weight.detach(), theirs[1].weight.detach())
    x, y = next(iter(data.DataLoader(items, len(items))))
    losses = (theirs(x) - y).square().mean(1).detach()
    assert_close(jg.losses(ours, loader()), losses)
    assert_close(history.val_loss[-1], losses.mean())


@pytest.mark.slow
def test_a_loader_keeps_the_masks_and_a_models_codes(torch):
    frame = pd.DataFrame({"v": SERIES[:, 0], "kind": list("abc") * 20})
    frame.loc[::7, "v"] = np.nan
    make = lambda frame: jg.Windows(frame, "v", length=4, horizon=2, on_nan="mask")
    windows, later = make(frame), make(frame[1:].reset_index(drop=True))
    assert windows.categories != later.categories
    model = mlp(windows.input_shape, 2, batch_norm=False)
    jg.fit(model, torch.utils.data.DataLoader(windows, 16), epochs=3, learning_rate=0.1)
    losses = jg.losses(model, torch.utils.data.DataLoader(later, 16, shuffle=True))
    assert_close(losses, jg.losses(model, windows)[1:])


def test_privacy_is_not_voided_by_wrapping_windows(torch):
    pytest.importorskip("dp_accounting")
    data, overlapping = torch.utils.data, jg.Windows(SERIES, length=4, horizon=2)
    apart = jg.Windows(SERIES, length=4, horizon=2, stride=6)
    for x, message in [
        (data.DataLoader(overlapping, 4), "overlap"),
        (data.Subset(overlapping, range(9)), "overlap"),
        (data.ConcatDataset([overlapping]), "Pass the Windows itself"),
        (data.DataLoader(overlapping, 4, collate_fn=lambda b: data.default_collate(b)), "itself"),
        (jg.Windows.concat([apart, apart]), "the same data"),
    ]:
        with pytest.raises(ValueError, match=message):
            privacy = jg.Privacy(clip=1.0, delta=1e-5, noise=1.0)
            jg.fit(mlp((4, 2), (2, 2), batch_norm=False), x, epochs=1, privacy=privacy)
