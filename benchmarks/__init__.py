"""Benchmarks beside PyTorch and plain JAX. `python -m benchmarks` lists them."""
