"""The structure that a recipe stands for. Only the library's own constructors are ever called."""

import jax
from flax import nnx

from jaxgrad._files import graphs, schema
from jaxgrad._files.schema import Recipe
from jaxgrad._models.chain import Chain, Step
from jaxgrad._models.graph import Graph
from jaxgrad._models.mlp import MLP
from jaxgrad._models.structure import Parts, take_apart
from jaxgrad._types import Json, Leaves

BUILD_ERRORS = ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RuntimeError
"""What the constructors, and JAX under them, raise on options that they cannot take."""


def check_recipe(recipe: Recipe) -> None:
    """Raises unless the recipe of an MLP, a chain or a graph makes a model that could run."""
    if recipe["kind"] == "graph":
        graphs.check_runs(graphs.definition_in(recipe))
    else:
        schema.check_network(recipe)


def blueprint(recipe: Recipe) -> Parts:
    """The parts of an MLP, a chain or a graph, with shapes for leaves. Nothing is allocated."""
    found = []

    def leaves() -> Leaves:
        found.append(take_apart(_build(recipe)))
        return found[0].leaves

    shapes = jax.eval_shape(leaves)
    return found[0].holding(shapes)


def _build(recipe: Recipe) -> nnx.Module:
    if recipe["kind"] == "graph":
        definition = graphs.definition_in(recipe)
        return Graph(definition, graphs.zeros_of(definition))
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
