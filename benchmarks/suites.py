"""Every suite. Each writes the block of its name on a page in docs/benchmarks/."""

from typing import Any, NamedTuple


class Suite(NamedTuple):
    name: str
    function: str
    """As `folder.module:name`. It returns a `Result`, or a list of them."""
    about: str
    processes: int = 3
    """A process keeps its own speed for long, so rounds in one understate the spread."""
    is_long: bool = False
    """Whether it takes long, or needs data or a download."""
    reads_data: bool = False
    """Whether the function takes the folder of the public data."""

    @property
    def folder(self) -> str:
        return self.function.partition(".")[0]

    @property
    def group(self) -> str:
        return "quality" if self.is_long else "speed"


_ONCE: dict[str, Any] = {"processes": 1, "is_long": True}
_ON_DATA = _ONCE | {"reads_data": True}

SUITES = [
    Suite("scripts", "scripts.timing:run", "whole scripts, first run and later runs", processes=1),
    Suite("norms", "gradients.norms:run", "per-example gradient norms of MLPs"),
    Suite("sums", "gradients.sums:run", "moments, dots and clipped sums"),
    Suite("texts", "gradients.texts:run", "LoRA on texts of different lengths", is_long=True),
    Suite(
        "influence",
        "gradients.influence:speed",
        "influence beside Kronfluence",
        is_long=True,
        reads_data=True,
    ),
    Suite(
        "retraining", "gradients.influence:retraining", "influence against retraining", **_ON_DATA
    ),
    Suite("wrong_labels", "gradients.influence:wrong_labels", "finding wrong labels", **_ON_DATA),
    Suite("lcmd", "selection.lcmd:run", "LCMD beside bmdal_reg and whole Jacobians"),
    Suite(
        "curves", "selection.learning_curves:clean", "learning curves of every method", **_ON_DATA
    ),
    Suite("half_labels", "selection.learning_curves:half", "BAIT with half the labels", **_ON_DATA),
    Suite(
        "hard_labels", "selection.learning_curves:hard", "noisy and unbalanced labels", **_ON_DATA
    ),
    Suite("dropout", "selection.learning_curves:dropout", "BALD and its peers", **_ON_DATA),
    Suite("cnn_curves", "selection.learning_curves:cnn", "learning curves of a CNN", **_ON_DATA),
    Suite("sketched_pools", "selection.large_pools:sketched", "a million rows, sketched", **_ONCE),
    Suite("exact_pools", "selection.large_pools:exact", "a million rows, exact", **_ONCE),
    Suite("classes", "selection.large_pools:classes", "up to 1,000 classes", **_ONCE),
    Suite("steps", "training.mlp_steps:run", "steps of an MLP, on arrays and on windows"),
    Suite("real_models", "training.real_models:run", "a CNN, an LSTM and a transformer"),
    Suite("loaders", "training.loaders:run", "what a DataLoader adds"),
    Suite("own_losses", "training.own_losses:run", "what a loss in torch adds"),
    Suite("objectives", "training.objectives:run", "losses on derivatives"),
    Suite("private_steps", "training.private_steps:run", "DP-SGD beside Opacus"),
    Suite(
        "private_accuracy", "training.private_accuracy:run", "accuracy beside Opacus", **_ON_DATA
    ),
    Suite("limits", "training.limits:run", "the distance to the machine's limit"),
    Suite("window_scaling", "windows.step_costs:scaling", "what scaling each window adds"),
    Suite("masks", "windows.step_costs:masks", "what masks add"),
    Suite("categories", "windows.step_costs:categories", "what embedding categories adds"),
    Suite("panels", "windows.panels:run", "building windows over many series"),
    Suite("long_series", "windows.long_series:run", "ten million rows", **_ONCE),
    Suite("memmaps", "windows.memmaps:run", "windows of a 4 GiB file", **_ONCE),
    Suite("forecasts", "windows.forecasts:run", "errors on ETTh1 and Beijing's smog", **_ON_DATA),
    Suite("weather", "windows.weather:run", "inputs that are known ahead", **_ON_DATA),
    Suite("m4", "windows.m4:run", "errors on M4's hourly series", **_ON_DATA),
    Suite("m4_holes", "windows.m4_holes:run", "the same with holes", **_ON_DATA),
    Suite("calibration", "windows.calibration:run", "what a band covers", **_ON_DATA),
    Suite("recursion", "networks.recursion:run", "twelve networks on shrinking regions"),
    Suite("stacking", "networks.stacking:run", "when a stack pays"),
    Suite("sines", "networks.sines:run", "steps of a SIREN"),
    Suite("grid", "networks.coordinates:run", "steps of a hash grid"),
    Suite("race", "networks.coordinates:race", "quality for the time, on an image", **_ONCE),
    Suite("signals", "networks.coordinates:other_signals", "a grid on other signals", **_ONCE),
    Suite("trees", "networks.trees:run", "what fit_tree reaches", **_ONCE),
    Suite("torch_models", "pytorch.torch_models:run", "errors of converted public models", **_ONCE),
    Suite("two_devices", "devices.two_devices:run", "two CPU devices against one"),
]
