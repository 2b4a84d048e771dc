"""Any other module, read by torch.export into a graph of operations."""
