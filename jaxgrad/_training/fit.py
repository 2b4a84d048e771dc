"""Training one network."""

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import optax
from jax.sharding import Mesh

from jaxgrad._base.types import ArrayData, External, FilePath, Model, Subset, Wrt
from jaxgrad._base.waiting import entry_point
from jaxgrad._data.torch_data import is_loader, is_torch
from jaxgrad._engine.feed import Residence
from jaxgrad._engine.inputs import Inputs, Targets
from jaxgrad._losses.kinds import Loss
from jaxgrad._training.checkpoint import Checkpoint
from jaxgrad._training.history import Epoch, History
from jaxgrad._training.identity import identity_of
from jaxgrad._training.jobs import outputs_suited
from jaxgrad._training.loop import running, train_network
from jaxgrad._training.metrics import Metrics
from jaxgrad._training.options import Options
from jaxgrad._training.plan import Plan
from jaxgrad._training.privacy import Privacy
from jaxgrad._training.shared import Shared
from jaxgrad._training.validation import Validation

P = ParamSpec("P")
T = TypeVar("T")


def _leaving_batches_to_loaders(fit: Callable[P, T]) -> Callable[P, T]:
    """Refuses options that a loader would overrule. Only here can they be told from defaults."""

    @functools.wraps(fit)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        x: External = args[1] if len(args) > 1 else kwargs.get("x")
        if is_loader(x):
            own = {"batch_size": x.batch_size, "shuffle": is_torch(x.sampler, "RandomSampler")}
            for name, value in own.items():
                if kwargs.get(name, value) != value:
                    raise ValueError(
                        f"{name}={kwargs[name]!r} is not the DataLoader's own, and its batches are "
                        f"taken as they come. Leave {name} out, or pass loader.dataset as x."
                    )
        return fit(*args, **kwargs)

    return call


@entry_point
@_leaving_batches_to_loaders
def fit(
    model: Model,
    x: Inputs,
    y: Targets = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    loss: Loss = "mse",
    optimizer: optax.GradientTransformation | External = None,
    scheduler: External = None,
    learning_rate: float | optax.Schedule | None = None,
    decay: str | None = None,
    weight_decay: float | None = None,
    batch_size: int = 256,
    shuffle: bool = True,
    wrt: Wrt = None,
    frozen_stats: bool | Wrt = False,
    sample_weight: ArrayData | None = None,
    privacy: Privacy | None = None,
    validation: Validation | None = None,
    metrics: Metrics | None = None,
    monitor: str | None = None,
    patience: int | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
    checkpoint: FilePath | None = None,
    seed: int = 0,
    subset: Subset | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> History:
    """Trains `model` in place, and leaves it in evaluation mode.

    A `DataLoader`'s batches are taken as they come, as PyTorch's own loop takes them. Otherwise
    an epoch is ceil(n / batch_size) steps whose rows differ in number by at most one, and every
    row's loss counts once. Where `batch_size` divides n, the steps equal PyTorch's. Another n,
    seed, rate or model of the same architecture compiles nothing.

    Args:
        model: Any Flax or PyTorch module that maps a batch to a batch.
        x: The inputs, a dict of them, a `Windows`, a `Dataset` or a `DataLoader`.
        y: The targets, or the key, position or column at which `x` holds them. Items such as
            `(x, y)` need none.
        epochs: The passes over the data.
        steps: Instead of `epochs`: at least this many updates, in whole epochs.
        loss: A name, a function or one of PyTorch's, as for `losses`.
        optimizer: By default Adam. Any optax optimizer, which sees the parameters as a dict by
            path. Or `torch.optim`'s SGD, Adam, AdamW or RMSprop: its parameters are the ones that
            are trained, and its state is read at the start and written back.
        scheduler: For a PyTorch optimizer: any of `torch.optim.lr_scheduler`. It is stepped after
            each epoch, or after each step if it is a one-cycle or cyclic one. To choose, pass
            `(scheduler, "step")` or `(scheduler, "epoch")`. `ReduceLROnPlateau` gets `monitor`,
            or else the validation loss, or else the training loss.
        learning_rate: For the default Adam: a number (by default 1e-3) or a function of the step.
        decay: For the default Adam: "cosine" anneals the rate to zero over the run.
        weight_decay: Makes the default Adam an AdamW, which decays every trained parameter.
        batch_size: The rows in a step. A smaller batch is filled up with other rows, which count in
            no loss, but BatchNorm sees them. Leave it and `shuffle` out with a `DataLoader`.
        shuffle: Whether each epoch takes the rows in a new order.
        wrt: The parameters to train, as for `grad_norms`.
        frozen_stats: `True`, or some layers as for `wrt`. Those BatchNorms use their running
            statistics and do not update them. All others update, also outside `wrt`.
        sample_weight: A weight for each row of `x`. They are scaled to mean 1. A row of
            weight 0 still feeds BatchNorm.
        privacy: A `Privacy`, to train by DP-SGD. Batches then have a random size, which is on
            average as without it. They, the noise and dropout do not come from `seed`.
        validation: What is scored after each epoch: `(x, y)`, `(x, y, weights)`, a `Windows`, a
            `Dataset`, a `DataLoader`, or rows of `x` as indices or a mask. Those rows are left out
            of training, and keep their `sample_weight`. A name in `y` applies here too.
        metrics: More scores of `validation`, for `history.metrics`, as a dict by name. Each is
            "accuracy", "f1", "auc", a `WholeSet`, or anything that `loss` takes, whose mean over
            the rows is reported. They see predictions in raw units.
        monitor: The name of the metric that says which epoch is best. By default the validation
            loss does. Of anything that `loss` takes, less is better.
        patience: Stop after this many epochs without a better `monitor`, and in any case keep the
            best epoch's weights.
        on_epoch: Called with an `Epoch` after each one. Returning True stops the run. What it
            changes of the schedule, the loss or the model takes effect from the next epoch. Read
            the weights from `Epoch.model`, since your own model may keep its first until the end.
        checkpoint: A file saved after each epoch. The same call resumes from it, and ends with
            the same model as an unbroken run. One run at a time may use it.
        seed: Decides the shuffles and dropout. The model's own random keys are not used.
        subset: The rows to train on, as indices or a boolean mask. No other row is read.
        mesh: The devices to shard each batch over.
        progress: Whether to show a bar. By default, for long work in a terminal or notebook.

    Raises:
        FloatingPointError: If the loss stops being finite. After that, as after Ctrl-C, the model
            holds the last good epoch, or with `patience` the best one.

    Examples:
        >>> history = jg.fit(model, x, y, epochs=20)
        >>> bool(history.train_loss[-1] < history.train_loss[0])
        True
    """
    options = Options(
        epochs=epochs,
        steps=steps,
        loss=loss,
        optimizer=optimizer,
        scheduler=scheduler,
        learning_rate=learning_rate,
        decay=decay,
        weight_decay=weight_decay,
        batch_size=batch_size,
        shuffle=shuffle,
        wrt=wrt,
        frozen_stats=frozen_stats,
        sample_weight=sample_weight,
        privacy=privacy,
        validation=validation,
        metrics=metrics,
        monitor=monitor,
        patience=patience,
        on_epoch=on_epoch,
        checkpoint=checkpoint,
        seed=seed,
        subset=subset,
        mesh=mesh,
        progress=progress,
    )
    shared = Shared()
    with outputs_suited(model, options):
        plan = Plan(model, x, y, options, shared)
    file = None if checkpoint is None else Checkpoint(checkpoint, plan, identity_of(plan), shared)
    with plan.job.bar(progress, "fit", plan.steps, "steps") as bar, running(plan, file) as run:
        # Ctrl-C is raised right in this thread, so nothing ever sets the event.
        train_network(run, Residence(), bar, cancelled=threading.Event(), is_alone=True)
    return run.history
