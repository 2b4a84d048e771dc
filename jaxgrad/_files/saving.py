"""Saving and loading models."""

import json
import os
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxgrad._data import checks
from jaxgrad._files import container, recipes
from jaxgrad._models.structure import require_module, take_apart
from jaxgrad._types import FilePath

TRAINING = "training/"
"""The prefix of the tensors that only a checkpoint has."""


def save(model: nnx.Module, path: FilePath, *, metadata: dict[str, Any] | None = None) -> None:
    """Writes a model as safetensors, with no pickle. A failed save leaves the old file whole.

    Args:
        model: Any NNX module. The library's own also save how to build them.
        path: The file. Missing folders are made.
        metadata: Anything that JSON can hold, for `load_metadata`.

    Example:
        >>> jg.save(model, "model.safetensors", metadata={"round": 3})
        >>> jg.load_metadata("model.safetensors")
        {'round': 3}
        >>> np.array_equal(jg.predict(jg.load("model.safetensors"), x), jg.predict(model, x))
        True
    """
    parts = take_apart(model)
    header = {"model": recipes.describe(model), "metadata": _as_json(metadata)}
    tensors = dict(zip(parts.names, map(np.asarray, parts.leaves), strict=True))
    container.write(path, container.Contents(header, tensors))


def load(path: FilePath, *, like: nnx.Module | None = None) -> Any:
    """Reads a model from `save`, or from a checkpoint, in evaluation mode. No code is run.

    Args:
        path: The file.
        like: For a model that is not the library's own, one of the same architecture. It is not
            changed. For a standardized model or a tree, the inner network will do.
    """
    if like is not None:
        require_module(like)
    contents = container.read(path)
    tensors = {name: v for name, v in contents.tensors.items() if not name.startswith(TRAINING)}
    try:
        model = recipes.restore(contents.header["model"], tensors, like)
    except recipes.MismatchError as error:
        raise container.unreadable(path, str(error)) from None
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise container.unreadable(path, f"its header describes no model ({error!r}).") from error
    if jax.dtypes.canonicalize_dtype(float) != np.float64:
        if any(values.dtype == np.float64 for values in tensors.values()):
            checks.warn(f"{os.fspath(path)!r} holds float64. Enable it in JAX to load it exactly.")
    model.eval()
    return model


def load_metadata(path: FilePath) -> dict[str, Any]:
    """The `metadata` that was given to `save`, or an empty dict."""
    return container.read(path).header.get("metadata", {})


def _as_json(metadata: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return value.tolist()
        raise TypeError(f"metadata must be what JSON can hold, but has a {type(value).__name__}.")

    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(isinstance(key, str) for key in metadata):
        raise TypeError(f"metadata must be a dict with string keys, but got {metadata!r}.")
    return json.loads(json.dumps(metadata, default=plain))
