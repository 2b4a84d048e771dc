"""Runs a model on a trial, in float64."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

from jaxgrad._models.stock import read_stock
from jaxgrad._models.structure import Parts, take_apart
from jaxgrad._torch.chains.trials import ChainTrial, Values, output_weights
from jaxgrad._torch.comparison import Outcome, check_program, full_float64
from jaxgrad._types import Array, Leaves, Params, PyTree


class JaxSide:
    def __init__(self, model: nnx.Module) -> None:
        self._parts = parts = take_apart(model)
        self._paths = {id(node): ".".join(map(str, path)) for path, node in nnx.iter_graph(model)}
        owners = zip(parts.names, parts.owners, strict=True)
        self.trainable = {name for name, (_, owner) in owners if isinstance(owner, nnx.Param)}
        self._stock = read_stock(model)

    def path_of(self, variable: nnx.Variable) -> str:
        return self._paths[id(variable)]

    def run(self, trial: ChainTrial) -> Outcome:
        leaves = zip(self._parts.names, self._parts.leaves, strict=True)
        others = [None if name in trial.values else np.asarray(leaf) for name, leaf in leaves]
        run: Callable[..., tuple[Array, Params, Params]]
        run = functools.partial(_run, self._parts, trial.training)
        arguments: tuple[PyTree, ...] = others, trial.values, trial.x
        with full_float64():
            # The user's own code may compute something else tomorrow, so it runs uncompiled.
            if self._stock is not None:
                run = check_program((self._stock.key, trial.training), run, *arguments)
            outputs, gradients, state = run(*arguments)
            return Outcome(np.asarray(outputs), _on_host(gradients), _on_host(state))


def _run(
    parts: Parts, training: bool, others: Leaves, values: Params, x: Array
) -> tuple[Array, Params, Params]:
    def forward(values: Params) -> tuple[jax.Array, Params]:
        leaves = [values.get(name, leaf) for name, leaf in zip(parts.names, others, strict=True)]
        model = parts.in_mode([jax.numpy.asarray(leaf) for leaf in leaves], training=training)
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
