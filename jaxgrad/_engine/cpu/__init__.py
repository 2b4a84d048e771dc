"""Equal but quicker forms of the primitives that XLA runs slowly on a CPU."""
