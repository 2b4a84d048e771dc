"""Active learning with every method. Usage: python -m benchmarks.learning_curves DATA_FOLDER"""

import dataclasses
import sys

import numpy as np
from flax import nnx
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import jaxgrad as jg
from benchmarks.pages import data_file, machine, publish, save_figure, table

SEEDS, ROUNDS, STEPS, BATCH = 5, 6, 1000, 64
METHODS = ["random", "lcmd", "coreset", "badge", "egl"]


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    x: np.ndarray
    y: np.ndarray
    loss: str
    first: int
    each_round: int


def curves(task: Task, seed: int) -> dict[str, list[float]]:
    """The test error after the first labels and after each round. Each seed has its own split."""
    classify = task.loss == "cross_entropy"
    test, pool = np.split(np.random.default_rng(seed).permutation(len(task.x)), [len(task.x) // 5])
    labeled = {m: pool[: task.first] for m in METHODS if classify or m != "badge"}
    errors: dict[str, list[float]] = {method: [] for method in labeled}

    def new_model(rows: np.ndarray) -> nnx.Module:
        options = {"depth": 2, "width": 128, "batch_norm": False, "activation": "silu"}
        model = jg.MLP(task.x.shape[1], 10 if classify else 1, **options, rngs=nnx.Rngs(seed))
        return model if classify else jg.standardized(model, task.x, task.y, subset=rows)

    for turn in range(ROUNDS + 1):
        models = [new_model(rows) for rows in labeled.values()]
        options = {"steps": STEPS, "batch_size": BATCH, "learning_rate": 0.01, "decay": "cosine"}
        jg.fit_many(
            models, task.x, task.y, subsets=labeled.values(), loss=task.loss, seed=seed, **options
        )
        for (method, rows), model in zip(labeled.items(), models, strict=True):
            output, truth = jg.predict(model, task.x, subset=test), task.y[test]
            wrong = output.argmax(axis=1) != truth if classify else (output[:, 0] - truth) ** 2
            errors[method].append(100 * wrong.mean() if classify else wrong.mean() ** 0.5)
            if turn < ROUNDS:
                how = {"method": method, "loss": task.loss, "seed": ROUNDS * seed + turn}
                picks = jg.select(model, task.x, task.each_round, labeled=rows, subset=pool, **how)
                labeled[method] = np.append(rows, picks)
    return errors


def main(folder: str) -> None:
    tables = {name: np.loadtxt(data_file(folder, f"{name}.txt")) for name in ("kin8nm", "protein")}
    tasks = [Task(name, v[:, :-1], v[:, -1], "mse", 256, 256) for name, v in tables.items()]
    images, labels = load_digits(return_X_y=True)
    tasks.append(Task("digits", images / 16, labels, "cross_entropy", 30, 30))

    figure, columns = Figure((11, 3.4), layout="constrained"), []
    for task, ax in zip(tasks, figure.subplots(1, 3), strict=True):
        runs = [curves(task, seed) for seed in range(SEEDS)]
        errors = {method: np.array([run[method] for run in runs]) for method in runs[0]}
        counts, cells = task.first + task.each_round * np.arange(ROUNDS + 1), {}
        random = errors["random"][:, 1:].mean(axis=1)
        for method, values in errors.items():
            ax.plot(counts, values.mean(axis=0), f"C{METHODS.index(method)}.-", label=method)
            own = values[:, 1:].mean(axis=1)
            versus = (
                f" ({own.mean() / random.mean() - 1:+.1%}, wins {sum(own < random)} of {SEEDS})"
            )
            cells[method] = f"{own.mean():#.4g}" + versus * (method != "random")
        unit = "RMSE" if task.loss == "mse" else "% wrong"
        ax.set(title=task.name, xlabel="labelled rows", ylabel=f"test {unit}")
        columns.append((f"{task.name}, {unit}", cells))
    ax.legend()
    save_figure(figure, "learning-curves.png")
    rows = [[f"`{m}`", *(cells.get(m, "") for _, cells in columns)] for m in METHODS]
    text = table(["method", *(title for title, _ in columns)], rows)
    publish("active-learning.md", "curves", f"{text}\n\n{machine()}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "data")
