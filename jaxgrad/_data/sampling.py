"""What a pass over a DataLoader draws, and the generators that it draws from.

PyTorch's samplers hand out one Python integer at a time, which would take a tenth of a small step.
So for its own, the same calls to the same generators are made here, and their results kept whole.
"""

import json
import random
import sys
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxgrad._base.types import External, Json
from jaxgrad._data.columns import to_numpy
from jaxgrad._data.loaders import is_stream, is_torch


class Sampled(NamedTuple):
    """The batches of one pass."""

    indices: np.ndarray
    """Of the data set's items, one batch after the other."""
    sizes: np.ndarray


def sample(loader: External) -> Sampled:
    """Leaves every generator as a pass over the loader would, but reads no item."""
    sampler = sampler_of(loader)
    if not is_torch(sampler, "BatchSampler"):
        drawing = iter(sampler)  # It may draw at once, and then does so before the seed.
        draw_seed(loader.generator)
        batches = [np.ravel(to_numpy("The DataLoader's sampler", each)) for each in drawing]
        indices = np.concatenate([np.empty(0, np.int64), *batches]).astype(np.int64)
        return Sampled(indices, np.array([len(each) for each in batches], np.int64))
    draw_seed(loader.generator)
    indices, size = _order(sampler.sampler), sampler.batch_size
    whole, rest = divmod(len(indices), size)
    if sampler.drop_last or rest == 0:
        return Sampled(indices[: whole * size], np.full(whole, size))
    return Sampled(indices, np.append(np.full(whole, size), rest))


def pass_over(loader: External, *, is_first: bool) -> None:
    """Draws what a loop over the loader would, for rows that are read in another way."""
    if loader.persistent_workers and not is_first:  # They keep the seed that they began with.
        return
    if is_stream(loader):
        draw_seed(loader.generator)
    else:
        sample(loader)


def sampler_of(loader: External) -> External:
    """That of its batches."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def draw_seed(generator: External) -> int:
    """Each pass begins with this, for its workers, even if it has none."""
    torch = _torch()
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def seed_state(loader: External) -> int:
    """A checksum of the generator that the next pass will draw its seed from."""
    generator = loader.generator or _torch().default_generator
    return zlib.crc32(generator.get_state().numpy())


def _order(sampler: External) -> np.ndarray:
    torch, generator = _torch(), getattr(sampler, "generator", None)
    if is_torch(sampler, "SequentialSampler"):
        return np.arange(len(sampler))
    if is_torch(sampler, "RandomSampler") and not sampler.replacement:
        total, count = len(sampler.data_source), len(sampler)
        # It ends with one more shuffle, whether or not any of that is needed.
        shuffles = count // total + 1
        if generator is None:  # Nobody sees the state of this one afterwards.
            generator, shuffles = torch.Generator().manual_seed(draw_seed(None)), -(-count // total)
        orders = [_shuffled(total, generator) for _ in range(shuffles)]
        return orders[0][:count] if count <= total else np.concatenate(orders)[:count]
    if is_torch(sampler, "SubsetRandomSampler"):
        indices = to_numpy("The DataLoader's sampler", sampler.indices)
        return indices[_shuffled(len(indices), generator)]
    if is_torch(sampler, "WeightedRandomSampler"):
        arguments = sampler.weights, sampler.num_samples, sampler.replacement
        return torch.multinomial(*arguments, generator=generator).cpu().numpy()
    return np.fromiter(sampler, np.int64)


def _shuffled(count: int, generator: External) -> np.ndarray:
    device = "cpu" if generator is None else generator.device
    return _torch().randperm(count, generator=generator, device=device).cpu().numpy()


# For a checkpoint.


class _Generator(NamedTuple):
    get: Callable[[], Json]
    set: Callable[[Json], object]


def states(loader: External) -> dict[str, Json]:
    """Of all generators that a loader, its sampler or its transforms are likely to draw from."""
    return {name: each.get() for name, each in _generators(loader).items()}


def restore(loader: External, saved: dict[str, Json]) -> None:
    """The generators that `saved` does not name are left alone."""
    for name, each in _generators(loader).items():
        if name in saved:
            each.set(saved[name])


def _generators(loader: External) -> dict[str, _Generator]:
    torch, sampler = _torch(), sampler_of(loader)
    while hasattr(sampler, "sampler"):
        sampler = sampler.sampler

    def of_torch(generator: External) -> _Generator:
        def set_state(text: str) -> None:
            generator.set_state(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8))

        return _Generator(lambda: generator.get_state().numpy().tobytes().hex(), set_state)

    def numpy_state() -> Json:
        state = np.random.get_state(legacy=False)  # noqa: NPY002 (It is the user's.)
        return json.loads(json.dumps(state, default=np.ndarray.tolist))

    held = {
        "torch": torch.default_generator,
        "loader": loader.generator,
        "sampler": getattr(sampler, "generator", None),
    }
    return {
        "numpy": _Generator(numpy_state, np.random.set_state),
        "python": _Generator(
            random.getstate, lambda state: random.setstate((state[0], tuple(state[1]), state[2]))
        ),
        **{name: of_torch(g) for name, g in held.items() if isinstance(g, torch.Generator)},
    }


def _torch() -> External:
    return sys.modules["torch"]
