"""Which of a file's tensors are the model's. A checkpoint also has those of its run."""

import numpy as np

from jaxgrad._files.container import Contents, NamedArrays, unreadable
from jaxgrad._types import FilePath

TRAINING = "training/"
"""The prefix of the tensors that only a checkpoint has."""
BEST = f"{TRAINING}best."


def latest(contents: Contents) -> NamedArrays:
    if "training" not in contents.header:  # Then the prefix is part of a layer's name.
        return contents.tensors
    return {name: v for name, v in contents.tensors.items() if not name.startswith(TRAINING)}


def best(contents: Contents, path: FilePath) -> NamedArrays:
    """The weights after the epoch with the least validation loss."""
    if "training" not in contents.header:
        raise unreadable(
            path, "it was written by save, not by fit, so it has no best epoch. Omit best=True."
        )
    losses = contents.tensors.get(f"{TRAINING}val_loss")
    if losses is None:
        raise unreadable(
            path,
            "its run had no validation, so it has no best epoch. Omit best=True, or pass "
            "validation= to fit.",
        )
    if losses.ndim != 1 or len(losses) == 0 or losses.dtype.kind != "f":
        raise unreadable(path, "its validation losses are damaged.")
    kept = {n.removeprefix(BEST): v for n, v in contents.tensors.items() if n.startswith(BEST)}
    if kept:
        return kept
    epoch, last = int(np.argmin(losses)), len(losses) - 1
    if epoch != last:
        raise unreadable(
            path,
            f"its best epoch was {epoch}, but it has only the weights of epoch {last}, because "
            "its run had no patience. Omit best=True to load those, or train again.",
        )
    return latest(contents)
