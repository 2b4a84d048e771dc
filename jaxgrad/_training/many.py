"""Training independent networks at the same time: each on a thread, or in stacks.

`fit_many` plans them all, and `train_together` trains them. A tree calls that for each level.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxgrad._base import checks, waiting
from jaxgrad._base.progress import Bar
from jaxgrad._base.threads import ThreadPool, stop_if_abandoned
from jaxgrad._base.types import FilePath, Model, Subset
from jaxgrad._base.waiting import entry_point
from jaxgrad._data.columns import library_of
from jaxgrad._data.indices import spans
from jaxgrad._data.rows import Rows
from jaxgrad._data.torch_data import is_loader
from jaxgrad._engine.feed import Residence
from jaxgrad._engine.inputs import Inputs, Targets, as_rows
from jaxgrad._engine.placement import Placement
from jaxgrad._engine.stock import read_stock
from jaxgrad._models.origins import stand_ins
from jaxgrad._models.structure import is_one_model
from jaxgrad._torch.adoption import parameters_of
from jaxgrad._torch.signatures import signature_of
from jaxgrad._training.checkpoint import Checkpoint, Folder, NetworkFile, locked_folder
from jaxgrad._training.history import Epoch, History
from jaxgrad._training.identity import RunIdentity, identity_of
from jaxgrad._training.jobs import outputs_suited
from jaxgrad._training.loop import Ending, running, train_network, train_stack
from jaxgrad._training.options import Options, require_known
from jaxgrad._training.plan import Plan
from jaxgrad._training.shared import Shared
from jaxgrad._training.stack import StackLayout, lay_out, stack_placement

T = TypeVar("T")

_FitOptions = Mapping[str, Any]


@entry_point
def fit_many(
    models: Iterable[Model],
    x: Inputs,
    y: Targets = None,
    *,
    subsets: Iterable[Subset | None] | None = None,
    each: Iterable[_FitOptions] | None = None,
    stack: bool = False,
    checkpoint: FilePath | None = None,
    mesh: Mesh | None = None,
    **fit_options: Any,
) -> list[History]:
    """Trains independent models at once, each with the result of `fit`.

    If one fails, the others are still trained before its error is raised. That error's
    `histories` is the list that would have been returned, with None for each model that failed.

    Args:
        models: The models, which may not share variables.
        subsets: For each model, its rows as indices or a mask, or None for all.
        each: For each model, a dict of `fit`'s options, which override `fit_options`.
        stack: Whether to train the models in one program, which is what fills a GPU. They must
            have one architecture, batch size, loss and optimizer, and the results are `fit`'s up
            to rounding. Otherwise each runs on a core of its own, and on a CPU gets `fit`'s bits.
        checkpoint: A folder. After a kill or Ctrl-C, the same call goes on from what was saved
            there, and ends with the same models as an unbroken one.
        mesh: With `stack`, the devices to share the models among.
        **fit_options: Those of `fit`, except `subset`. `on_epoch` is called from worker threads,
            one call at a time, and stops only its own model.

    Examples:
        >>> models = [jg.MLP(2, 1, rngs=nnx.Rngs(seed)) for seed in range(2)]
        >>> rates = [{"learning_rate": rate} for rate in (1e-3, 1e-2)]
        >>> histories = jg.fit_many(models, x, y, each=rates, epochs=2, validation=x[:, 0] > 0.8)
        >>> [history.val_loss.shape for history in histories]
        [(2,), (2,)]
    """
    if "subset" in fit_options:
        raise TypeError("fit_many does not take subset=. Pass subsets=, with one for each model.")
    require_known("fit_many", fit_options, ("subset",))
    placement = stack_placement(stack, mesh)
    if is_one_model(models):
        raise TypeError("models must be a list of models. For one, use fit.")
    models = list(models)
    own = _own_options(len(models), subsets, each)
    if len(models) > 1 and library_of(fit_options.get("optimizer")) == "torch":
        raise TypeError(
            "A PyTorch optimizer belongs to one model. Give each its own, as with "
            'each=[{"optimizer": torch.optim.Adam(model.parameters())} for model in models].'
        )
    require_separate(models)
    refuse_loader("fit_many", x)

    # All are planned before any is trained, so that a mistake in the last one costs no work.
    shared, lock = Shared(), threading.Lock()
    known: dict[Hashable, Rows] = {}
    plans = []
    for index, model in enumerate(models):
        with _naming(index):
            options = for_threads(_merged(fit_options, own[index]), lock)
            rows = _rows_for(model, x, y, options.subset, known)
            with outputs_suited(model, options):
                plans.append(plan := Plan(model, rows, None, options, shared, index))
            if plan.loan and checkpoint is None:  # With one, its file says how much is left.
                plan.loan.rates.require_room(plan.epochs)
    if not plans:
        return []
    layout = lay_out(plans, placement) if placement else None
    with locked_folder(checkpoint, {"function": "fit_many", "stack": stack}) as folder:
        endings = train_together(plans, layout, folder, "fit_many")
    return _histories(endings)


def _rows_for(
    model: Model, x: Inputs, y: Targets, subset: Subset | None, known: dict[Hashable, Rows]
) -> Rows:
    """All the rows, of which only `subset` is looked at. Models share them, through `known`."""
    takes = signature_of(model)
    first = next(iter(known.values()), None)
    if first is not None and first.roles is None:  # It has no parts for models to differ on.
        return first
    key = dataclasses.replace(takes, target=None, columns=None, target_columns=None)
    if key not in known:
        known[key] = as_rows(x, y, subset, signature=takes).at(None)
    return known[key]


def train_together(
    plans: Sequence[Plan],
    layout: StackLayout | None,
    folder: Folder | None,
    name: str,
    identity: Callable[[Plan], RunIdentity] = identity_of,
) -> list[Ending]:
    """With a `layout`, in stacks. No network's failure stops another. `name` is the bar's."""
    waiting.settle()  # Before any thread starts, or any file is made.
    slots = layout.slots if layout else 1
    files = {}
    if folder is not None:
        shared = Shared()
        files = {p: NetworkFile(folder.path, p, identity(p), shared, slots) for p in plans}
        folder.admit(list(files.values()))
    # The longest start first. A stack takes as long as its longest, so like goes with like.
    ordered = sorted(plans, key=lambda plan: -plan.steps)
    groups = [ordered[part] for part in spans(len(plans), slots)]
    residence = Residence()  # One for all, so that a table goes to the device once.

    def task(group: list[Plan], bar: Bar, cancelled: threading.Event) -> list[Ending]:
        own = [files.get(plan) for plan in group]
        if layout is None:
            return [_train_alone(group[0], own[0], residence, bar, cancelled)]
        return train_stack(group, own, layout, residence, bar, cancelled)

    with Bar(plans[0].options.progress, name, sum(p.steps for p in plans), "steps") as bar:
        tasks = [functools.partial(task, group, bar) for group in groups]
        futures = _side_by_side(tasks, layout.placement if layout else Placement())
    endings: dict[Plan, Ending] = {}
    for group, future in zip(groups, futures, strict=True):
        endings.update(zip(group, future.result(), strict=True))
    return [endings[plan] for plan in plans]


def first_failure(endings: Sequence[Ending], *, may_diverge: bool = False) -> Exception | None:
    """The error to raise, with a note of all the networks that failed."""
    errors = {
        i: error
        for i, (_, error) in enumerate(endings)
        if error and not (may_diverge and isinstance(error, FloatingPointError))
    }
    if not errors:
        return None
    first = errors[min(errors)]
    first.add_note(f"Of {len(endings)} networks, those at {list(errors)} failed.")
    return first


def for_threads(options: Options, lock: threading.Lock) -> Options:
    """Lets only the thread that holds `lock` into `on_epoch`."""
    on_epoch = options.on_epoch
    if on_epoch is None:
        return options

    def locked(epoch: Epoch) -> object:
        with lock:
            return on_epoch(epoch)

    return dataclasses.replace(options, on_epoch=locked)


def refuse_loader(caller: str, x: object) -> None:
    if is_loader(x):
        raise TypeError(
            f"{caller} does not take a DataLoader, whose one sampler cannot serve many networks at "
            "once. Pass loader.dataset, with batch_size= and shuffle=, or call fit for each."
        )


def require_separate(models: Sequence[Model]) -> None:
    owners: dict[int, int] = {}
    for index, model in enumerate(models):
        for parameter in _parameters(model):
            if owners.setdefault(id(parameter), index) != index:
                raise ValueError(
                    f"Models {owners[id(parameter)]} and {index} share parameters, so they cannot "
                    "be trained apart. Build a new model for each."
                )


def _histories(endings: Sequence[Ending]) -> list[History]:
    """If a model has failed, its error says which are trained, and holds their histories."""
    if (error := first_failure(endings)) is None:
        return [ending.history for ending in endings]
    if trained := [i for i, ending in enumerate(endings) if ending.error is None]:
        error.add_note(
            f"Those at [{checks.listing(trained)}] are trained. This error's `histories` has the "
            "History of each, and None for one that failed."
        )
    vars(error)["histories"] = [None if each.error else each.history for each in endings]
    raise error


def _own_options(
    count: int, subsets: Iterable[Subset | None] | None, each: Iterable[_FitOptions] | None
) -> list[_FitOptions]:
    own: list[_FitOptions] = [{}] * count if each is None else list(each)
    if isinstance(each, Mapping) or not all(isinstance(options, Mapping) for options in own):
        raise TypeError(
            "each must be a list with a dict of options for each model, such as "
            '[{"learning_rate": rate} for rate in rates].'
        )
    if len(own) != count:
        raise ValueError(f"There are {count} models, but each has {len(own)} dicts.")
    for options in own:
        require_known("each", options, ("checkpoint", "mesh", "progress"))
    if subsets is None:
        return own
    subsets = list(subsets)
    if len(subsets) != count:
        raise ValueError(f"There are {count} models, but {len(subsets)} subsets.")
    if any("subset" in options for options in own):
        raise TypeError("Give the models' rows either as subsets or in each, but not as both.")
    return [{**options, "subset": subset} for options, subset in zip(own, subsets, strict=True)]


def _merged(common: _FitOptions, own: _FitOptions) -> Options:
    merged = dict(common)
    if "epochs" in own or "steps" in own:  # Either says how long to train.
        merged |= {"epochs": None, "steps": None}
    for name, value in own.items():
        # `layer.parameters()` can be read only once.
        merged[name] = list(value) if isinstance(value, Iterator) else value
    return Options(**merged)


@contextlib.contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This is about the model at {index}. None was trained.")
        raise


def _train_alone(
    plan: Plan, file: Checkpoint | None, residence: Residence, bar: Bar, cancelled: threading.Event
) -> Ending:
    history, error = History(np.empty(0), None, np.empty(0)), None
    try:
        with running(plan, file) as run:
            try:
                train_network(run, residence, bar, cancelled)
            finally:
                history = run.history
    except Exception as failure:
        error = failure
    return Ending(history, error)


def _side_by_side(
    tasks: Sequence[Callable[[threading.Event], T]], placement: Placement
) -> list[Future[T]]:
    """Runs tasks on threads, to their end. Ctrl-C sets the event that each is given."""
    interrupts: list[BaseException] = []
    # A pool does not wait for a thread whose start Ctrl-C has cut short, so none works until all
    # have started.
    starting = threading.Lock()

    def run(task: Callable[[threading.Event], T]) -> T:
        try:
            with starting:
                stop_if_abandoned()
            return task(pool.closing)
        except (KeyboardInterrupt, SystemExit) as interrupt:  # From `on_epoch`, it is for all.
            interrupts.append(interrupt)
            pool.closing.set()
            raise

    pool = ThreadPool(run, placement.concurrent_runs)
    # After Ctrl-C, closing waits for the running tasks, which leave their models at a whole epoch.
    with contextlib.closing(pool):
        with starting:
            futures = [pool.submit(task) for task in tasks]
        while wait(futures, timeout=0.2).not_done:
            pass  # A wait without a limit would not see Ctrl-C on every system.
    if interrupts:
        raise interrupts[0]
    return futures


def _parameters(model: Model) -> list[object]:
    """Flax's walk over a model would be half of all that a stacked network costs the host."""
    reading = read_stock(model)
    if reading is None or any(stand_ins(model)):
        return parameters_of(model)
    return [each for each in reading.variables.values() if isinstance(each, nnx.Param)]
