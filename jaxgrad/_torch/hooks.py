"""Finds the hooks that tracing passes over.

Most only log, so they are not refused out of hand. They run in the check, which shows whether
they change anything.
"""

from torch import nn

from jaxgrad._torch import compat


def find(module: nn.Module) -> str | None:
    """Names the first hooks that a call of `module` or its backward pass would run."""
    for kind in compat.HOOK_KINDS:
        if compat.has_global_hooks(kind):
            return f"torch's global {kind.replace('_', ' ')}"
    for name, child in module.named_modules():
        if compat.hooks_on(child, "backward_hooks") or compat.hooks_on(child, "backward_pre_hooks"):
            return f"the backward hooks on {name or type(child).__name__!r}"
    for name, tensor in module.named_parameters():
        if compat.gradient_hooks(tensor) or compat.has_accumulation_hooks(tensor):
            return f"the gradient hooks on {name!r}"
    return None


def copy_parameter_hooks(module: nn.Module, duplicate: nn.Module) -> None:
    """A deep copy keeps a module's hooks, but not a tensor's."""
    for tensor, copied in zip(module.parameters(), duplicate.parameters(), strict=True):
        for hook in compat.gradient_hooks(tensor) if copied.requires_grad else ():
            copied.register_hook(hook)
