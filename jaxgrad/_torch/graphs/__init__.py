"""Any other module, as a graph of operations. `reading.py` leads through the steps."""
