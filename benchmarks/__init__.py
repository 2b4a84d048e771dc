"""Benchmarks beside PyTorch and plain JAX. See docs/benchmarks.md."""
