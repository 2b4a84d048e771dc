"""Losses of one example: the built-in kinds, and the outputs and targets that each takes."""
