"""Finds the hooks that tracing passes over. torch has no public list of them.

Most only log, so they are not refused out of hand. They run in the check, which shows whether
they change anything.
"""

from torch import nn
from torch.nn.modules import module as torch_module

_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def find(module: nn.Module) -> str | None:
    """Names the first hooks that a call of `module` or its backward pass would run."""
    for kind in _KINDS:
        if getattr(torch_module, f"_global_{kind}"):
            return f"torch's global {kind.replace('_', ' ')}"
    for name, child in module.named_modules():
        if child._backward_hooks or child._backward_pre_hooks:
            return f"the backward hooks on {name or type(child).__name__!r}"
    for name, tensor in module.named_parameters():
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            return f"the gradient hooks on {name!r}"
    return None


def copy_parameter_hooks(module: nn.Module, duplicate: nn.Module) -> None:
    """A deep copy keeps a module's hooks, but not a tensor's."""
    for tensor, copied in zip(module.parameters(), duplicate.parameters(), strict=True):
        for hook in (tensor._backward_hooks or {}).values() if copied.requires_grad else ():
            copied.register_hook(hook)
