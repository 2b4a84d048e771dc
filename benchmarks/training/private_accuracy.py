"""Accuracy on MNIST at the same epsilon, beside Opacus."""

import copy
import warnings

import numpy as np
import optax
import torch
from torch import nn

import jaxgrad as jg
from benchmarks.common.labelled_data import CLASSES, mnist
from benchmarks.common.mlps import DEVICE
from benchmarks.common.report import table
from benchmarks.training.private_steps import CLIP, opacus_steps

ROWS, BATCH, EPOCHS, DELTA, SEEDS = 4000, 250, 15, 1e-5, 5
LEARNING_RATES = {1.0: 0.3, 3.0: 0.7, 8.0: 1.5}
"""By epsilon, for SGD in both libraries."""


def accuracies(
    x: np.ndarray, y: np.ndarray, epsilon: float, noise: float, seed: int
) -> tuple[float, float, float]:
    """jaxgrad's, Opacus' with this `noise`, and jaxgrad's noise. Both start from one network."""
    train, test = np.split(np.random.default_rng(seed).permutation(len(x)), [ROWS])
    torch.manual_seed(seed)
    ours = nn.Sequential(nn.Linear(x.shape[1], 64), nn.Tanh(), nn.Linear(64, CLASSES)).to(DEVICE)
    theirs, rate = copy.deepcopy(ours), LEARNING_RATES[epsilon]

    options = {"loss": "cross_entropy", "epochs": EPOCHS, "batch_size": BATCH, "subset": train}
    privacy = jg.Privacy(clip=CLIP, delta=DELTA, epsilon=epsilon)
    history = jg.fit(ours, x, y, **options, optimizer=optax.sgd(rate), privacy=privacy)

    sgd, data = torch.optim.SGD(theirs.parameters(), rate), (x[train], y[train])
    take = opacus_steps(theirs, sgd, data, mode="ghost", noise=noise, batch_size=BATCH)
    take(history.privacy.steps)

    def accuracy(net: nn.Module) -> float:
        logits = net.eval()(torch.from_numpy(x[test]).to(DEVICE))
        return float(np.mean(logits.argmax(1).cpu().numpy() == y[test]))

    return accuracy(ours), accuracy(theirs), history.privacy.noise


def row(x: np.ndarray, y: np.ndarray, epsilon: float) -> list[str]:
    from opacus.accountants.utils import get_noise_multiplier

    steps = {"sample_rate": BATCH / ROWS, "steps": EPOCHS * ROWS // BATCH, "accountant": "prv"}
    noise = get_noise_multiplier(target_epsilon=epsilon, target_delta=DELTA, **steps)
    *both, noises = np.transpose([accuracies(x, y, epsilon, noise, seed) for seed in range(SEEDS)])
    cells = [f"{each.mean():.1%} ± {each.std(ddof=1):.1%}" for each in both]
    return [f"{epsilon:g}", *cells, f"{noises[0]:.3f}", f"{noise:.3f}"]


def run(folder: str) -> str:
    x, y = mnist(folder)
    with warnings.catch_warnings(action="ignore"):  # Opacus warns of its generator and its hooks.
        rows = [row(x, y, epsilon) for epsilon in LEARNING_RATES]
    return table(["epsilon", "jaxgrad", "Opacus", "jaxgrad's noise", "Opacus' noise"], rows)
