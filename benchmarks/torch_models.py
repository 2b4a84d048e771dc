"""Converts models that others wrote, and compares each with PyTorch.

Usage: python -m benchmarks.torch_models [NAME ...]

DistilBERT and DistilGPT2 need the package `transformers`, which downloads their weights. The
outputs of DistilGPT2 are its own losses.
"""

import copy
import importlib
import importlib.util
import sys
import time
import types
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

import jaxgrad as jg

Batch = torch.Tensor | dict[str, torch.Tensor]

ROWS = 4
CLASSIFIERS = {
    "resnet18": 32,
    "resnet50": 32,
    "resnext50_32x4d": 32,
    "vgg11": 32,
    "alexnet": 64,
    "squeezenet1_1": 32,
    "densenet121": 32,
    "mobilenet_v2": 32,
    "mobilenet_v3_small": 32,
    "efficientnet_b0": 32,
    "shufflenet_v2_x0_5": 32,
    "regnet_y_400mf": 32,
    "convnext_tiny": 32,
    "googlenet": 32,
    "vit_b_32": 64,
    "swin_t": 32,
}
"""The side of each one's images."""
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DISTILGPT2 = "distilbert/distilgpt2"
SENTENCES = ["A fine film.", "Dull, and far too long.", "I would see it again.", "No."]
_OPERATIONS = torch.library.Library("torchvision", "FRAGMENT")


def vision_models() -> types.ModuleType:
    """Beside torch for the CPU, torchvision for CUDA fails to import for want of two operations."""
    try:
        return importlib.import_module("torchvision.models")
    except RuntimeError:
        for name in ("nms", "qnms"):  # No classifier uses them.
            _OPERATIONS.define(f"{name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        return importlib.import_module("torchvision.models")


def classifier(name: str) -> tuple[nn.Module, Batch]:
    torch.manual_seed(0)
    side = CLASSIFIERS[name]
    options = {"vit_b_32": {"image_size": side}, "googlenet": {"init_weights": False}}
    net = vision_models().get_model(name, num_classes=10, **options.get(name, {}))
    for layer in net.modules():
        if isinstance(layer, nn.Linear) and not layer.weight.any():  # It would hide the rest.
            layer.reset_parameters()
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.5
    with torch.no_grad():  # With its first statistics, a deep network's signal fades to nothing.
        for _ in range(8):
            net(torch.randn(16, 3, side, side))
    return net, torch.randn(ROWS, 3, side, side)


def distilbert(name: str) -> tuple[nn.Module, Batch]:
    vision_models()  # transformers imports it.
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        SENTENCES, padding=True, return_tensors="pt"
    )
    net = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return net, {key: tokens[key] for key in ("input_ids", "attention_mask")}


def distilgpt2(name: str) -> tuple[nn.Module, Batch]:
    vision_models()
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    x = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    x["labels"] = x["input_ids"].masked_fill(x["attention_mask"] == 0, -100)
    return transformers.AutoModelForCausalLM.from_pretrained(name), x


def by_backward(net: nn.Module, x: Batch, y: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Outputs and norms, from one `backward()` for each row, in float64."""
    net, outputs, norms = copy.deepcopy(net).double().eval(), [], []
    for row in range(len(y)):
        net.zero_grad()
        if isinstance(x, dict):
            logits = net(**{name: ids[row : row + 1] for name, ids in x.items()}).logits
        else:
            logits = net(x[row : row + 1].double())
        nn.functional.cross_entropy(logits, y[row : row + 1]).backward()
        squares = sum(p.grad.square().sum() for p in net.parameters() if p.grad is not None)
        outputs.append(logits[0].detach().numpy())
        norms.append(float(squares) ** 0.5)
    return np.array(outputs), np.array(norms)


def compare(net: nn.Module, x: Batch) -> tuple[float, float, float]:
    """The largest relative errors of outputs and of norms, and the CPU seconds to convert."""
    start = time.process_time()
    model = jg.from_torch(net, x)
    seconds = time.process_time() - start
    outputs = jg.predict(model, x)
    y = torch.from_numpy(outputs.argmin(1))  # The likeliest class can have a loss of almost 0.
    norms = jg.grad_norms(model, x, y, loss="cross_entropy").norm
    true_outputs, true_norms = by_backward(net, x, y)
    output_error = np.abs(outputs - true_outputs).max() / np.abs(true_outputs).max()
    return output_error, np.abs(norms / true_norms - 1).max(), seconds


def compare_own_losses(net: nn.Module, x: dict[str, torch.Tensor]) -> tuple[float, float, float]:
    """As `compare`, with the seconds of the first call. PyTorch gets each text without padding."""
    start = time.process_time()
    ours = jg.grad_norms(net, x, loss="model")
    seconds = time.process_time() - start
    net, losses, norms = copy.deepcopy(net).double().eval(), [], []
    for ids, length in zip(x["input_ids"], x["attention_mask"].sum(1), strict=True):
        loss = net(ids[None, :length], labels=ids[None, :length]).loss
        losses.append(loss.item())
        norms.append(float(nn.utils.get_total_norm(torch.autograd.grad(loss, [*net.parameters()]))))
    return np.abs(ours.loss / losses - 1).max(), np.abs(ours.norm / norms - 1).max(), seconds


def main(names: list[str]) -> None:
    makers: dict[str, Callable[[str], tuple[nn.Module, Batch]]]
    makers = dict.fromkeys(CLASSIFIERS, classifier)
    if importlib.util.find_spec("transformers"):
        makers |= {DISTILBERT: distilbert, DISTILGPT2: distilgpt2}
    print("| model | error of outputs | error of norms | CPU seconds to convert |")
    print("| --- | --- | --- | --- |")
    for name in names or makers:
        measure = compare_own_losses if name == DISTILGPT2 else compare
        try:
            cells = "{:.0e} | {:.0e} | {:.0f}".format(*measure(*makers[name](name)))
        except ValueError as error:
            cells = f"{error} | |"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
