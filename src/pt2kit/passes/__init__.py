"""Rewrites of a checked program for inference, one to a file. `pipeline` runs them in order."""
