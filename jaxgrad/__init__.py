"""Fast, exact per-example gradients, sliding windows and many small networks, on JAX."""

from jaxgrad._base.cache import clear_cache
from jaxgrad._data.padded import Padded
from jaxgrad._files import pickles as _pickles  # noqa: F401 (Importing it is its use.)
from jaxgrad._files.saving import load, load_metadata, save
from jaxgrad._gradients.clipping import value_and_clipped_grad
from jaxgrad._gradients.influence import influence
from jaxgrad._gradients.kernel import grad_kernel
from jaxgrad._gradients.norms import (
    GradNorms,
    expected_grad_norms,
    grad_norms,
    grads,
    iter_grads,
    value_and_grad_norm,
)
from jaxgrad._gradients.posterior import posterior_variance
from jaxgrad._gradients.sums import GradMoments, grad_dot, grad_moments, grad_sum
from jaxgrad._losses.kinds import Masked, Quantiles
from jaxgrad._losses.objective import Objective
from jaxgrad._models.ensemble import Ensemble
from jaxgrad._models.grid import GridMLP
from jaxgrad._models.mlp import MLP
from jaxgrad._models.tree import ResidualTree
from jaxgrad._predict import losses, predict
from jaxgrad._scaling.calibrate import calibrated
from jaxgrad._scaling.standardize import standardized
from jaxgrad._selection.select import select
from jaxgrad._torch.convert import from_torch, to_torch
from jaxgrad._training.fit import fit
from jaxgrad._training.history import Epoch, History
from jaxgrad._training.many import fit_many
from jaxgrad._training.privacy import Privacy
from jaxgrad._training.whole_set import WholeSet
from jaxgrad._tree.fitting import fit_tree
from jaxgrad._windows.backtests import Backtest, backtest
from jaxgrad._windows.windows import Windows

__version__ = "0.2.0"

__all__ = [
    "MLP",
    "Backtest",
    "Ensemble",
    "Epoch",
    "GradMoments",
    "GradNorms",
    "GridMLP",
    "History",
    "Masked",
    "Objective",
    "Padded",
    "Privacy",
    "Quantiles",
    "ResidualTree",
    "WholeSet",
    "Windows",
    "backtest",
    "calibrated",
    "clear_cache",
    "expected_grad_norms",
    "fit",
    "fit_many",
    "fit_tree",
    "from_torch",
    "grad_dot",
    "grad_kernel",
    "grad_moments",
    "grad_norms",
    "grad_sum",
    "grads",
    "influence",
    "iter_grads",
    "load",
    "load_metadata",
    "losses",
    "posterior_variance",
    "predict",
    "save",
    "select",
    "standardized",
    "to_torch",
    "value_and_clipped_grad",
    "value_and_grad_norm",
]
