"""Runs a model on a trial, in float64."""

import dataclasses
import functools
from collections.abc import Callable, Hashable

import jax
import numpy as np
from flax import nnx

from jaxgrad._models.modes import set_mode
from jaxgrad._models.stock import read_stock
from jaxgrad._models.structure import Parts, take_apart
from jaxgrad._torch.chains.trials import Outcome, Trial, Values, output_weights
from jaxgrad._torch.jax_settings import QUICK_COMPILE, full_float64
from jaxgrad._types import Array, Leaves, Params


class JaxSide:
    def __init__(self, model: nnx.Module) -> None:
        self._parts = parts = take_apart(model)
        self._paths = {id(node): ".".join(map(str, path)) for path, node in nnx.iter_graph(model)}
        owners = zip(parts.names, parts.owners, strict=True)
        self.trainable = {name for name, (_, owner) in owners if isinstance(owner, nnx.Param)}
        stock = read_stock(model)
        # The user's own code may compute something else tomorrow, so it runs uncompiled.
        self._run: Callable[..., tuple[Array, Params, Params]] = functools.partial(_run, parts)
        if stock is not None:
            outline = parts.holding([0] * len(parts.leaves))  # The cache must not keep weights.
            self._run = _compiled(_Architecture(stock.key, outline))

    def path_of(self, variable: nnx.Variable) -> str:
        return self._paths[id(variable)]

    def run(self, trial: Trial) -> Outcome:
        leaves = zip(self._parts.names, self._parts.leaves, strict=True)
        others = [None if name in trial.values else np.asarray(leaf) for name, leaf in leaves]
        with full_float64():
            outputs, gradients, state = self._run(others, trial.values, trial.x, trial.training)
            return Outcome(np.asarray(outputs), _on_host(gradients), _on_host(state))


@dataclasses.dataclass(frozen=True)
class _Architecture:
    key: Hashable
    parts: Parts = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=32)
def _compiled(architecture: _Architecture) -> Callable[..., tuple[Array, Params, Params]]:
    run = functools.partial(_run, architecture.parts)
    return jax.jit(run, static_argnums=3, compiler_options=QUICK_COMPILE)


def _run(
    parts: Parts, others: Leaves, values: Params, x: Array, training: bool
) -> tuple[Array, Params, Params]:
    def forward(values: Params) -> tuple[jax.Array, Params]:
        leaves = [values.get(name, leaf) for name, leaf in zip(parts.names, others, strict=True)]
        model = parts.assemble([jax.numpy.asarray(leaf) for leaf in leaves])
        set_mode(model, training=training)
        # The two libraries cannot drop the same units.
        model.set_attributes(deterministic=True, raise_if_not_found=False)
        outputs = model(jax.numpy.asarray(x))
        after = take_apart(model)
        state = dict(zip(after.names, after.leaves, strict=True))
        return outputs, {path: state[path] for path in values}

    outputs, backward, state = jax.vjp(forward, values, has_aux=True)
    weights = output_weights(len(outputs), outputs.size // len(outputs))
    (gradients,) = backward(weights.reshape(outputs.shape).astype(outputs.dtype))
    return outputs, gradients, state


def _on_host(arrays: Params) -> Values:
    return {path: np.asarray(array) for path, array in arrays.items()}
