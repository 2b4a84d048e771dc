"""Saving and loading models."""

import json
import os
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxgrad._base.entry import entry_point
from jaxgrad._files import container, keys, limits, recipes, restoring, weights, wrappers
from jaxgrad._files.blueprints import BUILD_ERRORS
from jaxgrad._files.filling import MismatchError, Stored, repeated
from jaxgrad._files.widths import Placer
from jaxgrad._models import origins
from jaxgrad._models.ensemble import require_converted
from jaxgrad._models.modes import set_mode
from jaxgrad._models.seen_columns import SeenColumns, remember_columns, seen_columns
from jaxgrad._models.structure import require_module, take_apart
from jaxgrad._types import FilePath, Json


@entry_point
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
    require_converted(model)
    origins.refresh_for_copy(model)
    parts = take_apart(model)
    if twice := repeated(parts.names):
        raise container.unwritable(
            path, f"two of its arrays have the path {twice[0]!r}. Rename one, without a dot."
        )
    try:
        header = {"metadata": _as_json(metadata), "model": recipes.for_saving(model)}
    except limits.LimitError as error:
        raise container.unwritable(path, str(error)) from None
    header |= {"keys": keys.generators(parts), "seen_columns": seen_columns(model)._asdict()}
    tensors = dict(zip(parts.names, map(np.asarray, parts.leaves), strict=True))
    container.write(path, container.Contents(header, tensors))


@entry_point
def load(path: FilePath, *, like: nnx.Module | None = None, best: bool = False) -> Any:
    """Reads a model from `save`, or from a checkpoint, in evaluation mode. No code is run.

    Args:
        path: The file.
        like: For a model that is not the library's own, one of the same architecture. It is not
            changed. For a standardized model or a tree, the inner network will do.
        best: From the checkpoint of a run with `validation`, take the weights of the epoch with
            the least validation loss, not those of the last.
    """
    if like is not None:
        require_module(like)
    if os.path.isdir(path):
        raise IsADirectoryError(
            f"{os.fspath(path)!r} is a folder. In a checkpoint of many networks, each has a file "
            "of its own to load, such as network-0.safetensors."
        )
    contents = container.read(path)
    if "call" in contents.header and "model" not in contents.header:
        raise ValueError(
            f"{os.fspath(path)!r} only records the call that made its folder. Each network has a "
            "file of its own beside it, such as network-0.safetensors."
        )
    tensors = weights.best(contents, path) if best else weights.latest(contents)
    header, placer = contents.header, Placer()
    stored = Stored(tensors, header.get("keys", {}), contents.has_checked_dtypes, placer)
    try:
        model = restoring.restore(header["model"], stored, like)
        seen = header.get("seen_columns", {})
        remember_columns(
            model, SeenColumns(*(wrappers.as_columns(seen.get(side)) for side in "xy"))
        )
    except (MismatchError, limits.LimitError) as error:
        raise container.unreadable(path, str(error)) from None
    except jax.errors.JaxRuntimeError:  # A device that is out of memory is no fault of the file.
        raise
    except BUILD_ERRORS as error:
        cause = f"its header describes no model ({type(error).__name__}: {error})."
        raise container.unreadable(path, cause) from error
    placer.warn(path)
    set_mode(model, training=False)
    return model


def load_metadata(path: FilePath) -> dict[str, Any]:
    """The `metadata` that was given to `save`, or an empty dict."""
    return container.read(path).header.get("metadata", {})


def _as_json(metadata: object) -> Json:
    def plain(value: object) -> Json:
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return value.tolist()
        raise TypeError(f"metadata must be what JSON can hold, but has a {type(value).__name__}.")

    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(isinstance(key, str) for key in metadata):
        raise TypeError(f"metadata must be a dict with string keys, but got {metadata!r}.")
    limits.check_nesting(metadata)
    return json.loads(json.dumps(metadata, default=plain), object_pairs_hook=_without_loss)


def _without_loss(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    """JSON turns keys into strings, which makes one key of 1 and "1"."""
    entries = dict(pairs)
    if len(entries) < len(pairs):
        twice = repeated(key for key, _ in pairs)
        raise TypeError(f"metadata has two keys that JSON writes as {twice[0]!r}. Rename one.")
    return entries
