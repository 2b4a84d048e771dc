"""Progress bars: by default only for long work, and only where a person is watching."""

import importlib.util
import sys
import threading
from typing import Any, Self

_QUIET_SECONDS = 2.0


class Bar:
    def __init__(
        self, progress: bool | None, name: str = "", total: int = 0, unit: str = ""
    ) -> None:
        if progress not in (None, True, False):
            raise TypeError(f"progress must be True, False or None, but got {progress!r}.")
        self._lock = threading.Lock()
        self._bar: Any = None
        if progress or (progress is None and (_in_notebook() or _in_terminal())):
            delay = 0 if progress else _QUIET_SECONDS
            self._bar = _tqdm()(total=total, desc=name, unit=f" {unit}", delay=delay)

    def advance(self, count: int, **figures: float) -> None:
        if self._bar is not None:
            with self._lock:
                if figures:
                    self._bar.set_postfix(figures, refresh=False)
                self._bar.update(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def _in_terminal() -> bool:
    return getattr(sys.stderr, "isatty", bool)()


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _tqdm() -> Any:
    # `tqdm.auto` would warn in a notebook that has no widgets.
    has_widgets = _in_notebook() and importlib.util.find_spec("ipywidgets")
    return importlib.import_module("tqdm.notebook" if has_widgets else "tqdm").tqdm
