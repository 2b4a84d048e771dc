"""Data as users bring it, checked and cut into rows."""
