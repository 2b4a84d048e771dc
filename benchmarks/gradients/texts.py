"""Norms of LoRA weights on texts of different lengths. It needs transformers and peft.

The model is downloaded from Hugging Face.
"""

import numpy as np
import torch
from torch import nn

import jaxgrad as jg
from benchmarks.common.harness import Contender, compare
from benchmarks.common.mlps import torch_settings
from benchmarks.common.results import Comparison
from benchmarks.pytorch.torch_models import vision_models

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROWS, PEER_ROWS, LONGEST = 2048, 64, 65
Tokens = dict[str, list[list[int]]]


def with_lora(net: nn.Module) -> nn.Module:
    """As after some training: fresh adapters are 0, and would give half of them no gradient."""
    import peft

    options = {"r": 8, "target_modules": ["query", "value"], "init_lora_weights": False}
    return peft.get_peft_model(net, peft.LoraConfig(**options)).eval()


def tokens(rows: int, vocabulary: int) -> Tokens:
    """What a tokenizer gives for texts that average 25 tokens. Only their lengths matter."""
    rng = np.random.default_rng(0)
    # Every `PEER_ROWS` rows have the same lengths, so the peer's part is as much work per row.
    quantiles = torch.special.ndtri((torch.arange(PEER_ROWS) + 0.5) / PEER_ROWS).numpy()
    spread = np.minimum(np.round(22.7 * np.exp(0.45 * quantiles)), LONGEST).astype(int)
    lengths = np.concatenate([rng.permutation(spread) for _ in range(rows // PEER_ROWS)])
    ids = [rng.integers(1, vocabulary, length).tolist() for length in lengths]
    return {"input_ids": ids, "attention_mask": [[1] * len(each) for each in ids]}


def backward_loop(net: nn.Module, x: Tokens, y: np.ndarray) -> Contender:
    params = [each for each in net.parameters() if each.requires_grad]
    rows = [torch.tensor([ids]) for ids in x["input_ids"][:PEER_ROWS]]

    def norm(ids: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        # An unpadded row needs no mask, and is quicker without.
        loss = nn.functional.cross_entropy(net(input_ids=ids).logits, label)
        return nn.utils.get_total_norm(torch.autograd.grad(loss, params), foreach=True)

    def run() -> np.ndarray:
        return torch.stack(list(map(norm, rows, torch.from_numpy(y[:, None])))).numpy()

    return Contender(
        "PyTorch, one unpadded `backward()` per example", torch_settings(run), PEER_ROWS
    )


def contenders(net: nn.Module) -> list[Contender]:
    """Each call of ours records the module at four lengths, so fewer rows would favour the peer."""
    x, y = tokens(ROWS, net.config.vocab_size), np.arange(ROWS) % 2
    score = lambda: jg.grad_norms(net, jg.Padded(x), y, loss="cross_entropy").norm
    return [Contender("jaxgrad, `Padded`", {"defaults": score}, ROWS), backward_loop(net, x, y)]


def pretrained() -> nn.Module:
    vision_models()  # transformers imports it.
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(0)
    return with_lora(AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2))


def run() -> list[Comparison]:
    title = f"`grad_norms` of LoRA weights, MiniLM, {ROWS:,} texts of 25 tokens, up to {LONGEST}"
    return [compare(title, "row", contenders(pretrained()), rounds=2)]
