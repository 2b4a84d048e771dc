"""The structure that a recipe stands for. Only the library's own constructors are ever called."""

import jax
from flax import nnx

from jaxgrad._files.schema import Recipe
from jaxgrad._models.chain import Chain, Step
from jaxgrad._models.mlp import MLP
from jaxgrad._models.structure import Parts, take_apart
from jaxgrad._types import Json, Leaves

BUILD_ERRORS = ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RuntimeError
"""What the constructors, and JAX under them, raise on options that they cannot take."""


def blueprint(recipe: Recipe) -> Parts:
    """The parts of an MLP or a chain, with shapes for leaves. Nothing is allocated."""
    found = []

    def leaves() -> Leaves:
        found.append(take_apart(_build(recipe)))
        return found[0].leaves

    shapes = jax.eval_shape(leaves)
    return found[0].holding(shapes)


def _build(recipe: Recipe) -> nnx.Module:
    rngs = nnx.Rngs(0)
    rngs.default = _OneKey(0, tag="default")  # type: ignore[attr-defined]
    if recipe["kind"] == "mlp":
        return MLP(**recipe["options"], rngs=rngs)
    return Chain([_step(**each) for each in recipe["steps"]], recipe["frozen"], rngs=rngs)


def _step(op: str, name: str | None, options: dict[str, Json]) -> Step:
    hashable = ((k, tuple(v) if isinstance(v, list) else v) for k, v in options.items())
    return Step(op, tuple(hashable), name)


class _OneKey(nnx.RngStream):
    """A stream that does not count its keys, which is as good where only shapes matter.

    To count, Flax asks a tracer for its sharding, and JAX walks the whole trace to word its
    refusal. Done for each layer, that takes time in the square of the depth.
    """

    def __call__(self) -> jax.Array:
        return self.key[...]

    def fork(self, *, split: int | tuple[int, ...] | None = None) -> nnx.RngStream:
        return nnx.RngStream(self(), tag=self.tag)
