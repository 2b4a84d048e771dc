"""What every other part stands on: the caches, compiling, and the wait for it."""
