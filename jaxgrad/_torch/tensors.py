"""What a copy of a module's tensors can lose: a shared address, and values too large to hold."""

from collections.abc import Iterable

import numpy as np
import torch

from jaxgrad._base import checks


def warn_of_shared_memory(named: Iterable[tuple[str, torch.Tensor]], cure: str) -> None:
    """Two tensors at one address each have a gradient of their own, but one value."""
    owners: dict[tuple[torch.device, int], str] = {}
    for path, tensor in named:
        owner = owners.setdefault((tensor.device, tensor.data_ptr()), path)
        if owner != path:
            checks.warn(
                f"The model gets a copy of {path!r}, which shares its memory with {owner!r}. "
                "Scores are right, but fit trains the two apart, where PyTorch would keep them "
                f"equal. {cure}"
            )
            return


def overflows(values: np.ndarray, rounded: np.ndarray) -> bool:
    return bool((np.isinf(rounded) & np.isfinite(values)).any())
