"""The same influence scores by Kronfluence, from the same weights."""

import logging
import tempfile
import warnings

import numpy as np
import torch
from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
from torch import nn
from torch.utils.data import TensorDataset

import jaxgrad as jg

Pair = tuple[np.ndarray, np.ndarray]
BATCH = 500


class Classification(Task):
    def compute_train_loss(
        self, batch: list[torch.Tensor], model: nn.Module, sample: bool = False
    ) -> torch.Tensor:
        logits, labels = model(batch[0]), batch[1]
        if sample:
            labels = torch.distributions.Categorical(logits=logits.detach()).sample()
        return nn.functional.cross_entropy(logits, labels, reduction="sum")

    def compute_measurement(self, batch: list[torch.Tensor], model: nn.Module) -> torch.Tensor:
        return self.compute_train_loss(batch, model)


def scores(model: jg.MLP, train: Pair, queries: Pair, strategy: str = "ekfac") -> np.ndarray:
    """With the damping that it derives from the eigenvalues."""
    width, classes = model.head.kernel.shape
    layers = nn.Linear(train[0].shape[1], width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    net = jg.to_torch(model, like=nn.Sequential(*layers, nn.Linear(width, classes, bias=False)))
    rows, columns = (TensorDataset(*map(torch.from_numpy, each)) for each in (train, queries))
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        task, quiet = Classification(), {"disable_tqdm": True, "log_level": logging.ERROR}
        on_cpu = not torch.cuda.is_available()
        analyzer = Analyzer("a", prepare_model(net, task), task, on_cpu, output_dir=folder, **quiet)
        analyzer.fit_all_factors("f", rows, BATCH, factor_args=FactorArguments(strategy))
        options = ScoreArguments(damping_factor=None)
        analyzer.compute_pairwise_scores("s", "f", columns, rows, BATCH, BATCH, score_args=options)
        return analyzer.load_pairwise_scores("s")["all_modules"].numpy().T
