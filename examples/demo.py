"""The three jobs end to end, on data that ships in packages. It saves demo.png."""

import time

import jax
import numpy as np
from flax import nnx
from matplotlib.figure import Figure, SubFigure
from skimage.data import camera
from statsmodels.datasets import co2

import jaxgrad as jg


def fit_image(figure: SubFigure) -> None:
    image = camera() / 255
    points = np.indices(image.shape).reshape(2, -1).T / 511
    x, y = jax.device_put((points, image.reshape(-1)))  # Every call below reads them in place.
    print(f"Running on {jax.devices()[0].device_kind}")

    models = []
    for seed, subset in enumerate([np.full(len(x), True), points[:, 1] < 0.6]):
        model, started = jg.MLP(2, 1, rngs=nnx.Rngs(seed)), time.perf_counter()
        jg.fit(model, x, y, epochs=8, learning_rate=0.005, decay="cosine", subset=subset)
        seconds = time.perf_counter() - started
        note = "as the first call" if seed == 0 else "with the same program"
        print(f"Trained on {subset.sum():,} points in {seconds:.1f} s, {note}")
        shown = np.where(subset, jg.predict(model, x)[:, 0], np.nan)
        show(figure, 3 + seed, shown, f"MLP, {subset.sum():,} points, {seconds:.1f} s")
        models.append(model)

    grid, started = jg.GridMLP(2, 1, resolution=512, rngs=nnx.Rngs(0)), time.perf_counter()
    jg.fit(grid, x, y, epochs=14, batch_size=1024, decay="cosine")
    seconds = time.perf_counter() - started
    result = f"{-10 * np.log10(jg.losses(grid, x, y).mean()):.0f} dB in {seconds:.1f} s"
    print(f"Fitted a hash grid to {result}")
    show(figure, 2, jg.predict(grid, x), f"GridMLP, {result}")

    started = time.perf_counter()
    scores = jg.grad_norms(models[0], x, y)
    print(f"Scored {len(x):,} points by gradient norm in {time.perf_counter() - started:.1f} s")
    started = time.perf_counter()
    picks = jg.select(models[0], x, 64, wrt="head")
    print(f"Picked {len(picks)} of them to label in {time.perf_counter() - started:.1f} s")
    show(figure, 1, image, "the image")
    show(figure, 5, scores.norm / np.quantile(scores.norm, 0.98), "MLP's gradient norms", "magma")


def forecast(figure: SubFigure) -> None:
    level = co2.load_pandas().data["co2"]
    # The level climbs out of the range that training sees, and its weekly changes do not.
    windows = jg.Windows(level.diff(), length=52, horizon=26, on_nan="skip")
    train, val, test = windows.split(0.7, 0.85)
    network = jg.MLP(52, 26, depth=2, dropout=0.2, rngs=nnx.Rngs(0))
    model = jg.standardized(network, train)
    jg.fit(model, train, epochs=100, batch_size=64, validation=val, patience=10)

    rows, values = test.target_rows, level.to_numpy()
    last = values[rows[:, :1] - 1]
    predicted = last + jg.predict(model, test).cumsum(axis=1)
    ours, naive = (np.sqrt(np.mean((each - values[rows]) ** 2)) for each in (predicted, last))
    result = f"RMSE {ours:.2f} ppm, against {naive:.2f} for repeating the last value"
    print(f"Forecast CO2 for 26 weeks: {result}")

    ax = figure.add_subplot()
    ax.plot(level.iloc[rows.min() - 26 :], color="grey", label="measured")
    for i in range(0, len(test), 26):
        ax.plot(level.index[rows[i]], predicted[i], color="C3", label=None if i else "forecast")
    ax.set(title=f"CO2 at Mauna Loa, 26 weeks ahead: {result}", ylabel="ppm")
    ax.legend()


def show(figure: SubFigure, place: int, values: np.ndarray, title: str, cmap: str = "gray") -> None:
    ax = figure.add_subplot(1, 5, place)
    ax.imshow(values.reshape(512, 512), cmap=cmap, vmin=0, vmax=1)
    ax.set(title=title, xticks=[], yticks=[])


if __name__ == "__main__":
    started = time.perf_counter()
    picture = Figure((15, 6.8), layout="constrained")
    top, bottom = picture.subfigures(2)
    fit_image(top)
    forecast(bottom)
    picture.savefig("demo.png")
    print(f"Saved demo.png. The three jobs took {time.perf_counter() - started:.1f} s in all.")
    print("Compiled programs are kept on disk, so only the first run waits for them.")
