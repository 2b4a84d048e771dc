"""Writes results into the marked places of the README and the benchmarks' pages."""

import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs" / "benchmarks").glob("*.md"))]

_PACKAGES = "jax", "flax", "torch", "opacus", "bmdal_reg", "kronfluence", "transformers", "polars"
_DISTRIBUTIONS = {name: name for name in _PACKAGES} | {"backpack": "backpack-for-pytorch"}


def machine() -> str:
    """Names the packages that this process has imported."""
    import jax

    device = jax.devices()[0]
    hardware = f"{os.cpu_count()} cores of {_processor()}"
    hardware += "" if device.platform == "cpu" else f" and {device.device_kind}"
    versions = ", ".join(
        f"{module} {importlib.metadata.version(name)}"
        for module, name in _DISTRIBUTIONS.items()
        if module in sys.modules
    )
    return f"Measured on {hardware}, with Python {platform.python_version()}, {versions}."


def _processor() -> str:
    """A virtual machine gives several generations one name, so the family and model go with it."""
    info = Path("/proc/cpuinfo")
    pattern = r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.*)"
    found = re.search(pattern, info.read_text() if info.exists() else "")
    return f"{found[3]} (family {found[1]}, model {found[2]})" if found else platform.machine()


def publish(name: str, text: str) -> None:
    print(text, end="\n\n", flush=True)
    _rewrite(name, lambda _: f"\n{text}\n")


def publish_summary(line: str) -> None:
    """Replaces the row of the same work in each summary that has one."""
    work = re.escape(line[: line.index(" | ")])
    _rewrite("summary", lambda old: re.sub(rf"^{work} \| .*", lambda _: line, old, flags=re.M))


def _rewrite(name: str, change: Callable[[str], str]) -> None:
    """Changes what stands between `<!-- name -->` and `<!-- /name -->`."""
    block = re.compile(rf"(?<=<!-- {name} -->).*?(?=<!-- /{name} -->)", re.S)
    for page in PAGES:
        page.write_text(block.sub(lambda old: change(old[0]), page.read_text("utf-8")), "utf-8")


def save_figure(figure: Any, name: str) -> None:
    figure.savefig(ROOT / "docs" / "images" / name, dpi=100)
