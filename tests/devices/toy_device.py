"""A pytest plugin that registers the device ``toy``, which then stays for the whole process."""

import contextlib
import types
from pathlib import Path

import torch
from torchbind_library import compile_with_torch


def pytest_configure():
    source = Path(__file__).with_suffix(".cpp").read_text()
    torch.ops.load_library(compile_with_torch(source, "-shared", "-fPIC"))
    torch.utils.rename_privateuse1_backend("toy")
    module = types.SimpleNamespace(
        device=lambda device: contextlib.nullcontext(),
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 2,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
    )
    torch._register_device_module("toy", module)
