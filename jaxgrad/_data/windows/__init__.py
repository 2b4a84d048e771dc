"""Sliding windows over one or many series, from the caller's frame to the device and back."""

from jaxgrad._data.windows.interface import Windows, stored_windows

__all__ = ["Windows", "stored_windows"]
