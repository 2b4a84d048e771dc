"""What training reports."""

import dataclasses
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxgrad._base.checks import axes_or_new
from jaxgrad._base.types import External
from jaxgrad._training.accounting import Guarantee


class Monitor(NamedTuple):
    """The metric that decides which epoch is best."""

    name: str
    best: Literal["max", "min"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class History:
    """The result of `fit`. Each array has an entry for each epoch."""

    train_loss: np.ndarray
    """The weighted mean of the rows' losses, each as it was at its step, in training mode."""
    val_loss: np.ndarray | None
    """The mean loss on `validation` after the epoch, or None without it."""
    seconds: np.ndarray
    """The time that it took. Epochs that ran in one compiled call share its time evenly."""
    metrics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """Each of `fit`'s `metrics` on `validation` after the epoch, by name."""
    privacy: Guarantee | None = None
    """With `privacy`: these epochs' `epsilon`, with its `delta`, `noise`, `rate` and `steps`."""
    _monitor: Monitor | None = dataclasses.field(default=None, kw_only=True)

    @property
    def best_epoch(self) -> int:
        """The epoch, from 0, with the best `monitor`, or else validation loss, or training loss."""
        values = monitored(self)
        if self._monitor is not None and self._monitor.best == "max":
            values = -values
        return int(np.argmin(np.where(np.isnan(values), np.inf, values)))

    def plot(self, ax: External = None) -> External:
        """Draws the losses against the epoch. Returns the matplotlib axes."""
        ax = axes_or_new(ax)
        curves = {"training": self.train_loss, "validation": self.val_loss}
        curves = {name: values for name, values in curves.items() if values is not None}
        for name, values in curves.items():
            ax.plot(values, marker="." if len(self.train_loss) <= 50 else None, label=name)
        if self.val_loss is not None:
            ax.axvline(self.best_epoch, color="grey", linestyle=":", label="best epoch")
        is_positive = np.min(list(curves.values())) > 0
        ax.set(xlabel="epoch", ylabel="loss", yscale="log" if is_positive else "linear")
        ax.xaxis.get_major_locator().set_params(integer=True)
        ax.legend()
        return ax

    def __repr__(self) -> str:
        count = len(self.train_loss)
        text = f"{count:,} {'epoch' if count == 1 else 'epochs'} in {self.seconds.sum():.3g} s"
        text += f", train_loss {self.train_loss[-1]:.4g}"
        if self.val_loss is not None:
            name, best = self._monitor.name if self._monitor else "val_loss", self.best_epoch
            text += f", best {name} {monitored(self)[best]:.4g} at epoch {best}"
        return f"History({text})"


def monitored(history: History) -> np.ndarray:
    """The values that `patience` follows."""
    if history._monitor is not None:
        return history.metrics[history._monitor.name]
    return history.train_loss if history.val_loss is None else history.val_loss


@dataclasses.dataclass(frozen=True, eq=False)
class Epoch:
    """What `on_epoch` is called with."""

    epoch: int
    """The epoch that has just ended, from 0."""
    model: Any
    """A copy of the model in evaluation mode, safe to keep. Changes to it do not reach the run."""
    history: History
    """The run so far, this epoch included."""
    index: int
    """0 in `fit`, the model's place in `fit_many`'s list, or a node's in the order of training."""
    step: int = 0
    """The steps that the run has taken so far."""
    learning_rate: float | None = None
    """That of the epoch's last step, in a PyTorch optimizer's first group. None for optax's."""
