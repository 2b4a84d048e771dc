"""What a model says about itself, so that the engine and the trainer need not know its class."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.types import ModelInput
from jaxgrad._data.fields import InputForm
from jaxgrad._data.rows import are_misplaced

HostMap = Callable[[np.ndarray], np.ndarray]
"""A function of a batch, in NumPy."""
LOG_MEANS = "log_means"
"""The `last_op` of a standardized model whose outputs are the logs of its targets' means."""


@dataclasses.dataclass(frozen=True)
class SparseForm:
    """A model written as `after(tree(before(x)))`, so that each node can run on its rows alone."""

    tree: Any
    """A `ResidualTree`, whose file imports this one."""
    before: HostMap = np.asarray
    after: HostMap = np.asarray

    def wrapped(self, before: HostMap, after: HostMap) -> "SparseForm":
        """The form of `after(model(before(x)))`."""
        return SparseForm(
            self.tree, lambda x: self.before(before(x)), lambda y: after(self.after(y))
        )


@dataclasses.dataclass(frozen=True)
class Traits:
    """The defaults are true of a model that jaxgrad knows nothing about.

    A wrapper starts from its inner model's traits and replaces those that it changes.
    """

    columns: tuple[str, ...] | None = None
    """The columns that the model was made for, in their order."""
    inputs: InputForm | None = None
    """The form in which it takes a row, where it says. Otherwise that is found by tracing."""
    may_mix_rows: bool = False
    """Whether it runs operations that could mix rows, though it is a model of jaxgrad's own."""
    draws: bool = False
    """Whether it samples in evaluation mode too, by a key that it makes of its input."""
    path_order: tuple[str, ...] = ()
    """The order in which results list its parameters, if that is not Flax's."""
    is_standardized: bool = False
    outputs_were_chosen: bool = False
    """Whether the user told `standardized` if outputs are to be scaled."""
    target_scale: float | None = None
    """The largest factor that takes an output to raw units, if the outputs are scaled."""
    loss_units: Callable[[ModelInput, jax.Array], jax.Array] | None = None
    """If losses are not in raw units: from a batch, and its outputs or targets, to their units."""
    last_op: str | None = None
    """The last operation that changes values, such as "softmax", where it is known."""
    wrapper_path: tuple[str, ...] = ()
    """The attributes that lead to the user's own model. Parameter paths leave them out."""
    sparse: SparseForm | None = None

    def check_columns(self, columns: Sequence[str] | None, *, of_several: bool = False) -> None:
        """A standardized model refuses any other columns, and the rest only another order.

        The columns of several inputs are named "input.column".
        """
        if columns is None or self.columns is None or tuple(columns) == self.columns:
            return
        if not self.is_standardized and not are_misplaced(self.columns, columns):
            return
        found = checks.listing(columns)
        if sorted(columns) == sorted(self.columns):
            found = f"them in another order: {found}"
        cure = "Pass frame[list(model.columns)]."
        if of_several:
            cure = "Give each input those columns, in that order. A Windows takes them as inputs=, "
            cure += "future= and static=."
        raise ValueError(
            f"The model takes the columns {checks.listing(self.columns)}, but got {found}. {cure}"
        )


class Described(nnx.Module):
    """A model of jaxgrad's own. It has traits, and prints as one line.

    The methods are private because every public name of a model is promised to users. Read them
    through `traits_of` and `label`. `nnx.display` still shows the whole model.
    """

    def _traits(self) -> Traits:
        return Traits()

    def _wrapped(self) -> dict[str, nnx.Module]:
        """The models inside a wrapper, by the prefix of their parameters' paths."""
        return {}

    def _summary(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        count = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(self, nnx.Param)))
        return f"{type(self).__name__}({self._summary()}; {count:,} parameters)"

    __str__ = __repr__


def traits_of(model: nnx.Module) -> Traits:
    return model._traits() if isinstance(model, Described) else Traits()


def wrapped_by(model: nnx.Module) -> dict[str, nnx.Module]:
    return model._wrapped() if isinstance(model, Described) else {}


def label(model: nnx.Module) -> str:
    """A model inside another's summary."""
    name = type(model).__name__
    return f"{name}({model._summary()})" if isinstance(model, Described) else name
