"""What tomorrow's weather adds to a forecast of smog."""

import pandas as pd
from flax import nnx

import jaxgrad as jg
from benchmarks.common.data import data_file
from benchmarks.common.report import table

FOLDS, HOURS = 4, 24 * 90


def errors(raw: pd.DataFrame, *, knows_weather: bool) -> list[float]:
    """The RMSE of each fold."""
    raw = raw.assign(time=pd.to_datetime(raw[["year", "month", "day", "hour"]]))
    frame = pd.get_dummies(raw.drop(columns=["No", "year", "day"]), columns=["cbwd"])
    weather = (
        list(frame.columns.drop(["time", "month", "hour", "pm2.5"])) if knows_weather else None
    )
    w = jg.Windows(
        frame, "pm2.5", length=24, horizon=24, time="time", future=weather, on_nan="ffill"
    )
    found = []
    for train, test in w.folds(FOLDS, size=HOURS):
        network = jg.MLP(w.input_shape, w.target_shape, depth=2, dropout=0.2, rngs=nnx.Rngs(0))
        model = jg.standardized(network, train)
        jg.fit(model, train, epochs=8, decay="cosine")
        found.append(jg.losses(model, test).mean() ** 0.5)
    return found


def run(folder: str) -> str:
    raw = pd.read_csv(data_file(folder, "beijing-pm25.csv"))
    rows = [
        [name, *(f"{error:.1f}" for error in errors(raw, knows_weather=knows))]
        for name, knows in (("the past alone", False), ("with the weather as `future`", True))
    ]
    header = ["RMSE, from", *(f"fold {number + 1}" for number in range(FOLDS))]
    return table(header, rows)
