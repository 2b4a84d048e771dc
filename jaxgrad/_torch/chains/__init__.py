"""Modules that are a plain chain of layers, read by torch.fx."""
