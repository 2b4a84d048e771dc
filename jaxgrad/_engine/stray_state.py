"""Watches a call of a Flax model for state that is in no variable, where no program can move it."""

import contextlib
from collections.abc import Callable, Collection

import jax
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.types import Array, Leaves, PyTree
from jaxgrad._engine.jaxprs import last_used
from jaxgrad._models.hidden_state import Inventory, Kept, doubt_about
from jaxgrad._models.structure import Parts

_Call = Callable[[nnx.Module], PyTree]
"""Calls a model on one batch."""


def watched_call(call: _Call, model: nnx.Module, parts: Parts, *, training: bool) -> jax.Array:
    """`parts` are what `model` was made of. Nothing is added to the trace that this runs in."""
    before = Inventory({"": model})
    y = call(model)
    after = Inventory({"": model})
    state, doubts = [], after.unseen() if training else []
    if changed := after.changed_since(before):
        kept = _kept_by_a_second_call(call, parts, training=training)
        assigned = [path for path in changed if after.is_assigned(path.rpartition(".")[2])]
        state = [*kept.draws, *kept.values, *_constants_in_use(call, parts, assigned)]
        doubts += kept.doubts
    if state and training:
        raise ValueError(
            f"The model changes {state[0]!r} in Python on every call, and reads it. fit compiles "
            "one call, so every step would see the same value. Count in an nnx.Variable, draw "
            "from nnx.Rngs, and choose with jnp.where."
        )
    if state or doubts:  # A prediction is still that of one call, as it is under `jax.jit`.
        checks.warn(doubt_about(state + doubts))
    return y


def _kept_by_a_second_call(call: _Call, parts: Parts, *, training: bool) -> Kept:
    inventories = []

    def call_twice() -> None:
        model = parts.in_mode(parts.leaves, training=training)
        for _ in range(2):
            with contextlib.suppress(Exception):  # No program calls one copy twice.
                call(model)
            inventories.append(Inventory({"": model}))

    jax.eval_shape(call_twice)
    first, second = inventories
    return second.kept_since(first, training=training)


def _constants_in_use(call: _Call, parts: Parts, paths: Collection[str]) -> list[str]:
    """An array among `paths` that is in no variable, and whose old value reaches an output."""
    bare = [
        index
        for index, (_, owner) in enumerate(parts.owners)
        if parts.names[index] in paths and not isinstance(owner, nnx.Variable)
    ]

    def outputs(arrays: list[Array]) -> PyTree:
        given = dict(zip(bare, arrays, strict=True))
        leaves: Leaves = [given.get(index, leaf) for index, leaf in enumerate(parts.leaves)]
        return [call(parts.in_mode(leaves, training=mode)) for mode in (False, True)]

    used = last_used(outputs, [parts.leaves[index] for index in bare]) if bare else None
    return [] if used is None else [parts.names[bare[used]]]
