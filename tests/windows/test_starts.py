"""Runs of starts, against the plain array that they stand for."""

import numpy as np
import pytest

from jaxgrad._data.indices import spans
from jaxgrad._windows.starts import Starts, rows_read


@pytest.mark.parametrize("seed", range(30))
def test_starts_are_indexed_searched_and_cut_as_their_array_is(seed):
    rng = np.random.default_rng(seed)
    stride = int(rng.integers(1, 4))
    plain = np.flatnonzero(rng.random(90) < rng.choice([0, 0.2, 0.9, 1])) * stride + 2**33
    starts, rows = Starts.of(plain, stride), np.arange(-5, 290) + 2**33
    assert len(starts) == len(plain)
    for low, high in np.sort(rng.integers(0, 95, (9, 2))):
        np.testing.assert_array_equal(starts[low:high], plain[low:high])
    order = rng.permutation(len(plain))
    np.testing.assert_array_equal(starts[order], plain[order])
    np.testing.assert_array_equal(starts.searchsorted(rows), plain.searchsorted(rows))
    low, high = np.sort(rng.choice(rows, 8)).reshape(4, 2).T - [[0], [3]]
    is_in = ((plain >= low[:, None]) & (plain < high[:, None])).any(axis=0)
    np.testing.assert_array_equal(starts.within(low, high)[:], plain[is_in])


@pytest.mark.parametrize("seed", range(10))
def test_the_rows_that_windows_read_do_not_depend_on_the_slabs(seed):
    rng = np.random.default_rng(seed)
    plain, offsets = (
        np.flatnonzero(rng.random(70) < 0.1),
        [range(0, 9, 1 + seed % 3), range(11, 13)],
    )
    expected = np.isin(np.arange(90), plain[:, None] + [*offsets[0], *offsets[1]])
    for starts in (plain, Starts.of(plain, 1)):
        masks = rows_read(starts, offsets, spans(90, int(rng.integers(1, 40))))
        np.testing.assert_array_equal(np.concatenate(list(masks)), expected)
