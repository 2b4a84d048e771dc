"""Optional dependencies, imported only when they are used."""

import importlib
from types import ModuleType

from jaxgrad._types import External


def optional_import(module: str, *, needed_by: str) -> ModuleType:
    """Imports an extra, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{needed_by} needs {package}. Install it with `pip install {package}`."
        ) from error


def axes_or_new(ax: External) -> External:
    """The matplotlib axes to draw on."""
    if ax is not None:
        return ax
    return optional_import("matplotlib.pyplot", needed_by="plot()").subplots()[1]
