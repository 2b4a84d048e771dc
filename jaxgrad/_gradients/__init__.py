"""Per-example gradients, and the factors that stand for them."""
