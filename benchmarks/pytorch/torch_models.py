"""Converts models that others wrote, and compares each with PyTorch.

DistilBERT and DistilGPT2 need the package `transformers`, which downloads their weights. The
outputs of DistilGPT2 are its own losses.
"""

import copy
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

import jaxgrad as jg
from benchmarks.common.report import table

Batch = torch.Tensor | dict[str, torch.Tensor]

ROWS = 4
CLASSIFIERS = [
    "resnet18",
    "resnet50",
    "vgg11",
    "googlenet",
    "regnet_y_400mf",
    "convnext_tiny",
    "efficientnet_b0",
    "mobilenet_v2",
    "alexnet",
    "mobilenet_v3_small",
    "shufflenet_v2_x0_5",
]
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
    side = 64 if name == "alexnet" else 32
    options = {"init_weights": False} if name == "googlenet" else {}
    net = vision_models().get_model(name, num_classes=10, **options)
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


def compare(net: nn.Module, x: Batch) -> tuple[float, float]:
    """The largest relative errors of outputs and of norms."""
    model = jg.from_torch(net, x)
    outputs = jg.predict(model, x)
    y = torch.from_numpy(outputs.argmin(1))  # The likeliest class can have a loss of almost 0.
    norms = jg.grad_norms(model, x, y, loss="cross_entropy").norm
    true_outputs, true_norms = by_backward(net, x, y)
    output_error = np.abs(outputs - true_outputs).max() / np.abs(true_outputs).max()
    return output_error, np.abs(norms / true_norms - 1).max()


def compare_own_losses(net: nn.Module, x: dict[str, torch.Tensor]) -> tuple[float, float]:
    """As `compare`, for the losses. PyTorch gets each text without padding."""
    ours = jg.grad_norms(net, x, loss="model")
    net, losses, norms = copy.deepcopy(net).double().eval(), [], []
    for ids, length in zip(x["input_ids"], x["attention_mask"].sum(1), strict=True):
        loss = net(ids[None, :length], labels=ids[None, :length]).loss
        losses.append(loss.item())
        norms.append(float(nn.utils.get_total_norm(torch.autograd.grad(loss, [*net.parameters()]))))
    return np.abs(ours.loss / losses - 1).max(), np.abs(ours.norm / norms - 1).max()


def run() -> str:
    makers: dict[str, Callable[[str], tuple[nn.Module, Batch]]]
    makers = dict.fromkeys(CLASSIFIERS, classifier) | {
        DISTILBERT: distilbert,
        DISTILGPT2: distilgpt2,
    }
    rows = []
    for name, make in makers.items():
        measure = compare_own_losses if name == DISTILGPT2 else compare
        outputs, norms = measure(*make(name))
        rows.append([f"`{name}`", f"{outputs:.0e}", f"{norms:.0e}"])
        print(*rows[-1], file=sys.stderr, flush=True)
    return table(["model", "error of the outputs", "error of the gradient norms"], rows)
