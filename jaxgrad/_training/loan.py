"""A PyTorch optimizer and its scheduler, which a run borrows and hands back.

The run takes its steps by `torch_rules`, from a copy of the optimizer's state. Rates are staged
ahead of the steps, so the user's scheduler runs ahead too, and is moved back if the run ends early.
This file imports torch.
"""

import functools
import threading
from collections.abc import Hashable

import jax
import numpy as np
import torch

from jaxgrad._aten.model import Graph, arrays_of, definition_of, graph_with
from jaxgrad._base import checks
from jaxgrad._base.types import External, Json, Leaves, Model, Params
from jaxgrad._data.columns import to_numpy
from jaxgrad._engine.job import Job
from jaxgrad._engine.network import ParamSet
from jaxgrad._engine.placement import place
from jaxgrad._engine.watch import reach_of
from jaxgrad._models.origins import stand_ins
from jaxgrad._torch import live, modules, optimizers, schedulers
from jaxgrad._torch.adoption import modules_in
from jaxgrad._torch.noting import storage_of, storages_read
from jaxgrad._training.history import Monitor
from jaxgrad._training.optimizer import Optimizer
from jaxgrad._training.options import Options
from jaxgrad._training.torch_rules import RULES, GroupedUpdate, Member
from jaxgrad._training.with_gradient import paths_with_gradient


class Loan:
    """Making one checks the optimizer and the scheduler against the model, and changes nothing."""

    update: GroupedUpdate
    rates: "ScheduledRates"

    def __init__(self, model: Model, options: Options, monitor: Monitor | None) -> None:
        self._optimizer: External = options.optimizer
        self._placement = place(options.mesh)
        self.kind = optimizers.kind_of(self._optimizer)
        self._schedule = None
        if options.scheduler is not None:
            self._schedule = schedulers.schedule_of(options.scheduler, self._optimizer)
        self.waits_for_epochs = bool(self._schedule and self._schedule.plateau_mode)
        """Whether an epoch's rates depend on how the one before it went."""
        if self._schedule and self.waits_for_epochs:
            _require_same_direction(self._schedule, monitor)
        self._groups = _groups_by_tensor(self._optimizer, model)
        self._tensors: dict[str, torch.Tensor] = {}
        self._fingerprint: Hashable = None
        self.is_edited = False
        """Whether `on_epoch` has changed the optimizer's state or the members of its groups."""

    @property
    def summary(self) -> dict[str, Json]:
        unit = self._schedule and f"one that steps after each {self._schedule.unit}"
        return {"optimizer": f"PyTorch's {self.kind}", "scheduler": unit}

    def trained(self, job: Job, wrt: ParamSet, size: int, *, is_named: bool) -> ParamSet:
        """Those of `wrt` that the optimizer would update. It must hold all that the user named."""
        self._tensors = {
            prefix + path: tensor
            for prefix, module in modules_in(job.model)
            for path, tensor in module.named_parameters(remove_duplicate=False)
            if id(tensor) in self._groups
        }
        if is_named and (lacking := [path for path in wrt.paths if path not in self._tensors]):
            raise ValueError(
                f"wrt names {checks.listing(lacking, 3)}, which the optimizer does not hold. Add "
                "them to it, or leave wrt out, and the optimizer's parameters are trained."
            )
        # PyTorch passes over a parameter whose grad is None. One of zeros would be decayed.
        paths = self._tensors.keys() & paths_with_gradient(job, wrt, size)
        if not paths:
            raise ValueError(
                "The optimizer holds no parameter that gets a gradient: each is frozen, or the "
                "loss does not depend on it. Make it from the parameters that you mean to train."
            )
        pairs = zip(wrt.paths, wrt.indices, strict=True)
        return job.network.param_set([i for path, i in pairs if path in paths])

    def optimizer(self, params: Params, per_epoch: int) -> Optimizer:
        """The update rule for the parameters that are `trained`, with the state that they have."""
        rule, groups = RULES[self.kind], self._optimizer.param_groups
        numbers = {path: self._groups[id(self._tensors[path])] for path in params}
        members = tuple(Member(path, i, rule.moments(groups[i])) for path, i in numbers.items())
        self.update = GroupedUpdate(rule, members)
        self.rates = ScheduledRates(self._optimizer, self._schedule, self.update, per_epoch)

        zeros, counts, moments = functools.cache(np.zeros), [], []
        for path, _, names in members:
            count, found = optimizers.read_state(self._optimizer, self._tensors[path], path)
            shape, dtype = params[path].shape, jax.dtypes.canonicalize_dtype(params[path].dtype)
            counts.append(count)
            # Copies, since JAX takes its arrays never to change.
            own = {name: array.astype(dtype) for name, array in found.items()}
            moments.append({name: own.get(name, zeros(shape, dtype)) for name in names})
        start = self.update.joined(np.array(counts, np.int32), moments)
        key = self.kind, len(groups), tuple(map(tuple, members))
        return Optimizer(key, start, self.update, nested=list)

    def position(self) -> Json:
        """Of the scheduler and the groups' options, as they are now."""
        return schedulers.position_of(self._optimizer, self._schedule)

    def require_plain(self, position: Json) -> None:
        """For a run that will be saved."""
        if name := next(schedulers.streams_in(position), None):
            raise ValueError(
                f"The scheduler holds a {name}, whose state a checkpoint cannot save. Make its "
                "rates a function of its last_epoch, or train without a checkpoint."
            )

    def resume(self, epochs: int, position: Json, state: Leaves) -> None:
        """With what a checkpoint holds after so many epochs."""
        self.rates.move_to(position)
        self.rates.start_at(epochs)
        self.write(state)

    def write(self, state: Leaves) -> None:
        counts, moments = self.update.split(self._placement.fetch(list(state)))
        groups = self._optimizer.param_groups
        for member, count, own in zip(self.update.members, counts.tolist(), moments, strict=True):
            tensor = self._tensors[member.path]
            optimizers.write_state(self._optimizer, tensor, groups[member.group], count, own)

    def show(self, state: Leaves) -> None:
        """Before `on_epoch`, which may save the optimizer's state, or edit it."""
        self.write(state)
        self._fingerprint = optimizers.fingerprint(self._optimizer)

    def show_weights(self, model: External, arrays: Params) -> Params:
        """Gives the modules those that go with the state. Returns them as the modules hold them."""
        arrays = self._placement.fetch(arrays)
        shown: Params = {}
        for prefix, graph, origin in stand_ins(model):
            assert isinstance(graph, Graph)
            own = {path: arrays[prefix + path] for path in arrays_of(graph)}
            live.write_back(graph_with(definition_of(graph), own), origin.module)
            for path, tensor in modules.source_of(origin.module).tensors.items():
                if path in own:
                    shown[prefix + path] = to_numpy(path, tensor)
        return shown

    def look_for_edits(self) -> None:
        self.is_edited = optimizers.fingerprint(self._optimizer) != self._fingerprint


class ScheduledRates:
    """The rule's numbers for each group, at each step. A *tick* is a step of the scheduler.

    Each tick is taken once and in order, whichever thread asks first and however often.
    """

    def __init__(
        self,
        optimizer: External,
        schedule: schedulers.Schedule | None,
        update: GroupedUpdate,
        per_epoch: int,
    ) -> None:
        self._optimizer, self._schedule, self._rule = optimizer, schedule, update.rule
        self.shape = len(optimizer.param_groups), update.numbers_per_group
        self._steps_per_tick = 1 if schedule and schedule.unit == "step" else per_epoch
        self._ticks_per_epoch = per_epoch // self._steps_per_tick
        self._lock = threading.Lock()
        self._failure: Exception | None = None
        # For reading weights, which only code of the user's would do.
        self._is_watched = bool(
            schedule and reach_of(schedule.scheduler, up_to={id(optimizer)}).has_code
        )
        self.start_at(0)
        if not np.isfinite(np.array(self._rows, np.float64)).all():
            raise ValueError("An option of the optimizer, such as its lr, is not a finite number.")

    def start_at(self, epochs: int) -> Json:
        """Takes the user's objects to stand at the end of so many epochs. Gives that position."""
        self._first, self._rows = epochs * self._ticks_per_epoch, [self._row()]
        self._positions = {epochs: schedulers.position_of(self._optimizer, self._schedule)}
        self._is_ticking = self._schedule is not None
        return self._positions[epochs]

    def move_to(self, position: Json) -> None:
        """No tick follows, short of `start_at`. A stack may yet stage a network that has ended."""
        with self._lock:
            self._is_ticking = False
            schedulers.move_to(position, self._optimizer, self._schedule)

    def require_room(self, epochs: int) -> None:
        if self._schedule:
            self._schedule.require_room(epochs * self._ticks_per_epoch)
            self._schedule.warn_if_made_for_steps(epochs, self._steps_per_tick)

    def take(self, first: int, count: int) -> np.ndarray:
        ticks = np.arange(first, first + count) // self._steps_per_tick
        with self._lock:
            if not self._is_ticking:
                return np.broadcast_to(np.array(self._rows[-1], np.float64), (count, *self.shape))
            self._reach(int(ticks[-1]))
            rows = self._rows[ticks[0] - self._first : ticks[-1] + 1 - self._first]
        return np.array(rows, np.float64)[ticks - ticks[0]]

    def are_outdated(self) -> bool:
        return False  # The user's own scheduler is asked at each tick.

    def end_epoch(self, epochs: int, monitored: float) -> Json:
        """The position after so many epochs. Only their last step may be asked for again."""
        with self._lock:
            if self._schedule is None:
                return next(iter(self._positions.values()))
            tick = epochs * self._ticks_per_epoch
            self._reach(tick, *([monitored] if self._schedule.plateau_mode else []))
            del self._rows[: tick - 1 - self._first]
            self._first = tick - 1
            self._positions = {n: each for n, each in self._positions.items() if n >= epochs}
            return self._positions[epochs]

    def _reach(self, last: int, *monitored: float) -> None:
        assert self._schedule is not None
        for tick in range(self._first + len(self._rows), last + 1):
            if self._failure is not None:  # The scheduler may have been left in mid-step.
                raise self._failure
            try:
                self._tick(self._schedule, *monitored)
                self._rows.append(self._row())
            except Exception as error:
                self._failure = error
                raise
            if tick % self._ticks_per_epoch == 0:
                position = schedulers.position_of(self._optimizer, self._schedule)
                self._positions[tick // self._ticks_per_epoch] = position

    def _tick(self, schedule: schedulers.Schedule, *monitored: float) -> None:
        if not self._is_watched:
            schedule.step(*monitored)
            return
        with storages_read() as read:
            schedule.step(*monitored)
        if not read:
            return
        own: list[External] = []
        for _, tensor in optimizers.parameters_in(self._optimizer):
            own += tensor, tensor.grad, *self._optimizer.state.get(tensor, {}).values()
        if not read.isdisjoint(storage_of(each) for each in own if torch.is_tensor(each)):
            self._is_watched = False
            checks.warn(
                "The scheduler reads the weights, their gradients or the optimizer's state, but is "
                "stepped ahead of the training, so it sees old ones. Leave scheduler= out, and "
                "step it from on_epoch, where the weights and the state are up to date."
            )

    def _row(self) -> list[tuple[float, ...]]:
        # A group that `on_epoch` has added joins with the next plan.
        groups = self._optimizer.param_groups[: self.shape[0]]
        return [tuple(map(float, self._rule.of(group))) for group in groups]


def _groups_by_tensor(optimizer: External, model: Model) -> dict[int, int]:
    """The number of each parameter's group, by its id. Raises unless they are the model's."""
    own = {id(tensor) for _, module in modules_in(model) for tensor in module.parameters()}
    if not own:
        raise TypeError(
            f"PyTorch's {type(optimizer).__name__} trains a PyTorch module, but the model is a "
            f"{type(model).__name__} that holds none. Pass the module itself, or use an optax "
            "optimizer."
        )
    held = list(optimizers.parameters_in(optimizer))
    groups = {id(tensor): number for number, tensor in held}
    if not own & groups.keys():
        raise ValueError(
            "The optimizer holds none of the model's parameters, so it is another model's, or was "
            "made before they were replaced. Make it from this model's parameters()."
        )
    if others := [tuple(t.shape) for _, t in held if id(t) not in own and t.requires_grad]:
        raise ValueError(
            "The optimizer also holds tensors that are not the model's, with the shapes "
            f"{checks.listing(others, 3)}, and fit would not train them. Make them parameters of "
            'the module, for a loss\'s with loss="model", or leave them out of the optimizer.'
        )
    if len(groups) < len(held):
        raise ValueError(
            "The optimizer holds a parameter twice, so PyTorch would update it twice in each step. "
            "List each once, as model.parameters() does with a tied one."
        )
    return groups


def _require_same_direction(schedule: schedulers.Schedule, monitor: Monitor | None) -> None:
    best, name = (monitor.best, repr(monitor.name)) if monitor else ("min", "the loss")
    if schedule.plateau_mode != best:
        raise ValueError(
            f"ReduceLROnPlateau has mode={schedule.plateau_mode!r}, but it would be given {name}, "
            f"whose best is its {best}. Name the metric that it should follow in monitor=, or "
            f"give it mode={best!r}."
        )
