"""The tables and plots of docs/benchmarks.md."""

from typing import Any

from matplotlib.figure import Figure

from benchmarks.pages import machine, publish, save_figure, table

PAGE = "benchmarks.md"


def write(suite: str, results: list[dict[str, Any]]) -> None:
    publish(PAGE, suite, "\n\n".join(map(_section, results)))


def write_summary(results: list[dict[str, Any]]) -> None:
    publish(PAGE, "machine", machine("torch"))
    comparisons = [result for result in results if "rows" in result]
    heights = [len(each["rows"]) - 0.6 for each in comparisons]
    figure = Figure((9, 0.2 * sum(heights) + 0.38 * len(heights) + 0.5), layout="constrained")
    axes = figure.subplots(len(comparisons), sharex=True, height_ratios=heights)
    for ax, each in zip(axes, comparisons, strict=True):
        peers = each["rows"][:0:-1]
        names, ratios = [row["name"].replace("`", "") for row in peers], [r["ratio"] for r in peers]
        bars = ax.barh(names, [ratio - 1 for ratio in ratios], left=1, color="#3b7dd8")
        ax.bar_label(bars, [_ratio(ratio) for ratio in ratios], padding=3)
        ax.set_title(each["title"].replace("`", ""), loc="left", fontsize=10, fontweight="bold")
        ax.spines[["top", "right", "bottom"]].set_visible(False)
        ax.tick_params(which="both", bottom=False, left=False)
    largest = max(row["ratio"] for each in comparisons for row in each["rows"])
    axes[-1].set(xscale="log", xlim=(1, 2 * largest), xlabel="times as long as jaxgrad (log scale)")
    save_figure(figure, "speed.png")


def _section(result: dict[str, Any]) -> str:
    if "limits" in result:
        return table(["measure", "result", "aim"], result["limits"])
    if "recursion" in result:
        return _recursion(result["sizes"], result["recursion"])
    header = ["contender", "best setting", f"a {result['unit']}", "ratio", "target"]
    header += [f"{result['unit']}s a call", "first call", "warm call", "memory"]
    return f"**{result['title']}**\n\n" + table(header, map(_row, result["rows"]))


def aim(row: dict[str, Any]) -> str:
    """A peer's target, and whether it was missed."""
    if not row["target"]:
        return ""
    return f"{row['target']:g}x" + (", **missed**" if row["ratio"] < row["target"] else "")


def _row(row: dict[str, Any]) -> list[str]:
    memory = "" if row["memory"] is None else f"{row['memory'] / 2**20:,.0f} MiB"
    times = map(duration, (row["first"], row["each"] * row["units"]))
    start = [row["name"], row["setting"], duration(row["each"]), _ratio(row["ratio"]), aim(row)]
    return [*start, f"{row['units']:,}", *times, memory]


def _recursion(sizes: list[int], seconds: dict[str, list[float]]) -> str:
    figure = Figure((7, 3.8), layout="constrained")
    ax = figure.subplots()
    for name, values in seconds.items():
        ax.plot(range(1, len(values) + 1), values, marker=".", label=name)
    ax.set(xlabel="network, each on 60% of the last one's rows", ylabel="seconds", yscale="log")
    ax.legend()
    save_figure(figure, "recursion.png")
    rows = [
        [
            i + 1,
            f"{size:,}",
            *(duration(each[i]) if i < len(each) else "" for each in seconds.values()),
        ]
        for i, size in enumerate(sizes)
    ]
    return table(["network", "rows", *seconds], rows)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def _ratio(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 20 else f"{ratio:.1f}x"
