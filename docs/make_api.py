"""Writes api.md from the docstrings. Usage: python -m docs.make_api"""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import jaxgrad as jg

PAGE = Path(__file__).with_name("api.md")
TOPICS = {
    "Models": "MLP GridMLP Ensemble standardized from_torch to_torch",
    "Files": "save load load_metadata clear_cache",
    "Data": "Padded",
    "Gradients": "predict losses grad_norms GradNorms grads iter_grads value_and_grad_norm",
    "Sums over examples": (
        "grad_sum grad_moments GradMoments grad_dot posterior_variance value_and_clipped_grad "
        "Privacy"
    ),
    "Active learning": "expected_grad_norms grad_kernel select influence",
    "Windows": "Windows backtest Backtest calibrated Quantiles Masked",
    "Training": "fit Objective WholeSet History Epoch fit_many fit_tree ResidualTree",
}


def signature(name: str, function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return name + str(inspect.Signature(bare))


def is_record(item: Any) -> bool:
    """Whether it is a result, which users read and never make."""
    return dataclasses.is_dataclass(item) and item not in (
        jg.Masked,
        jg.Objective,
        jg.Privacy,
        jg.Quantiles,
        jg.WholeSet,
    )


def entry(name: str, item: Any, level: int = 3) -> str:
    text = f"{'#' * level} {name}\n\n"
    if callable(item) and not is_record(item) and item is not jg.ResidualTree:
        call = signature(name, item.__init__ if inspect.isclass(item) else item)
        text += f"```text\n{textwrap.fill(call, 96, subsequent_indent='    ')}\n```\n\n"
    text += _markdown(inspect.getdoc(item) or "") + "\n\n"
    if dataclasses.is_dataclass(item):
        fields = re.findall(
            r'^    ([a-z]\w*): (.+)(?:\n    """(.+)""")?', inspect.getsource(item), re.M
        )
        text += (
            "".join(f"- `{n}: {kind}`{f'. {doc}' if doc else ''}\n" for n, kind, doc in fields)
            + "\n"
        )
    return text + "".join(entry(f"{name}.{n}", member, 4) for n, member in members(item).items())


def members(item: Any) -> dict[str, Any]:
    own = vars(item).items() if inspect.isclass(item) else ()
    public = {name: each for name, each in own if not name.startswith(("_", "tree_"))}
    public |= {n: getattr(item, n) for n, v in public.items() if isinstance(v, classmethod)}
    return {n: v for n, v in public.items() if isinstance(v, property) or inspect.isroutine(v)}


def page() -> str:
    text = (
        "# API reference\n\nThis page is made from the docstrings, by `python -m docs.make_api`. "
    )
    text += "Examples assume a `model`, and 512 points `x` with values `y`.\n\n"
    for topic, names in TOPICS.items():
        text += f"## {topic}\n\n" + "".join(entry(n, getattr(jg, n)) for n in names.split())
    return text.rstrip() + "\n"


def _markdown(docstring: str) -> str:
    prose, *sections = re.split(r"\n\n(Args|Raises|Example):\n", docstring)
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented)
        if title == "Example":
            prose += f"\n\n```pycon\n{body}\n```"
        else:
            prefix = "Raises " if title == "Raises" else ""
            prose += "\n\n" + re.sub(r"^([\w*]+):", rf"- {prefix}`\1`:", body, flags=re.M)
    return prose


if __name__ == "__main__":
    PAGE.write_text(page())
