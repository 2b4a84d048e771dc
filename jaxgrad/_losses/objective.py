"""A loss that sees the model. `_engine/objective.py` says how it is run."""

import dataclasses
import inspect
from collections.abc import Callable

from jaxgrad._base.types import External


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss that sees the model, to pass as `loss=`.

    Args:
        f: `f(model, x, y)` gives a loss for each row of a batch, and `y` is None if there are no
            targets. It may call the model several times, differentiate it by its inputs and read
            its weights. It is written in torch for a PyTorch module, and in JAX for any other.

    Examples:
        >>> def eikonal(model, x, y):
        ...     slope = jax.grad(lambda x: model(x).sum())(x)
        ...     return (jnp.linalg.norm(slope, axis=1) - 1) ** 2
        >>> field = jg.MLP(2, 1, batch_norm=False, activation="tanh", rngs=nnx.Rngs(0))
        >>> jg.grad_norms(field, x, loss=jg.Objective(eikonal)).norm.shape
        (512,)
    """

    f: Callable[[External, External, External], External]

    def __post_init__(self) -> None:
        if not callable(self.f):
            raise TypeError(f"Objective takes a function f(model, x, y), not {self.f!r}.")
        try:
            signature = inspect.signature(getattr(self.f, "forward", self.f))
            signature.bind("model", "x", "y")
        except TypeError as error:
            raise TypeError(
                f"An Objective's function is called as f(model, x, y), but takes {signature}. It "
                "needs y even without targets, and then gets None."
            ) from error


def refuse_objective(name: str, loss: object, cure: str) -> None:
    """For functions that ask a loss what the model's outputs mean."""
    if isinstance(loss, Objective):
        raise TypeError(
            f"{name} guesses labels from the model's outputs, and an Objective does not say what "
            f"those mean. {cure}"
        )
