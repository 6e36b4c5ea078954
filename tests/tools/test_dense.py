"""Strided elements in and out of a storage, against torch."""

from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pt2kit.container import Buffer, read_all
from pt2kit.schema.dtypes import DTYPE_BY_NAME
from pt2kit.schema.values import Storage, Tensor
from pt2kit.tools import dense


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    axes=st.lists(st.tuples(st.integers(1, 5), st.integers(0, 12)), max_size=4),
    offset=st.integers(0, 3),
    dtype=st.sampled_from(["uint8", "int16", "float32", "complex128"]),
    block=st.sampled_from([16, 100, 1 << 20]),
)
def test_any_view_is_gathered_and_scattered_as_torch_does(axes, offset, dtype, block):
    sizes, strides = (tuple(axis[n] for axis in axes) for n in (0, 1))
    storage = torch.arange(1, 200).to(getattr(torch, dtype))
    view = storage.as_strided(sizes, strides, offset)
    data = Storage(Buffer(storage.numpy().tobytes()))
    tensor = Tensor(data, DTYPE_BY_NAME[dtype], sizes, strides, offset)
    with mock.patch.multiple(dense, _BLOCK=block, _IN_MEMORY=block):
        elements = read_all(dense.dense(tensor))
        target = bytearray(storage.nbytes)
        dense.scatter(Buffer(elements), tensor, memoryview(target))
    assert elements == view.numpy().tobytes()
    places = torch.arange(199).as_strided(sizes, strides, offset).flatten()
    wanted = torch.zeros_like(storage)
    wanted[places] = storage[places]
    assert target == wanted.numpy().tobytes()
