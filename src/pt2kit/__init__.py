"""Fast, safe and portable PT2 archives for PyTorch."""

__version__ = "0.1.0"
