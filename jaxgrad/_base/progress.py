"""Progress bars and notices: by default only for long work, and only where a person is watching."""

import importlib.util
import sys
import threading
from typing import Any, Self

_QUIET_SECONDS = 2.0


class Bar:
    """A progress bar that any thread may advance. `progress` is the user's option."""

    def __init__(
        self, progress: bool | None, name: str = "", total: int = 0, unit: str = ""
    ) -> None:
        self._lock = threading.Lock()
        self._bar: Any = None
        if progress or (progress is None and _is_watched()):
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


class Notice:
    """A line that appears after `delay` seconds, and is wiped when it is closed."""

    def __init__(self, progress: bool | None, text: str, delay: float) -> None:
        self._text, self._line = text, None
        self._timer = threading.Timer(delay, self._show)
        if progress is not False and _is_watched():
            self._timer.start()

    def _show(self) -> None:
        self._line = _tqdm()(desc=self._text, bar_format="{desc}...", leave=False)

    def close(self) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()  # It may be drawing the line just now.
        if self._line is not None:
            self._line.close()


def _is_watched() -> bool:
    # stderr may be None, or an object of the user's that only writes.
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return is_terminal or _in_notebook()


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _tqdm() -> Any:
    # `tqdm.auto` would warn in a notebook that has no widgets.
    has_widgets = _in_notebook() and importlib.util.find_spec("ipywidgets")
    return importlib.import_module("tqdm.notebook" if has_widgets else "tqdm").tqdm
