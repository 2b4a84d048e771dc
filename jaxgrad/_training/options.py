"""The options of `fit`, checked as far as they can be without the data."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import optax
from jax.sharding import Mesh

from jaxgrad._base import checks
from jaxgrad._base.types import ArrayData, External, FilePath, Subset, Wrt
from jaxgrad._data.columns import library_of
from jaxgrad._losses.kinds import Loss, Masked, needs_targets
from jaxgrad._torch.losses import known_loss
from jaxgrad._training.history import Epoch
from jaxgrad._training.metrics import KnownMetric, Metrics, known_metrics
from jaxgrad._training.optimizer import require_optax
from jaxgrad._training.privacy import Privacy
from jaxgrad._training.privacy_checks import check_options
from jaxgrad._training.validation import Validation, ValidationData, own_data


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The defaults are those of `fit`'s signature, and a test holds them equal."""

    epochs: int | None = None
    steps: int | None = None
    loss: Loss = "mse"
    optimizer: optax.GradientTransformation | External = None
    scheduler: External = None
    learning_rate: float | optax.Schedule | None = None
    decay: str | None = None
    weight_decay: float | None = None
    batch_size: int = 256
    shuffle: bool = True
    wrt: Wrt = None
    frozen_stats: bool | Wrt = False
    sample_weight: ArrayData | None = None
    privacy: Privacy | None = None
    validation: Validation | None = None
    metrics: Metrics | None = None
    monitor: str | None = None
    patience: int | None = None
    on_epoch: Callable[[Epoch], object] | None = None
    checkpoint: FilePath | None = None
    seed: int = 0
    subset: Subset | None = None
    mesh: Mesh | None = None
    progress: bool | None = None
    as_given: dataclasses.InitVar[dict[str, Any] | None] = None
    """No option: the user's own objects for those that are read here, such as PyTorch's losses."""

    def __post_init__(self, as_given: dict[str, Any] | None) -> None:
        # As an attribute, it is passed on by `dataclasses.replace`.
        names = ["loss", "metrics"] + ([] if callable(self.learning_rate) else ["learning_rate"])
        self._set("as_given", as_given or {name: getattr(self, name) for name in names})
        if (self.epochs is None) == (self.steps is None):
            raise TypeError("Give either epochs or steps, to say how long to train.")
        for name in ("epochs", "steps", "patience"):
            if getattr(self, name) is not None:
                self._set(name, checks.integer(name, getattr(self, name)))
        self._set("batch_size", checks.integer("batch_size", self.batch_size))
        self._set("seed", checks.integer("seed", self.seed, minimum=0))
        self._set("loss", known_loss(self.loss))

        if self.optimizer is not None and not self.has_torch_optimizer:
            require_optax(self.optimizer)
        if self.scheduler is not None and not self.has_torch_optimizer:
            raise TypeError(
                "scheduler is for one of PyTorch's, with its torch.optim optimizer as optimizer=. "
                "The default Adam takes a function of the step as learning_rate."
            )
        if self.weight_decay is not None:
            self._set("weight_decay", checks.number("weight_decay", self.weight_decay))
            if self.optimizer is not None:
                raise ValueError(
                    "weight_decay makes the default Adam an AdamW, so it cannot be given with an "
                    "optimizer. Give the optimizer its own."
                )
        if self.optimizer is not None and (self.learning_rate, self.decay) != (None, None):
            raise ValueError(
                "learning_rate and decay set up the default Adam, so they cannot be given with an "
                "optimizer. Give the optimizer its own rate or schedule."
            )
        if self.learning_rate is not None and not callable(self.learning_rate):
            self._set("learning_rate", checks.number("learning_rate", self.learning_rate))
        if self.decay is not None:
            checks.choice("decay", self.decay, ["cosine"])

        if self.privacy is not None:
            check_options(self.privacy, shuffle=self.shuffle, sample_weight=self.sample_weight)
        if not needs_targets(self.loss) and getattr(self.validation, "ndim", 1) > 1:
            self._set("validation", (self.validation, None))
        if self.validation is not None:
            own_data(self.validation)  # It raises for what is neither data nor rows of x.
        self._set("metrics", known_metrics(self.metrics, self.monitor) or None)
        for name in ("monitor", "metrics", "patience"):
            if getattr(self, name) is not None and self.validation is None:
                raise ValueError(f"{name} is about the validation rows, so it needs validation=.")
        if self.checkpoint is not None and not _names_a_file(self.checkpoint):
            raise ValueError(f"checkpoint must be a file's path, but got {self.checkpoint!r}.")
        if self.on_epoch is not None and not callable(self.on_epoch):
            raise TypeError(f"on_epoch must be a function, but got {self.on_epoch!r}.")

    @property
    def has_torch_optimizer(self) -> bool:
        return library_of(self.optimizer) == "torch"

    @property
    def is_masked(self) -> bool:
        return isinstance(vars(self)["as_given"]["loss"], Masked)

    @property
    def optax_optimizer(self) -> optax.GradientTransformation | None:
        return None if self.has_torch_optimizer else self.optimizer

    @property
    def known_metrics(self) -> dict[str, KnownMetric]:
        return known_metrics(self.metrics)

    @property
    def validation_data(self) -> ValidationData | None:
        """None without `validation`, and where that names rows of `x`."""
        return None if self.validation is None else own_data(self.validation)

    @property
    def holds_rows_out(self) -> bool:
        return self.validation is not None and self.validation_data is None

    @property
    def changeable(self) -> tuple[object, ...]:
        """The user's objects that decide what a step or a score computes."""
        rows = self.subset, self.validation if self.holds_rows_out else None
        given = vars(self)["as_given"].values()
        return *given, self.optax_optimizer, self.wrt, self.frozen_stats, rows

    def again(self) -> "Options":
        """With the user's objects read as they are now."""
        return dataclasses.replace(self, **vars(self)["as_given"])

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)  # The class is frozen, except to its own checks.


def _names_a_file(path: object) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    return os.path.basename(path) != "" and not os.path.isdir(path)


def passed_on(caller: str, given: Mapping[str, Any], without: Collection[str]) -> Options:
    """The options that `caller` hands to `fit`, which has no meaning for those `without`."""
    require_known(caller, given, without)
    return Options(**given)


def require_known(caller: str, names: Iterable[str], without: Collection[str]) -> None:
    allowed = [field.name for field in dataclasses.fields(Options) if field.name not in without]
    for name in names:
        if name not in allowed:
            raise TypeError(
                f"{caller} does not take {name}=. Of fit's options it takes "
                f"{checks.listing(allowed)}."
            )
