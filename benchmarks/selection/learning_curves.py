"""Active learning with every method."""

import dataclasses
import sys
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import jaxgrad as jg
from benchmarks.common.data import data_file
from benchmarks.common.labelled_data import CLASSES, TRAINING, flipped, mnist, network
from benchmarks.common.pages import save_figure
from benchmarks.common.report import table
from jaxgrad._base.types import Model

SEEDS, ROUNDS = 5, 5
METHODS = ["random", "bait", "lcmd", "coreset", "badge", "margin", "entropy", "egl"]
FOR_CLASSES = ("badge", "margin", "entropy")

Curves = dict[str, np.ndarray]
"""For each method, the test errors with shape (seeds, numbers of labels)."""


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    x: np.ndarray
    y: np.ndarray
    batch: int
    """The labels at the start, and those that each round adds."""
    wrong_share: float = 0.0
    rare_share: float = 1.0
    """Of the rows of the upper half of the classes, the share that stays in the pool."""
    dropout: float = 0.0
    further: tuple[int, ...] = (8, 10, 12, 15, 18, 24)
    """Random labels go on to these multiples of `batch`, to show what the others' are worth."""

    @property
    def loss(self) -> str:
        return "mse" if self.y.dtype.kind == "f" else "cross_entropy"

    @property
    def unit(self) -> str:
        return "RMSE" if self.loss == "mse" else "% wrong"

    def counts(self, method: str) -> np.ndarray:
        further = self.further if method == "random" else ()
        return self.batch * np.array([*range(1, ROUNDS + 2), *further])

    def trained(self, y: np.ndarray, rows: np.ndarray, seed: int) -> Model:
        outputs = 1 if self.loss == "mse" else CLASSES
        model = network(self.x.shape[1], outputs, "silu", seed, self.dropout)
        if self.loss == "mse":
            model = jg.standardized(model, self.x, y, subset=rows)
        jg.fit(model, self.x, y, subset=rows, loss=self.loss, seed=seed, **TRAINING)
        return model

    def error(self, model: Model, test: np.ndarray) -> float:
        output, truth = jg.predict(model, self.x, subset=test), self.y[test]
        if self.loss == "mse":
            return np.mean((output[:, 0] - truth) ** 2) ** 0.5
        return 100 * np.mean(output.argmax(axis=1) != truth)


class ConvolutionalTask(Task):
    def trained(self, y: np.ndarray, rows: np.ndarray, seed: int) -> Model:
        import torch

        from benchmarks.common.twins import TorchCNN

        torch.manual_seed(seed)
        net, options = TorchCNN(), {"steps": 200, "batch_size": 32, "learning_rate": 0.002}
        jg.fit(net, self.x, y, subset=rows, loss=self.loss, seed=seed, **TRAINING | options)
        return net


def one_split(task: Task, methods: Sequence[str], seed: int) -> dict[str, list[float]]:
    """The test error after the first labels and after each round. Test labels are never changed."""
    rng, y = np.random.default_rng(seed), task.y
    test, pool = np.split(rng.permutation(len(y)), [len(y) // 5])
    if task.wrong_share:
        y = flipped(y, task.wrong_share, rng)
    if task.rare_share < 1:
        pool = pool[(y[pool] < CLASSES // 2) | (rng.random(len(pool)) < task.rare_share)]

    first, errors = task.trained(y, pool[: task.batch], seed), {}
    for method in methods:
        model, rows = first, pool[: task.batch]
        errors[method] = [task.error(model, test)]
        for turn, k in enumerate(np.diff(task.counts(method))):
            how = {"method": method, "loss": task.loss, "seed": 100 * seed + turn}
            rows = np.append(rows, jg.select(model, task.x, k, labeled=rows, subset=pool, **how))
            model = task.trained(y, rows, seed)
            errors[method].append(task.error(model, test))
    return errors


def curves(task: Task, methods: Sequence[str] = METHODS, seeds: int = SEEDS) -> Curves:
    methods = [each for each in methods if task.loss != "mse" or each not in FOR_CLASSES]
    runs = [one_split(task, methods, seed) for seed in range(seeds)]
    errors = {method: np.array([run[method] for run in runs]) for method in methods}
    for method, values in errors.items():
        print(task.name, method, values.mean(axis=0).round(4), file=sys.stderr, flush=True)
    return errors


def worth(task: Task, errors: Curves, method: str) -> str:
    """The random labels that give the error of the method's last round, by interpolation."""
    random = np.minimum.accumulate(errors["random"].mean(axis=0))
    counts, own = task.counts("random"), errors[method][:, ROUNDS].mean()
    if own < random[-1]:
        return f"over {counts[-1]:,}"
    if own > random[0]:
        return f"under {counts[0]:,}"
    return f"{round(np.exp(np.interp(-own, -random, np.log(counts))), -1):,.0f}"


def summary(results: list[tuple[Task, Curves]]) -> str:
    def mean(task: Task, errors: Curves, method: str) -> str:
        own, random = (errors[each][:, 1 : ROUNDS + 1].mean(axis=1) for each in (method, "random"))
        versus = f" ({own.mean() / random.mean() - 1:+.0%}, {sum(own < random)} of {len(own)})"
        return f"{own.mean():#.3g}" + ("" if method == "random" else versus)

    def last(task: Task, errors: Curves, method: str) -> str:
        error = f"{errors[method][:, ROUNDS].mean():#.3g}"
        if method == "random":
            twice = errors[method][
                :, list(task.counts(method)).index(2 * (ROUNDS + 1) * task.batch)
            ]
            return f"{error}; with twice the labels {twice.mean():#.3g}"
        return f"{error}, worth {worth(task, errors, method)}"

    headers = {
        mean: ["mean over the rounds", *(f"{task.name}, {task.unit}" for task, _ in results)],
        last: ["last round", *(f"{t.name}, {(ROUNDS + 1) * t.batch} labels" for t, _ in results)],
    }
    tables = []
    for cell, header in headers.items():
        rows = [
            [f"`{m}`", *(cell(task, errors, m) if m in errors else "" for task, errors in results)]
            for m in (*METHODS, "bald")
        ]
        tables.append(table(header, [row for row in rows if any(row[1:])]))
    return "\n\n".join(tables)


def plot(results: list[tuple[Task, Curves]]) -> None:
    figure = Figure((10, 6.4), layout="constrained")
    for (task, errors), ax in zip(results, figure.subplots(2, 2).flat, strict=True):
        for method, values in errors.items():
            style = f"C{METHODS.index(method)}.-"
            ax.plot(task.counts(method)[:9], values.mean(axis=0)[:9], style, label=method)
        ax.set(title=task.name, xlabel="labelled rows", ylabel=f"test {task.unit}")
    figure.axes[0].legend(ncols=2)
    save_figure(figure, "learning-curves.png")


def four_tasks(folder: str) -> list[Task]:
    images, labels = load_digits(return_X_y=True)
    tasks = [Task("MNIST", *mnist(folder), 50), Task("digits", images / 16, labels, 30)]
    for name in ("kin8nm", "protein"):
        values = np.loadtxt(data_file(folder, f"{name}.txt"))
        tasks.append(Task(name, values[:, :-1], values[:, -1], 128))
    return tasks


def clean(folder: str) -> str:
    results = [(task, curves(task)) for task in four_tasks(folder)]
    plot(results)
    return summary(results)


def half(folder: str) -> str:
    """One point of the MNIST curves, on more seeds: five leave it uncertain by several percent."""
    task, seeds = Task("MNIST", *mnist(folder), 50, further=(12,)), 3 * SEEDS
    errors = curves(task, ["random", "bait"], seeds)

    def row(method: str) -> list[str]:
        last = errors[method][:, -1]
        spread = last.std(ddof=1) / seeds**0.5
        return [f"`{method}`", f"{task.counts(method)[-1]}", f"{last.mean():.1f} ± {spread:.1f}"]

    return table(["method", "labels", f"% wrong, {seeds} seeds"], map(row, errors))


def hard(folder: str) -> str:
    noisy = Task("noisy", *mnist(folder), 50, wrong_share=0.2, further=(8, 12, 18))
    tasks = [noisy, dataclasses.replace(noisy, name="unbalanced", wrong_share=0, rare_share=0.1)]
    methods = ["random", "bait", "lcmd", "badge", "margin"]
    return summary([(task, curves(task, methods)) for task in tasks])


def dropout(folder: str) -> str:
    """BALD needs dropout, so its peers are run again on the same network."""
    tasks = [dataclasses.replace(t, dropout=0.2, further=(8, 12, 18)) for t in four_tasks(folder)]
    methods = ["random", "bait", "margin", "bald"]
    return summary([(task, curves(task, methods)) for task in tasks])


def cnn(folder: str) -> str:
    x, y = mnist(folder)
    task = ConvolutionalTask("CNN", x.reshape(-1, 1, 28, 28), y, 50, further=(8, 12, 18))
    errors = curves(task, ["random", "bait", "margin"], seeds=1)
    rows = []
    for method, values in errors.items():
        last = "" if method == "random" else worth(task, errors, method)
        rows.append([f"`{method}`", *(f"{each:.1f}" for each in values[0, : ROUNDS + 1]), last])
    header = ["% wrong", *(f"{count} labels" for count in task.counts("bait")), "worth"]
    return table(header, rows)
