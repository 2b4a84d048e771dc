"""Training independent networks at the same time."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from jaxgrad._base import checks
from jaxgrad._base.types import ArrayData, FilePath, Model, Subset
from jaxgrad._base.waiting import entry_point
from jaxgrad._engine.inputs import Inputs, as_rows
from jaxgrad._models.structure import is_one_model
from jaxgrad._training.checkpoint import locked_folder
from jaxgrad._training.history import History
from jaxgrad._training.loop import Ending
from jaxgrad._training.options import Options, require_known
from jaxgrad._training.plan import Plan
from jaxgrad._training.shared import Shared
from jaxgrad._training.stack import lay_out, stack_placement
from jaxgrad._training.together import first_failure, for_threads, require_separate, train_together

_FitOptions = Mapping[str, Any]


@entry_point
def fit_many(
    models: Iterable[Model],
    x: Inputs,
    y: ArrayData | None = None,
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
            to rounding. Otherwise each runs on a core of its own, with exactly `fit`'s result.
        checkpoint: A folder. After a kill or Ctrl-C, the same call goes on from what was saved
            there, and ends with the same models as an unbroken one.
        mesh: With `stack`, the devices to share the models among.
        **fit_options: Those of `fit`, except `subset`. `on_epoch` is called from worker threads,
            one call at a time, and stops only its own model.

    Example:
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
    require_separate(models)

    rows, shared, lock, plans = as_rows(x, y), Shared(), threading.Lock(), []
    for index, model in enumerate(models):
        with _naming(index):
            options = for_threads(_merged(fit_options, own[index]), lock)
            plans.append(Plan(model, rows, None, options, shared, index))
    if not plans:
        return []
    layout = lay_out(plans, placement) if placement else None
    with locked_folder(checkpoint, {"function": "fit_many", "stack": stack}) as folder:
        outcomes = train_together(plans, layout, folder, "fit_many")
    return _histories(outcomes)


def _histories(outcomes: Sequence[Ending]) -> list[History]:
    """If a model has failed, its error says which are trained, and holds their histories."""
    if (error := first_failure(outcomes)) is None:
        return [outcome.history for outcome in outcomes]
    if trained := [i for i, outcome in enumerate(outcomes) if outcome.error is None]:
        error.add_note(
            f"Those at [{checks.listing(trained)}] are trained. This error's `histories` has the "
            "History of each, and None for one that failed."
        )
    vars(error)["histories"] = [None if each.error else each.history for each in outcomes]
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
