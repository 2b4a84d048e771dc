"""A PyTorch model as a graph of ATen's operations, and the JAX that runs it."""
