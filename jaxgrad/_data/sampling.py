"""What a pass over a DataLoader draws, and the generators that it draws from.

PyTorch's samplers hand out one Python integer at a time, which would take a tenth of a small step.
So for its own, the same calls to the same generators are made here, and their results kept whole.
"""

import contextlib
import json
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxgrad._base.types import External, Json
from jaxgrad._data.columns import to_numpy
from jaxgrad._data.torch_data import imported_torch, is_stream, is_torch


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
        return Sampled(_joined(batches), np.array([len(each) for each in batches], np.int64))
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


def reachable(loader: External, *, draw: bool = False) -> np.ndarray | None:
    """The positions that it can hand out, in rising order, or None if that is all of them.

    A sampler of the user's own shows them only if it is run, which `draw` allows.
    """
    if is_stream(loader):
        return None
    sampler = sampler_of(loader)
    while is_torch(sampler, "BatchSampler"):
        sampler = sampler.sampler
    if is_torch(sampler, "SequentialSampler") or is_torch(sampler, "RandomSampler"):
        positions = np.arange(len(sampler.data_source))
    elif is_torch(sampler, "WeightedRandomSampler"):
        positions = np.flatnonzero(to_numpy("weights", sampler.weights))
    elif is_torch(sampler, "SubsetRandomSampler"):
        positions = _positions_in(sampler.indices)
    elif is_torch(sampler, "DistributedSampler"):  # A mesh gives each process its share.
        return None
    elif draw or isinstance(sampler, Sequence) or hasattr(sampler, "__array__"):
        positions = _positions_in(sampler)
    else:
        return None
    total = len(loader.dataset)
    positions = np.sort(np.where(positions < 0, positions + total, positions))
    return None if np.array_equal(positions, np.arange(total)) else positions


def sampler_of(loader: External) -> External:
    """That of its batches."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def draw_seed(generator: External) -> int:
    """Each pass begins with this, for its workers, even if it has none."""
    torch = imported_torch()
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def seed_state(loader: External) -> int:
    """A checksum of the generator that the next pass will draw its seed from."""
    generator = loader.generator or imported_torch().default_generator
    return zlib.crc32(generator.get_state().numpy())


def _order(sampler: External) -> np.ndarray:
    """`list(sampler)`, as an array."""
    torch, generator = imported_torch(), getattr(sampler, "generator", None)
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
    return imported_torch().randperm(count, generator=generator, device=device).cpu().numpy()


def _positions_in(sampler: Iterable[External]) -> np.ndarray:
    """It may give them one by one, or in batches."""
    batches = [sampler] if hasattr(sampler, "__array__") else sampler
    return _joined(np.ravel(to_numpy("sampler", each)) for each in batches)


def _joined(batches: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *batches]).astype(np.int64)


# The generators' states, as JSON, since a checkpoint keeps them.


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


@contextlib.contextmanager
def undoing_draws(loader: External, held: Iterable[object]) -> Iterator[None]:
    """For a look at its items, which the user's own loop would not have taken.

    The generators among `held` are set back too.
    """
    before = states(loader)
    own = [(each.set, each.get()) for each in map(_own_generator, held) if each]
    try:
        yield
    finally:
        for set_state, state in own:
            set_state(state)
        after = states(loader)
        restore(loader, {name: state for name, state in before.items() if state != after[name]})


def _own_generator(held: External) -> _Generator | None:
    kind = type(held)  # `isinstance` would run a proxy's own code.
    if kind is random.Random:
        return _Generator(held.getstate, held.setstate)
    if kind is np.random.RandomState:
        return _Generator(lambda: held.get_state(legacy=False), held.set_state)
    if kind is np.random.Generator:
        bits = held.bit_generator
        return _Generator(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if kind is imported_torch().Generator:
        return _Generator(held.get_state, held.set_state)
    return None


def _generators(loader: External) -> dict[str, _Generator]:
    torch, sampler = imported_torch(), sampler_of(loader)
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
