"""Preloaded by the fork server, which so pays for torch's lazy imports once for all cases."""

import gc
import warnings

import round_trips.trips  # noqa: F401
import torch

torch.set_num_threads(1)  # A pool of threads would not survive a fork.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)).run_decompositions().module()
gc.freeze()
