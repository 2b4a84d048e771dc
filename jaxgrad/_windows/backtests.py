"""A model trained on each fold, and its forecasts scored beside those of repeating a season."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import External, Model
from jaxgrad._data.columns import library_of, to_numpy
from jaxgrad._data.indices import slabs
from jaxgrad._engine.placement import place
from jaxgrad._losses.kinds import CLASSIFICATION, kind_of
from jaxgrad._models.questions import question_of
from jaxgrad._models.structure import is_one_model
from jaxgrad._predict import predict
from jaxgrad._scaling.calibrate import calibrated
from jaxgrad._torch.losses import known_loss
from jaxgrad._training.fit import fit
from jaxgrad._training.options import passed_on
from jaxgrad._windows.forecasts import as_frame, frame_library, true_values
from jaxgrad._windows.layout import Labels
from jaxgrad._windows.lazy import rows_at
from jaxgrad._windows.starts import Starts
from jaxgrad._windows.stored import StoredWindows
from jaxgrad._windows.windows import Windows

_Levels: TypeAlias = tuple[float, ...] | None

_OF_ONE_RUN = {
    "subset": "Pass a part of a split as the windows, or give some of them a sample_weight of 0.",
    "checkpoint": "To resume long runs, loop over windows.folds(n) and give each fit a path.",
    "scheduler": "Pass decay, or a function of the step as learning_rate.",
}
"""The options of `fit` that cannot serve several folds, each with what to do instead."""


class _Fold(NamedTuple):
    test: StoredWindows
    rows: np.ndarray
    """The stored rows that are forecast, with the axes (windows, steps)."""
    predictions: np.ndarray
    """With the axes (windows, steps, targets, levels). Without quantiles there is one level."""
    levels: _Levels


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Backtest:
    """The result of `backtest`. Its frames are of the series' own library, as `to_frame`'s are."""

    table: Any
    """The forecasts of all folds, as `to_frame` gives them, after a column `fold`."""
    scores: Any
    """A row for each fold and target. The columns that start with `naive_` are the baseline's."""
    _folds: list[_Fold]
    _labels: Labels

    def plot(self, series: object = None, *, target: object = None, ax: External = None) -> Any:
        """Draws one series, with its forecasts end to end. Returns the matplotlib axes.

        Args:
            series: Its id, or a tuple with one for each column of `groups`. By default the first.
            target: The column to draw. By default the first.
            ax: The axes to draw on. By default those of a new figure.
        """
        labels, stored = self._labels, self._folds[0].test
        layout, geometry = stored.layout, stored.source.geometry
        name = labels.target_names[0] if target is None else str(target)
        column = labels.target_names.index(checks.choice("target", name, labels.target_names))
        number, ax = self._number_of(series), checks.axes_or_new(ax)

        def times(rows: np.ndarray) -> np.ndarray:
            places = rows - layout.firsts[number]
            if (timeline := labels.timeline) is None:
                return places
            moments = timeline.moments(np.full(len(rows), number), places)
            return timeline.times.as_numpy(timeline.times.to_wall(moments))

        shown = list(_end_to_end(self._folds, number))
        forecast = np.concatenate([fold.rows[i] for fold, i in shown])
        first = max(forecast[0] - geometry.span + geometry.horizon, layout.firsts[number])
        rows = np.arange(first, forecast[-1] + 1)
        # The point, the lowest level and the highest. NaN leaves a gap where there is no forecast.
        lines = np.full((len(rows), 3), np.nan)
        values = np.concatenate([fold.predictions[i, :, column] for fold, i in shown])
        levels = self._folds[0].levels
        lines[forecast - first] = np.c_[_points(values, levels), values[:, [0, -1]]]
        ax.plot(times(rows), lines[:, 0], "C0.-", ms=3, label="forecast")
        if levels and len(levels) > 1:
            band = f"{100 * levels[0]:g}% to {100 * levels[-1]:g}%"
            ax.fill_between(times(rows), *lines[:, 1:].T, color="C0", alpha=0.25, label=band)
        begins = np.unique([fold.test.own_rows[0, number] for fold, _ in shown])
        for i, time in enumerate(times(begins)):
            ax.axvline(time, color="grey", linestyle=":", label=None if i else "a fold begins")
        # With dots, or a value between two unknown ones would not show.
        ax.plot(times(rows), _values(stored, rows)[:, column], "k.-", lw=0.7, ms=3, label="true")
        if times(rows[:1]).dtype.kind == "M":
            dates = checks.optional_import("matplotlib.dates", needed_by="plot()")
            ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))
        title = ", ".join(f"{each.name} {each.item(number)}" for each in labels.ids)
        ax.set(xlabel=str(labels.time_name), ylabel=name, title=title)
        ax.legend(ncols=2, fontsize="small")
        return ax

    def _number_of(self, series: object) -> int:
        rows = np.concatenate([fold.rows[:, 0] for fold in self._folds])
        tested = np.unique(self._folds[0].test.layout.series_of(rows)).tolist()
        wanted = tuple(series) if isinstance(series, list) else series
        for number in tested:
            if series is None or self._labels.id_of(number) == wanted:
                return number
        others = self._labels.listing(np.array(tested))
        raise ValueError(f"There are no forecasts for {series!r}, but only for {others}.")

    def __repr__(self) -> str:
        names, count = ("mase", "naive_mase", "scored"), len(self._folds)
        ours, naive, scored = (np.mean(self.scores[name].to_numpy()) for name in names)
        scores = f"MASE {ours:.3g}, naive {naive:.3g}"
        share = f", on {scored:.1%} of the known values" if scored < 1 else ""
        return f"Backtest({count} fold{'s' if count > 1 else ''}, {scores}{share})"


def _end_to_end(folds: list[_Fold], series: int) -> Iterator[tuple[_Fold, int]]:
    """The windows of a series whose targets begin after the last one's have ended."""
    end = -1
    for fold in folds:
        for i in np.flatnonzero(fold.test.layout.series_of(fold.rows[:, 0]) == series):
            if fold.rows[i, 0] > end:
                end = fold.rows[i, -1]
                yield fold, int(i)


def _points(predictions: np.ndarray, levels: _Levels) -> np.ndarray:
    """The predictions, or their medians. Levels that lie on one side of 0.5 give none."""
    if levels is None:
        return predictions[..., 0]
    shares = [np.interp(0.5, levels, one, left=np.nan, right=np.nan) for one in np.eye(len(levels))]
    return predictions @ np.array(shares)


def backtest(
    make_model: Callable[[Windows], Model],
    windows: Windows,
    *,
    folds: int = 3,
    size: int | None = None,
    season: int = 1,
    validation: int | None = None,
    calibrate: bool = False,
    **fit_options: Any,
) -> Backtest:
    """Trains a new model on each of `windows.folds(folds, size)`, and scores its forecasts.

    No model sees a value from after its first forecast's cutoff, also where there is a `gap`.
    Under a Poisson loss, the forecasts are the means and not their logs.

    Args:
        make_model: From a fold's training windows to an untrained model.
        windows: The whole of the data.
        folds: The number of test periods. The last one ends with the data.
        size: The steps in each. By default the horizon, which is one window per series.
        season: The steps in one cycle. The naive forecast repeats the last cycle, and MASE divides
            by each series' mean absolute change over a cycle, up to the fold's first cutoff.
        validation: The steps at the end of each fold's training period to validate on instead.
        calibrate: Whether to forecast with the model `calibrated` on those steps.
        fit_options: The rest are `fit`'s. `sample_weight` has an entry for each of `windows`.

    Examples:
        >>> w = jg.Windows(np.sin(np.arange(300) / 2), length=12, horizon=4)
        >>> make = lambda train: jg.MLP(w.input_shape, w.target_shape, rngs=nnx.Rngs(0))
        >>> result = jg.backtest(make, w, folds=2, epochs=5)
        >>> list(result.table.columns)
        ['fold', 'cutoff', 'time', 'step', 'target', 'target_predicted']
    """
    count, season = checks.integer("folds", folds), checks.integer("season", season)
    _check_call(make_model, windows, validation, calibrate, fit_options)
    kind = kind_of(known_loss(fit_options.get("loss", "mse")))
    if kind in CLASSIFICATION or not windows._stored().source.geometry.horizon:
        raise ValueError(
            "backtest scores forecasts of quantities, with a horizon of 1 or more. For labels, "
            "loop over windows.folds(n), and give fit each test part as validation, with metrics."
        )
    if calibrate and kind != "quantiles":
        raise ValueError("calibrate=True takes loss=Quantiles([...]).")
    pairs, labels = windows.folds(count, size), windows._own_labels()
    whole, weights = windows._stored(), fit_options.pop("sample_weight", None)
    if weights is not None and len(weights := to_numpy("sample_weight", weights)) != len(windows):
        raise ValueError(
            f"sample_weight has {len(weights):,} entries for {len(windows):,} windows."
        )
    library = frame_library(labels)
    # A name that the table would have twice shows now, and not after the training.
    _table(library, pairs[0][1], np.zeros((len(pairs[0][1]), *windows.target_shape)), None, 0)

    results, tables, scores = [], [], []
    placed: dict[str, Any] = {name: fit_options.get(name) for name in ("mesh", "progress")}
    for number, (train, test) in enumerate(pairs):
        low, high = train._stored().own_rows
        past = whole.between(low, np.maximum(high - whole.source.geometry.gap, low))
        (train,) = windows._parts([past])  # It knows no later category.
        held_out = None
        if validation is not None:
            train, held_out = _held_out(train, validation, number)
        if weights is not None:
            positions = whole.starts.searchsorted(train._stored().starts[:])
            fit_options["sample_weight"] = weights[positions]
        model = make_model(train)
        if question_of(model).windows:
            checks.warn(
                "make_model gave a model that has been trained before. If it has seen a fold's "
                "test period, the scores are too good. Build a new network inside make_model."
            )
        fit(model, train, validation=held_out, **fit_options)
        if calibrate and held_out is not None:
            model = calibrated(model, held_out, **placed)

        outputs, question = predict(model, test, **placed), question_of(model)
        if question.gives_logs:
            outputs = np.exp(outputs)
        tables.append(_table(library, test, outputs, question.levels, number))
        outputs = outputs.reshape(len(test), test.target_shape[0], len(labels.target_names), -1)
        rows = rows_at(test._stored().starts[:], whole.source.geometry.target_offsets)
        fold = _Fold(test._stored(), rows, outputs, question.levels)
        results.append(fold)
        names = {"fold": np.full(outputs.shape[2], number), "target": list(labels.target_names)}
        scores.append(names | _scores(fold, past, season))

    columns = {name: np.concatenate([each[name] for each in scores]) for name in scores[0]}
    on_nan = whole.facts.spec.on_nan
    if on_nan in ("skip", "ffill") and np.any(columns["scored"] < 1):
        checks.warn(
            f"The backtest scores as few as {np.nanmin(columns['scored']):.1%} of a fold's known "
            f"values, since on_nan={on_nan!r} leaves out windows that lack any. To "
            'score the rest, pass on_nan="mask" to Windows, and min_length for new series.'
        )
    table = library.concat(tables)
    if library.__name__ == "pandas":
        table = table.reset_index(drop=True)
    return Backtest(table, as_frame(library, list(columns.items())), results, labels)


def _check_call(
    make_model: object,
    windows: object,
    validation: object,
    calibrate: bool,
    options: dict[str, Any],
) -> None:
    if not callable(make_model) or is_one_model(make_model):
        raise TypeError(
            "make_model must be a function that builds a new model for each fold, such as lambda "
            f"train: standardized(MLP(...), train), but got a {type(make_model).__name__}."
        )
    if not isinstance(windows, Windows):
        raise TypeError(f"backtest takes a Windows, but got a {type(windows).__name__}.")
    for name, cure in _OF_ONE_RUN.items():
        if options.get(name) is not None:
            raise ValueError(f"{name} belongs to one run, and backtest makes several. {cure}")
    if library_of(options.get("optimizer")) == "torch":
        raise ValueError(
            "A PyTorch optimizer holds one model's parameters, and backtest makes several. Pass "
            "learning_rate and weight_decay, or an optax optimizer."
        )
    if validation is not None or calibrate:
        name = "validation, the steps that each fold holds out at its end,"
        checks.integer(name, validation, minimum=windows._stored().source.geometry.horizon)
    # `fit` would find these only after `make_model`, which may have converted a module.
    given = {name: each for name, each in options.items() if name not in _OF_ONE_RUN}
    given["validation"] = None if validation is None else windows
    place(passed_on("backtest", given, _OF_ONE_RUN).mesh)


def _held_out(past: Windows, steps: int, fold: int) -> tuple[Windows, Windows]:
    try:
        return past.folds(1, steps)[0]
    except ValueError:  # Its advice is about the arguments of `folds`.
        raise ValueError(
            f"validation={steps} leaves fold {fold} no window to train on, or none to validate on. "
            f"It has {np.ptp(past._stored().own_rows, axis=0).max():,} steps before its test."
        ) from None


def _table(
    library: ModuleType, test: Windows, outputs: np.ndarray, levels: _Levels, fold: int
) -> External:
    table = test.to_frame(outputs, quantiles=levels)
    columns = [(name, table[name]) for name in table.columns]
    return as_frame(library, [("fold", np.full(len(table), fold)), *columns])


# Scores. Each has an entry for each target, and passes over the values that are unknown.


def _scores(fold: _Fold, past: StoredWindows, season: int) -> dict[Hashable, np.ndarray]:
    test, rows = fold.test, fold.rows.ravel()
    truth, series = _values(test, rows), test.layout.series_of(rows)
    scales = _seasonal_changes(past, season)
    scales[scales == 0] = np.nan  # MASE is not defined for a series that has never changed.

    def scaled(errors: np.ndarray) -> np.ndarray:
        sums, counts = _by_series(np.abs(errors), series, len(scales))
        return _ratio(sums, counts) / scales

    def of(errors: np.ndarray) -> dict[Hashable, np.ndarray]:
        rmse = np.sqrt(_mean(np.square(errors)))
        return {"mae": _mean(np.abs(errors)), "rmse": rmse, "mase": _mean(scaled(errors))}

    scores = of(truth - _points(fold.predictions, fold.levels).reshape(truth.shape))
    if fold.levels is not None:
        errors, levels = truth[..., None] - fold.predictions.reshape(*truth.shape, -1), fold.levels
        scores["pinball"] = _mean((errors * (np.array(levels) - (errors < 0))).mean(axis=-1))
        if len(levels) > 1:
            is_inside = (errors[..., 0] >= 0) & (errors[..., -1] <= 0)
            scores["coverage"] = _mean(np.where(np.isnan(truth), np.nan, is_inside))
    naive = of(truth - _seasonal_naive(fold, season))
    scores |= {f"naive_{name}": values for name, values in naive.items()}

    period = Starts.stepping(test.own_rows[0], test.own_rows[1], 1)[:]
    is_known = ~np.isnan(_values(test, period))
    scores["scored"] = _ratio(is_known[np.isin(period, rows)].sum(axis=0), is_known.sum(axis=0))
    scores["mase_series"] = np.sum(~np.isnan(scaled(truth)), axis=0)
    return scores


def _seasonal_naive(fold: _Fold, season: int) -> np.ndarray:
    """The last known value a whole number of seasons before, or else the last known one at all."""
    test, rows = fold.test, fold.rows
    cutoffs = rows[:, :1] - 1 - test.source.geometry.gap
    firsts = test.layout.firsts[test.layout.series_of(rows.ravel())]
    forecasts = np.full((rows.size, fold.predictions.shape[2]), np.nan)
    for step in (season, 1):
        sources = (cutoffs - (cutoffs - rows) % step).ravel()
        while len(todo := np.flatnonzero(np.isnan(forecasts).any(axis=1) & (sources >= firsts))):
            known = forecasts[todo]
            forecasts[todo] = np.where(np.isnan(known), _values(test, sources[todo]), known)
            sources -= step
    return forecasts


def _seasonal_changes(past: StoredWindows, season: int) -> np.ndarray:
    """The mean absolute change over a season, with the axes (series, targets)."""
    (low, high), columns = past.own_rows, math.prod(past.source.targets.shape[1:])
    later, totals = Starts.stepping(low + season, high, 1), np.zeros((2, len(low), columns))
    for part in slabs(len(later), columns):
        rows = later[part]
        changes = np.abs(_values(past, rows) - _values(past, rows - season))
        totals += _by_series(changes, past.layout.series_of(rows), len(low))
    return _ratio(*totals)


def _values(windows: StoredWindows, rows: np.ndarray) -> np.ndarray:
    return true_values(windows, windows.layout.series_of(rows), rows).astype(np.float64)


def _by_series(values: np.ndarray, series: np.ndarray, count: int) -> np.ndarray:
    """The sums of the known values and their numbers, with the axes (2, series, targets)."""
    both = np.nan_to_num(values), ~np.isnan(values)
    return np.array([[np.bincount(series, c, count) for c in each.T] for each in both]).mT


def _mean(values: np.ndarray) -> np.ndarray:
    return _ratio(np.nansum(values, axis=0), np.sum(~np.isnan(values), axis=0))


def _ratio(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return sums / np.where(counts == 0, np.nan, counts)
