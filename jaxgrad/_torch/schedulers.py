"""A scheduler of torch.optim.lr_scheduler: when it is stepped, and where it stands.

Its own `step` makes the rates, so a subclass of the user's works as PyTorch's do. Its *position* is
its attributes and the options of its optimizer's groups, as JSON. That is what a run goes back to
when it has stepped too far, and what a checkpoint holds. `state_dict` serves neither: it has the
user's objects in it, and lacks the groups.
"""

import collections
import contextlib
import dis
import functools
import inspect
import itertools
import random
import types
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from jaxgrad._base import checks
from jaxgrad._base.types import External, Json
from jaxgrad._torch import compat

_CYCLES = lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR
_PLAIN = type(None), bool, int, float, str
_ARRAYS = torch.Tensor, np.ndarray, np.generic
_SEQUENCES = list, tuple, collections.deque
_CODE = types.FunctionType, types.MethodType, functools.partial, type, nn.Module
_OPERATORS = "BINARY_OP", "COMPARE_OP"
_STREAMS = Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.Generator


class Schedule(NamedTuple):
    scheduler: External
    unit: str
    """It is stepped after each "step" or "epoch"."""
    is_unit_given: bool

    @property
    def plateau_mode(self) -> str | None:
        """For one that is stepped with the monitored value, "min" or "max"."""
        is_plateau = isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
        return self.scheduler.mode if is_plateau else None

    def step(self, *value: float) -> None:
        compat.note_step(self.scheduler.optimizer)
        self.scheduler.step(*value)

    def warn_if_made_for_steps(self, epochs: int, per_epoch: int) -> None:
        """A loop shows what a scheduler counts by where it steps it. `fit` has to guess."""
        if self.is_unit_given or self.unit == "step" or per_epoch == 1:
            return
        if not any(group["lr"] for group in self.scheduler.optimizer.param_groups):
            sign = "its rate is 0 for all of the first"
        elif _length_of(self.scheduler) == epochs * per_epoch:
            sign = f"it lasts {epochs * per_epoch:,} of them, which is the run's number of steps"
        else:
            return
        checks.warn(
            f"The {type(self.scheduler).__name__} is stepped after each epoch, and {sign}. If it "
            'counts steps, pass scheduler=(scheduler, "step"), and otherwise (scheduler, "epoch").'
        )

    def require_room(self, count: int) -> None:
        """A one-cycle schedule raises once it is past its end, which may be hours into a run."""
        for cycle, last in _last_steps(self.scheduler, count):
            if last > cycle.total_steps:
                raise ValueError(
                    f"The OneCycleLR has total_steps={cycle.total_steps:,}, but this run would "
                    f"take it to {last:,}: it steps the scheduler after each {self.unit}, "
                    f"{count:,} times. Make a new scheduler with enough steps."
                )


def schedule_of(given: External, optimizer: optim.Optimizer) -> Schedule:
    """For `fit`'s argument. Raises if it cannot be followed."""
    is_pair = isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], str)
    scheduler = given[0] if is_pair else given
    name = type(scheduler).__name__
    if not isinstance(scheduler, lr_scheduler.LRScheduler):
        if isinstance(scheduler, type):
            raise TypeError(f"scheduler is the class {scheduler.__name__}. Pass an instance.")
        raise TypeError(
            'scheduler must be one of torch.optim.lr_scheduler\'s, or (scheduler, "step"), but got '
            f"a {name}. Join several in a ChainedScheduler, or step yours from on_epoch."
        )
    if scheduler.optimizer is not optimizer:
        raise ValueError(
            f"The {name} belongs to another optimizer, whose rates fit would not use. Make it for "
            "the one that you pass as optimizer."
        )
    if is_pair:
        unit = checks.choice("The scheduler's unit", given[1], ("step", "epoch"))
    else:
        unit = "step" if _has_cycle(scheduler) else "epoch"
    schedule = Schedule(scheduler, unit, is_pair)
    if schedule.plateau_mode and unit == "step":
        raise ValueError(f'{name} judges whole epochs, so pass it without "step".')
    try:
        inspect.signature(scheduler.step).bind(*([0.0] if schedule.plateau_mode else []))
    except TypeError as error:
        raise TypeError(f"fit cannot call {name}.step ({error}). Step it from on_epoch.") from None
    return schedule


def _has_cycle(scheduler: External) -> bool:
    return isinstance(scheduler, _CYCLES) or any(map(_has_cycle, compat.schedulers_in(scheduler)))


def _length_of(scheduler: External) -> int:
    """The steps after which a cosine, linear or polynomial schedule has run out, or else 0."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        *_, start = 0, *compat.milestones_of(scheduler)
        return start + _length_of(compat.schedulers_in(scheduler)[-1])
    return getattr(scheduler, "T_max", getattr(scheduler, "total_iters", 0))


def _last_steps(scheduler: External, count: int) -> Iterator[tuple[External, int]]:
    """Each OneCycleLR in a scheduler, with its `last_epoch` after `count` steps of the whole."""
    parts = compat.schedulers_in(scheduler)
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        now, end = scheduler.last_epoch, scheduler.last_epoch + count
        turns = itertools.pairwise([0, *compat.milestones_of(scheduler), end + 1])
        for part, (first, stop) in zip(parts, turns, strict=True):
            last = min(end, stop - 1)
            if last > now and isinstance(part, lr_scheduler.OneCycleLR):
                yield part, last - first  # Its turn starts it from 0.
    elif isinstance(scheduler, lr_scheduler.OneCycleLR):
        if type(scheduler).step is lr_scheduler.OneCycleLR.step:  # Another may stop at the end.
            yield scheduler, scheduler.last_epoch + count
    else:
        for part in parts:
            yield from _last_steps(part, count)


# Positions.


def position_of(optimizer: optim.Optimizer, schedule: Schedule | None) -> Json:
    groups = [_described(_options_of(group)) for group in optimizer.param_groups]
    return {"groups": groups, "scheduler": _described(schedule and schedule.scheduler)}


def move_to(position: Json, optimizer: optim.Optimizer, schedule: Schedule | None) -> None:
    # A call that resumes a run may lack a group that `on_epoch` had added.
    for group, saved in zip(optimizer.param_groups, position["groups"], strict=False):
        group.update(_restored(_options_of(group), saved))
    _restored(schedule and schedule.scheduler, position["scheduler"])


def streams_in(position: Json) -> Iterator[str]:
    """The class of each iterator or random generator, whose own state a position lacks."""
    match position:
        case {"stream": str(name)}:
            yield name
        case dict():
            yield from streams_in(list(position.values()))
        case list():
            for each in position:
                yield from streams_in(each)


def _options_of(group: dict[str, External]) -> dict[str, External]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _entries(value: External) -> dict[str, External] | None:
    """Where a dict, a scheduler or a callable object such as a `lr_lambda` has its state."""
    if isinstance(value, dict):
        return value if all(type(key) is str for key in value) else None
    if isinstance(value, lr_scheduler.LRScheduler) or (
        callable(value) and not isinstance(value, _CODE)
    ):
        return getattr(value, "__dict__", None)
    return None


def _described(value: External, within: tuple[int, ...] = ()) -> Json:
    """`within` has the ids of what holds `value`, since it may refer back to those."""
    if type(value) in _PLAIN:
        return value
    if id(value) in within:
        return {"class": type(value).__name__}
    within = (*within, id(value))
    if isinstance(value, _SEQUENCES):
        return [_described(each, within) for each in value]
    if isinstance(value, _ARRAYS):
        return value.tolist()
    if isinstance(value, _STREAMS):
        return {"stream": type(value).__name__}
    if (entries := _entries(value)) is None:
        return {"class": type(value).__name__, "settings": _described(_settings(value), within)}
    described = {name: _described(each, within) for name, each in entries.items()}
    return {"class": type(value).__name__, "entries": described}


def _settings(value: External) -> list[object]:
    """What tells one function, or one set of milestones, from another. It is never restored."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    owners = []
    if isinstance(value, types.MethodType):
        value, owners = value.__func__, [value.__self__]
    if not isinstance(value, types.FunctionType):
        return []
    code, found = value.__code__, [*owners, *(value.__defaults__ or ())]
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found.append(cell.cell_contents)
    found += *code.co_consts, *code.co_names, *map(value.__globals__.get, code.co_names)
    words = [each for each in (*code.co_names, *code.co_consts) if type(each) is str]
    for each in list(found):  # As in `args.warmup` or `config["warmup"]`.
        found += map((each if type(each) is dict else getattr(each, "__dict__", {})).get, words)

    def counts(each: External) -> bool:
        if isinstance(each, types.FunctionType):  # A helper, and not a library's function.
            return each.__globals__ is value.__globals__
        if type(each) in (list, tuple):  # Milestones. A list that is appended to is a log.
            return "append" not in words and all(type(item) in (int, float) for item in each)
        return type(each) in _PLAIN and each is not None

    return [*filter(counts, found), *_operators_in(code)]


@functools.lru_cache(64)
def _operators_in(code: types.CodeType) -> tuple[str, ...]:
    """By their signs, which all versions of Python share."""
    steps = [each for each in dis.get_instructions(code) if each.opname in _OPERATORS]
    signs = (each.argrepr.removeprefix("bool(").rstrip(")") for each in steps)
    return tuple(sign for sign in signs if sign != "[]")


def _restored(value: External, saved: Json, within: tuple[int, ...] = ()) -> External:
    """`value` as it was described. A dict, a scheduler or a tensor is changed in place."""
    if _described(value, within) == saved:
        return value
    within = (*within, id(value))
    if isinstance(saved, dict):
        if value is None and saved.get("class") == "dict":
            value = {}
        if "entries" in saved and (entries := _entries(value)) is not None:
            for name in entries.keys() - saved["entries"].keys():
                del entries[name]
            for name, each in saved["entries"].items():
                entries[name] = _restored(entries.get(name), each, within)
        return value
    if isinstance(value, torch.Tensor) and saved is not None and np.shape(saved) == value.shape:
        with torch.inference_mode():
            value.copy_(torch.tensor(saved, dtype=value.dtype, device="cpu"))
        return value
    if not isinstance(saved, list):
        return saved
    if isinstance(value, np.ndarray):
        return np.array(saved, value.dtype)
    # A new list, since a SequentialLR shares one with whichever part has its turn.
    own = itertools.chain(value if isinstance(value, _SEQUENCES) else (), itertools.repeat(None))
    items = [_restored(a, b, within) for b, a in zip(saved, own, strict=False)]
    if isinstance(value, collections.deque):
        return collections.deque(items, value.maxlen)
    return tuple(items) if isinstance(value, tuple) else items
