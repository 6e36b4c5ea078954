"""PyTorch's native runtime, as another way to run the graph of a direct module."""
