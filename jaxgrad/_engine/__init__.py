"""What runs a model over rows: pure functions, compiled once, on any devices."""
