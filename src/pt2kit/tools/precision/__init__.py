"""Storing weights in fewer bits, and reading such programs as the layers that they were."""
