"""Losses of one example: the named ones, PyTorch's, quantiles, and the targets that each takes."""
