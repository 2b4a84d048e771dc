"""Models on disk: the container, the recipes that rebuild a model, and save and load."""
