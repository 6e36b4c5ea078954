"""The tools read and round bfloat16 and float8 as torch does, for every pattern of bits."""

import numpy as np
import pytest
import torch

from pt2kit.schema.dtypes import DTYPE_BY_NAME
from pt2kit.tools.diff.difference import _numbers
from pt2kit.tools.weights.casting import _encoded

NAMES = [name for name in DTYPE_BY_NAME if name.startswith(("bfloat16", "float8_"))]


@pytest.mark.parametrize("name", NAMES)
def test_every_value_is_read_as_torch_reads_it(name):
    dtype = DTYPE_BY_NAME[name]
    data = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").tobytes()
    want = torch.frombuffer(bytearray(data), dtype=getattr(torch, name)).double().numpy()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(_numbers(data, dtype), want, strict=True)


def test_bfloat16_is_rounded_as_torch_rounds_it_and_has_one_nan():
    high = np.arange(1 << 16, dtype="u4")[:, None] << 16
    values = (high | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")).ravel().view("f4")
    want = torch.from_numpy(values).bfloat16().view(torch.int16).numpy()
    with np.errstate(invalid="ignore"):
        got = np.frombuffer(_encoded(values, DTYPE_BY_NAME["bfloat16"]), "i2")
    np.testing.assert_array_equal(got, np.where(np.isnan(values), 0x7FC0, want))
