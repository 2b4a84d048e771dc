"""Sliding windows over one or many series, from the caller's frame to the device and back."""
