"""Growing a residual tree, and predicting with it sparsely."""
