"""Training independent networks at the same time."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

from flax import nnx

from jaxgrad._data.inputs import Inputs, as_rows
from jaxgrad._data.machine import cores
from jaxgrad._engine.placement import Placement
from jaxgrad._engine.progress import Bar
from jaxgrad._engine.residence import Residence
from jaxgrad._engine.settings import with_settings
from jaxgrad._surroundings import entry_point
from jaxgrad._torch.adoption import is_torch_module, parameters_of
from jaxgrad._training.history import Epoch, History
from jaxgrad._training.loop import Run
from jaxgrad._training.options import Options, passed_on
from jaxgrad._types import ArrayData, Model, Subset

T = TypeVar("T")


@entry_point
def fit_many(
    models: Iterable[Model],
    x: Inputs,
    y: ArrayData | None = None,
    *,
    subsets: Iterable[Subset | None] | None = None,
    **fit_options: Any,
) -> list[History]:
    """Trains independent models side by side, one to a core, each with the result of `fit`.

    If one fails, the others are still trained before its error is raised.

    Args:
        models: The models, which may not share variables.
        subsets: For each model, its rows as indices or a mask, or None for all.
        **fit_options: Those of `fit`, except `subset`, `checkpoint` and `mesh`. `on_epoch` is
            called from worker threads, one call at a time, and stops only its own model.

    Example:
        >>> models = [jg.MLP(2, 1, rngs=nnx.Rngs(seed)) for seed in range(2)]
        >>> histories = jg.fit_many(models, x, y, subsets=[x[:, 0] < 0.6, x[:, 0] > 0.4], epochs=2)
        >>> len(histories)
        2
    """
    if "subset" in fit_options:
        raise TypeError("fit_many does not take subset=. Pass subsets=, with one for each model.")
    options = for_threads(passed_on("fit_many", fit_options, ("subset", "checkpoint", "mesh")))
    is_list = isinstance(models, nnx.List) or type(models).__name__ == "ModuleList"
    if (isinstance(models, nnx.Module) or is_torch_module(models)) and not is_list:
        raise TypeError("models must be a list of models. For one, use fit.")
    models = list(models)
    subsets = [None] * len(models) if subsets is None else list(subsets)
    if len(subsets) != len(models):
        raise ValueError(f"There are {len(models)} models, but {len(subsets)} subsets.")
    require_separate(models)

    rows = as_rows(x, y)
    residence = Residence()
    runs = [
        Run(model, rows, None, dataclasses.replace(options, subset=subset), index)
        for index, (model, subset) in enumerate(zip(models, subsets, strict=True))
    ]
    steps = [run.steps for run in runs]
    with Bar(options.progress, "fit_many", sum(steps), "steps") as bar:
        return side_by_side(
            [functools.partial(run.train, bar, residence=residence) for run in runs], steps
        )


def side_by_side(tasks: Sequence[Callable[[threading.Event], T]], costs: Sequence[int]) -> list[T]:
    """Runs tasks on threads, the costliest first. Ctrl-C sets the event that each is given.

    Threads beat `vmap` over the networks, and keep each one's result bit for bit.
    """
    cancelled = threading.Event()
    workers = cores() if Placement().on_host else Placement().workers
    pool = ThreadPoolExecutor(workers, thread_name_prefix="jaxgrad")
    try:
        order = sorted(range(len(tasks)), key=lambda i: -costs[i])
        futures = {i: pool.submit(with_settings(tasks[i]), cancelled) for i in order}
        while wait(futures.values(), timeout=0.2).not_done:
            pass  # A wait without a limit would not see Ctrl-C on every system.
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
    errors = {i: error for i in sorted(futures) if (error := futures[i].exception())}
    if errors:
        first = errors[min(errors)]
        first.add_note(f"Of {len(tasks)} networks, those at {list(errors)} failed.")
        raise first
    return [futures[i].result() for i in range(len(tasks))]


def for_threads(options: Options) -> Options:
    """Lets only one thread at a time into `on_epoch`."""
    on_epoch, lock = options.on_epoch, threading.Lock()
    if on_epoch is None:
        return options

    def locked(epoch: Epoch) -> object:
        with lock:
            return on_epoch(epoch)

    return dataclasses.replace(options, on_epoch=locked)


def require_separate(models: Sequence[Model]) -> None:
    owners: dict[int, int] = {}
    for index, model in enumerate(models):
        for parameter in parameters_of(model):
            if owners.setdefault(id(parameter), index) != index:
                raise ValueError(
                    f"Models {owners[id(parameter)]} and {index} share parameters, so they cannot "
                    "be trained apart. Build a new model for each."
                )
