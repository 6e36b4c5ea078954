"""TorchScript files as programs: their graphs are interpreted under ``torch.export``."""
