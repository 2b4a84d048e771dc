"""Trains many planned networks: each on a thread, or in stacks."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import numpy as np
from flax import nnx

from jaxgrad._base import waiting
from jaxgrad._base.progress import Bar
from jaxgrad._base.settings import with_settings
from jaxgrad._base.types import Model
from jaxgrad._data.indices import spans
from jaxgrad._engine.feed import Residence
from jaxgrad._engine.placement import Placement
from jaxgrad._engine.stock import read_stock
from jaxgrad._models.origins import stand_ins
from jaxgrad._torch.adoption import parameters_of
from jaxgrad._training.checkpoint import Checkpoint, Folder, NetworkFile
from jaxgrad._training.history import Epoch, History
from jaxgrad._training.identity import RunIdentity
from jaxgrad._training.loop import Ending, running, train_network, train_stack
from jaxgrad._training.options import Options
from jaxgrad._training.plan import Plan
from jaxgrad._training.shared import Shared
from jaxgrad._training.stack import StackLayout

T = TypeVar("T")


def train_together(
    plans: Sequence[Plan],
    layout: StackLayout | None,
    folder: Folder | None,
    name: str,
    identity: Callable[[Plan], RunIdentity] = Plan.identity,
) -> list[Ending]:
    """With a `layout`, in stacks. No network's failure stops another. `name` is the bar's."""
    waiting.settle()  # Before any thread starts, or any file is made.
    slots, files = layout.slots if layout else 1, {}
    if folder is not None:
        shared = Shared()
        files = {p: NetworkFile(folder.path, p, identity(p), shared, slots) for p in plans}
        folder.admit(list(files.values()))
    # The longest start first. A stack takes as long as its longest, so like goes with like.
    ordered = sorted(plans, key=lambda plan: -plan.steps)
    groups = [ordered[part] for part in spans(len(plans), slots)]
    residence = Residence()

    def task(group: list[Plan], bar: Bar, cancelled: threading.Event) -> list[Ending]:
        own = [files.get(plan) for plan in group]
        if layout is None:
            return [_train_alone(group[0], own[0], residence, bar, cancelled)]
        return train_stack(group, own, layout, residence, bar, cancelled)

    with Bar(plans[0].options.progress, name, sum(p.steps for p in plans), "steps") as bar:
        tasks = [functools.partial(task, group, bar) for group in groups]
        futures = _side_by_side(tasks, layout.placement if layout else Placement())
    outcomes: dict[Plan, Ending] = {}
    for group, future in zip(groups, futures, strict=True):
        outcomes.update(zip(group, future.result(), strict=True))
    return [outcomes[plan] for plan in plans]


def first_failure(outcomes: Sequence[Ending], *, may_diverge: bool = False) -> Exception | None:
    """The error to raise, with a note of all the networks that failed."""
    errors = {
        i: error
        for i, (_, error) in enumerate(outcomes)
        if error and not (may_diverge and isinstance(error, FloatingPointError))
    }
    if not errors:
        return None
    first = errors[min(errors)]
    first.add_note(f"Of {len(outcomes)} networks, those at {list(errors)} failed.")
    return first


def _train_alone(
    plan: Plan, file: Checkpoint | None, residence: Residence, bar: Bar, cancelled: threading.Event
) -> Ending:
    history, error = History(np.empty(0), None, np.empty(0)), None
    try:
        with running(plan, file) as run:
            try:
                train_network(run, residence, bar, cancelled)
            finally:
                history = run.now.history
    except Exception as failure:
        error = failure
    return Ending(history, error)


def _side_by_side(
    tasks: Sequence[Callable[[threading.Event], T]], placement: Placement
) -> list[Future[T]]:
    """Runs tasks on threads, to their end. Ctrl-C sets the event that each is given."""
    cancelled, interrupts = threading.Event(), list[BaseException]()

    def run(task: Callable[[threading.Event], T]) -> T:
        try:
            if cancelled.is_set():
                raise KeyboardInterrupt
            return task(cancelled)
        except (KeyboardInterrupt, SystemExit) as interrupt:  # From `on_epoch`, it is for all.
            interrupts.append(interrupt)
            cancelled.set()
            raise

    pool = ThreadPoolExecutor(placement.concurrent_runs, "jaxgrad")
    try:
        futures = [pool.submit(with_settings(run), task) for task in tasks]
        while wait(futures, timeout=0.2).not_done:
            pass  # A wait without a limit would not see Ctrl-C on every system.
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
    if interrupts:
        raise interrupts[0]
    return futures


def for_threads(options: Options, lock: threading.Lock) -> Options:
    """Lets only the thread that holds `lock` into `on_epoch`."""
    on_epoch = options.on_epoch
    if on_epoch is None:
        return options

    def locked(epoch: Epoch) -> object:
        with lock:
            return on_epoch(epoch)

    return dataclasses.replace(options, on_epoch=locked)


def require_separate(models: Sequence[Model]) -> None:
    owners: dict[int, int] = {}
    for index, model in enumerate(models):
        for parameter in _parameters(model):
            if owners.setdefault(id(parameter), index) != index:
                raise ValueError(
                    f"Models {owners[id(parameter)]} and {index} share parameters, so they cannot "
                    "be trained apart. Build a new model for each."
                )


def _parameters(model: Model) -> list[object]:
    """Flax's walk over a model would be half of all that a stacked network costs the host."""
    reading = read_stock(model)
    if reading is None or any(stand_ins(model)):
        return parameters_of(model)
    return [each for each in reading.variables.values() if isinstance(each, nnx.Param)]
