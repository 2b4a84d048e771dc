"""Measurements as the text of a table, and comparisons as a plot."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from benchmarks.harness import Comparison, Timing
from benchmarks.pages import save_figure, table


def section(comparison: Comparison) -> str:
    unit, ours = comparison.unit, comparison.ours
    header = ["contender", "best setting", f"per {unit}", "ratio", "break-even"]
    header += [f"{unit}s per call", "first call", "memory"]

    def row(each: Timing) -> list[str]:
        memory = "" if each.memory is None else f"{each.memory / 2**20:,.0f} MiB"
        against = [ratio_with_range(comparison, each), break_even(comparison, each)]
        start = [each.name, each.setting, duration(each.per_unit)]
        end = [f"{each.units:,}", duration(each.first), memory]
        return [*start, *(["", ""] if each is ours else against), *end]

    return f"**{comparison.title}**\n\n" + table(header, map(row, [ours, *comparison.others]))


def is_pytorch(each: Timing) -> bool:
    """Every contender that is not in PyTorch has JAX or one of its libraries in its name."""
    return not any(word in each.name.lower() for word in ("jax", "flax", "optax"))


def headline(comparisons: Sequence[Comparison]) -> str:
    """Each job beside the fastest of its peers in PyTorch, and in JAX."""

    def row(each: Comparison) -> list[str]:
        peer = next(filter(is_pytorch, each.others))
        plain = next((other for other in each.others if other.name.startswith("plain JAX")), None)
        against = [peer.name, ratio_with_range(each, peer), break_even(each, peer)]
        return [each.title, *against, ratio_with_range(each, plain) if plain else ""]

    header = ["work", "fastest peer in PyTorch", "ratio", "break-even", "ratio to plain JAX"]
    return table(header, map(row, comparisons))


def plot(comparisons: Sequence[Comparison]) -> None:
    heights = [len(each.others) + 0.4 for each in comparisons]
    figure = Figure((9, 0.2 * sum(heights) + 0.38 * len(heights) + 0.5), layout="constrained")
    axes = figure.subplots(len(comparisons), sharex=True, height_ratios=heights)
    every = []
    for ax, each in zip(axes, comparisons, strict=True):
        peers = each.others[::-1]
        names, ratios = [peer.name.replace("`", "") for peer in peers], list(map(each.ratio, peers))
        colours = ["#3b7dd8" if value >= 1 else "#d8763b" for value in ratios]
        bars = ax.barh(names, [value - 1 for value in ratios], left=1, color=colours)
        ax.bar_label(bars, list(map(ratio, ratios)), padding=3)
        ax.axvline(1, color="black", linewidth=0.8)
        ax.set_title(each.title.replace("`", ""), loc="left", fontsize=10, fontweight="bold")
        ax.spines[:].set_visible(False)
        ax.tick_params(which="both", bottom=False, left=False)
        every += ratios
    limits = min(*every, 1) / 2, 2 * max(every)
    axes[-1].set(xscale="log", xlim=limits, xlabel="times as long as jaxgrad (log scale)")
    save_figure(figure, "speed.png")


def ratio_with_range(comparison: Comparison, other: Timing) -> str:
    ratios = comparison.ratios(other)
    low, high = (ratio(each).removesuffix("x") for each in (min(ratios), max(ratios)))
    return f"**{ratio(comparison.ratio(other))}** ({low} to {high})"


def break_even(comparison: Comparison, other: Timing) -> str:
    if other.name.startswith("jaxgrad"):  # It has to compile as well.
        return ""
    units = comparison.break_even(other)
    if units is None:
        return "never"
    count = max(float(f"{units:.2g}"), 1)
    return f"{count:,.0f} {comparison.unit}{'' if count < 1.5 else 's'}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def ratio(value: float) -> str:
    return f"{value:,.0f}x" if value >= 20 else f"{value:.1f}x" if value >= 2 else f"{value:.2f}x"
