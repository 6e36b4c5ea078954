"""Preloaded by the fork server, which so pays for lazy imports and tables once for all cases."""

import gc
import io
import warnings

import round_trips.trips  # noqa: F401
import torch

import pt2kit


def saved(program, **options):
    pt2kit.save(program, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


torch.set_num_threads(1)  # A pool of threads would not survive a fork.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    sample = torch.ones(2, 2)
    shapes = [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(torch.nn.Linear(2, 2), (sample,), dynamic_shapes=shapes)
    program.run_decompositions().module()
    for load in (pt2kit.load, torch.export.load):
        load(saved(program)).module()(sample)
    pt2kit.load_module(saved(program, cpp=True))(sample)
gc.freeze()
