"""A PyTorch model as a graph of ATen's operations, and the JAX that runs it. It needs no torch.

`ir` is the graph as plain data, `ops` has a JAX function for each operation, `run` interprets the
one with the other, and `model` makes that a Flax module.
"""
