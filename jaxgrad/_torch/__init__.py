"""Conversions to and from PyTorch. Importing this package does not import torch.

`adoption` and `convert` are the ways in. From there a module becomes a graph in `live`, by these:

    record   runs its forward in a `sandbox`, and writes down each call into torch
    read     finds the path that suits all data, and by `sizes` every size of batch
    lower    turns that path into nodes
    check    runs the graph beside the module

A plain chain of layers can also become Flax's own layers, by `chain` and `chain_check`.
jaxgrad's own models go back as their `twins`. Every private name of torch is in `compat`.
"""
