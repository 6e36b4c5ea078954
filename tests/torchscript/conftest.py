import torch

collect_ignore_glob = [] if hasattr(torch.jit, "load") else ["test_*.py"]
