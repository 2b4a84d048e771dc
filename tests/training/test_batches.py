import functools

import numpy as np
import pytest

from jaxgrad._training.batches import ComputedBatches, EvenBatches


@pytest.mark.parametrize("seed", range(30))
def test_batches_are_even_and_cover_each_row_once(seed):
    rng = np.random.default_rng(seed)
    n, size = int(rng.integers(1, 300)), int(rng.integers(1, 70))
    batches = EvenBatches(n, size, True, seed)
    steps = -(-n // size)
    for epoch in (0, 1, 9999):
        _, at, sizes, *_ = batches.draw(range(epoch * steps, (epoch + 1) * steps), batches.orders)
        assert at.shape == (steps, size) and at.min() >= 0 and at.max() < n
        assert sorted(at[np.arange(size) < sizes[:, None]]) == list(range(n))
        assert np.ptp(sizes) <= 1


@pytest.mark.parametrize(("n", "size"), [(1, 3), (7, 7), (50, 8), (20_000, 999), (70_000, 4096)])
def test_a_short_run_draws_the_batches_that_a_long_one_begins_with(n, size):
    batches = EvenBatches(n, size, True, 5)
    for total in (batches.per_epoch, batches.steps_per_group + 2 * batches.per_epoch):
        short = batches.draw(range(total), functools.partial(batches.orders, steps=total))
        np.testing.assert_array_equal(short.at, batches.draw(range(total), batches.orders).at)


@pytest.mark.parametrize(("n", "size"), [(1, 3), (7, 7), (50, 8), (20_000, 999), (70_000, 4096)])
def test_batches_are_drawn_as_checkpoints_assume(n, size):
    """The definition, a step at a time: epochs are shuffled in groups, each from its own seed."""
    per_epoch, per_group = -(-n // size), min(max(2**15 // n, 1), 512)
    steps = range(per_epoch * per_group - 1, per_epoch * (per_group + 2))  # Across two groups.
    batches = EvenBatches(n, size, True, 5)
    for step, at, count in zip(steps, *batches.draw(steps, batches.orders)[1:3], strict=True):
        epoch, batch = divmod(step, per_epoch)
        rng = np.random.default_rng([5, epoch // per_group])
        order = rng.permuted(np.tile(np.arange(n), (per_group, 1)), axis=1)[epoch % per_group]
        start, stop = batch * n // per_epoch, (batch + 1) * n // per_epoch
        assert at.tolist() == order[np.arange(start, start + size) % n].tolist()
        assert count == stop - start


@pytest.mark.parametrize("seed", range(10))
def test_a_computed_shuffle_covers_each_row_once_wherever_the_run_is_cut(seed):
    rng = np.random.default_rng(seed)
    n, size = int(rng.integers(1, 3000)), int(rng.integers(1, 70))
    draws, steps = ComputedBatches(n, size, True, seed).draws(0, 0), -(-n // size)
    ((_, at, sizes, *_),) = draws.draw(range(2 * steps))
    first, second = at[np.arange(size) < sizes[:, None]].reshape(2, n)
    assert sorted(first) == sorted(second) == list(range(n)) != first.tolist() != second.tolist()
    np.testing.assert_array_equal(
        draws.draw(range(steps - 1, steps + 1))[0].at, at[steps - 1 :][:2]
    )

    computed, listed = (
        kind(n, size, False, 0).draws(9, 0) for kind in (ComputedBatches, EvenBatches)
    )
    np.testing.assert_array_equal(computed.draw(range(9))[0].at, listed.draw(range(9))[0].at)


def test_a_computed_shuffle_of_billions_is_uniform_and_never_changes():
    n = 5 * 10**9
    at = ComputedBatches(n, 256, True, 0).draws(0, 0).draw(range(400))[0].at.ravel()
    # Pairs of neighbours, in 10 x 10 cells. Chi-squared passes 150 once in a thousand times.
    for digits in (at * 10 // n, at % 10):
        counts = np.bincount(10 * digits[::2] + digits[1::2])
        assert np.sum((counts - 512) ** 2 / 512) < 150
    assert at[:3].tolist() == [3029161153, 2206805694, 4062712660]  # Checkpoints assume it.
