"""Conversions to and from PyTorch. Importing this package does not import torch."""
