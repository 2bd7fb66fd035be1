"""PyTorch's ATen operators on traced values. This is imported when a trace first needs it."""
