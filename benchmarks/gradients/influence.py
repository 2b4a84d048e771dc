"""Influence against retraining, against flipped labels, and beside Kronfluence."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from scipy.stats import spearmanr

import jaxgrad as jg
from benchmarks.common.harness import Contender, compare
from benchmarks.common.labelled_data import CLASSES, TRAINING, flipped, mnist, network
from benchmarks.common.report import table
from benchmarks.common.results import Comparison

LOSS = "cross_entropy"
ROWS, QUERIES, HALVES, REPEATS, SEEDS = 4000, 500, 50, 3, 5
SETTINGS = {
    '`"kfac"`': {},
    '`"kfac"`, `damping=3`': {"damping": 3.0},
    '`"kfac"`, `damping=0.1`': {"damping": 0.1},
    '`"dot"`': {"method": "dot"},
}


@dataclasses.dataclass(frozen=True)
class Split:
    x: np.ndarray
    y: np.ndarray
    on: tuple[np.ndarray, np.ndarray]

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, seed: int = 0) -> "Split":
        order = np.random.default_rng(seed).permutation(len(x))
        train, test = order[:ROWS], order[-QUERIES:]
        return cls(x[train], y[train], (x[test], y[test]))

    def trained(self, seed: int, subset: np.ndarray | None = None, steps: int = 320) -> jg.MLP:
        model = network(self.x.shape[1], CLASSES, "relu", seed)
        options = TRAINING | {"learning_rate": 0.003, "steps": steps}
        jg.fit(model, self.x, self.y, loss=LOSS, subset=subset, seed=seed, **options)
        return model

    def scores(self, model: jg.MLP, **options: object) -> np.ndarray:
        return jg.influence(model, self.x, self.y, on=self.on, loss=LOSS, **options)


def peer(split: Split, model: jg.MLP) -> Callable[..., np.ndarray]:
    from benchmarks.gradients.kronfluence_peer import scores

    return functools.partial(scores, model, (split.x, split.y), split.on)


def retraining(folder: str) -> str:
    """A half's scores, summed, should rank the halves as the losses after training on them do."""
    split, rng = Split.of(*mnist(folder)), np.random.default_rng(1)
    halves = np.array([rng.permutation(ROWS) < ROWS // 2 for _ in range(HALVES)])

    def real_losses(number: int) -> np.ndarray:
        models = (split.trained(1 + REPEATS * number + i, halves[number]) for i in range(REPEATS))
        return np.mean([jg.losses(model, *split.on, loss=LOSS) for model in models], axis=0)

    def correlation(scores: np.ndarray) -> str:
        pairs = zip(-(halves @ scores).T, real.T, strict=True)
        return f"{np.mean([spearmanr(*pair).statistic for pair in pairs]):.2f}"

    real, model = np.array([real_losses(number) for number in range(HALVES)]), split.trained(0)
    rows = [[name, correlation(split.scores(model, **how))] for name, how in SETTINGS.items()]
    rows.append(["Kronfluence, EK-FAC", correlation(peer(split, model)())])
    return table(["scores", "rank correlation"], rows)


def wrong_labels(folder: str) -> str:
    data, lengths = mnist(folder), (250, 1000, 4000)
    found: dict[str, dict[int, list[float]]] = {}
    for seed in range(SEEDS):
        clean = Split.of(*data, seed)
        split = dataclasses.replace(clean, y=flipped(clean.y, 0.05, np.random.default_rng(seed)))
        is_wrong = split.y != clean.y
        for steps in lengths:
            arguments = split.trained(seed, steps=steps), split.x, split.y
            for name, scores in {
                "loss": jg.losses(*arguments, loss=LOSS),
                'self-influence, `"kfac"`': jg.influence(*arguments, loss=LOSS),
                'self-influence, `"dot"`': jg.influence(*arguments, loss=LOSS, method="dot"),
            }.items():
                share = is_wrong[np.argsort(-scores)[: ROWS // 10]].sum() / is_wrong.sum()
                found.setdefault(name, {}).setdefault(steps, []).append(share)
    header = ["top 10% by", *(f"after {steps:,} steps" for steps in lengths)]
    rows = [[name, *(f"{np.mean(v):.0%}" for v in each.values())] for name, each in found.items()]
    return table(header, rows)


def speed(folder: str) -> Comparison:
    split = Split.of(*mnist(folder))
    model = split.trained(0)
    # The two approximate H in different ways, so they are compared where H is the identity.
    few = dataclasses.replace(split, x=split.x[:100], y=split.y[:100])
    ours = Contender(
        "jaxgrad, K-FAC",
        {"defaults": lambda: split.scores(model)},
        units=1,
        check=lambda: few.scores(model, method="dot"),
    )
    theirs = Contender(
        "Kronfluence, EK-FAC",
        {"defaults": peer(split, model)},
        units=1,
        check=lambda: peer(few, model)("identity"),
    )
    agree = lambda a, b: np.allclose(a, b, rtol=1e-3, atol=1e-4 * np.abs(b).max())
    title = f"`influence` of {ROWS:,} rows on {QUERIES}"
    return compare(title, "run", [ours, theirs], agree=agree)
