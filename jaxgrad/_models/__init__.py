"""The models that the library makes, and their files."""
