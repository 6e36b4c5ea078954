"""The C API takes or refuses any tensor on a caller's memory, and calls its deleter once."""

import ctypes
import random
from ctypes import POINTER, byref, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import pytest
import torch
from cpp.building import needs_cmake
from cpp.c_api import Archive, Failed, call, from_value, make, to_value
from support import export

pytestmark = needs_cmake
Deleter = ctypes.CFUNCTYPE(None, c_void_p)
READ_ONLY, PADDED = 1, 4


class Tensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        *((name, c_int32) for name in ("device_type", "device_id", "ndim")),
        *((name, ctypes.c_uint8) for name in ("code", "bits")),
        ("lanes", ctypes.c_uint16),
        *((name, POINTER(c_int64)) for name in ("shape", "strides")),
        ("byte_offset", c_uint64),
    ]


class Managed(ctypes.Structure):
    _fields_ = [("tensor", Tensor), ("context", c_void_p), ("deleter", Deleter)]


class Versioned(ctypes.Structure):
    _fields_ = [
        *((name, c_uint32) for name in ("major", "minor")),
        ("context", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", Tensor),
    ]


class Lent:
    """The floats from 0 to 7, as a producer would describe some of them."""

    def __init__(self, is_versioned, shape=(4,), strides=None, major=1, flags=0, **fields):
        self.memory, self.deletions = torch.arange(8.0), []
        arrays = (None if v is None else (c_int64 * len(v))(*v) for v in (shape, strides))
        tensor = Tensor(self.memory.data_ptr(), 1, 0, len(shape or ()), 2, 32, 1, *arrays)
        for name, value in fields.items():
            setattr(tensor, name, value)
        deleter = Deleter(self.deletions.append)
        self.call = "from_dlpack_versioned" if is_versioned else "from_dlpack"
        forms = Managed(tensor, None, deleter), Versioned(major, 0, None, deleter, flags, tensor)
        self.managed = forms[is_versioned]

    def take(self):
        return make(self.call, byref(self.managed))

    def is_deleted_once(self):
        return self.deletions == [ctypes.addressof(self.managed)]


both_forms = pytest.mark.parametrize("is_versioned", [False, True])


@both_forms
@pytest.mark.parametrize(
    ("fields", "want"),
    [
        ({}, [0, 1, 2, 3]),
        ({"byte_offset": 8}, [2, 3, 4, 5]),
        ({"shape": (2, 2), "strides": (1, 4), "byte_offset": 4}, [[1, 5], [2, 6]]),
        ({"strides": (0,)}, [0, 0, 0, 0]),
        ({"shape": None, "byte_offset": 28}, 7),
        ({"shape": (1, 2), "strides": (-2, 1)}, [[0, 1]]),
        ({"shape": (0, 2), "strides": (-2, -1), "data": None}, []),
    ],
)
def test_a_tensor_is_taken(is_versioned, fields, want):
    value = (lent := Lent(is_versioned, **fields)).take()
    assert from_value(value).tolist() == want and not lent.deletions
    del value
    assert lent.is_deleted_once()


@both_forms
@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"strides": (-1,), "byte_offset": 28}, "input: .*negative stride.*contiguous copy"),
        ({"shape": (1,), "code": 5, "bits": 128, "byte_offset": 8}, "input: .*not aligned"),
        ({"shape": (-4,)}, "input: .*negative size"),
        ({"ndim": -1}, "input: .*0 to 64 sizes"),
        ({"shape": None, "ndim": 1}, "input: .*0 to 64 sizes"),
        ({"shape": (1 << 40, 1 << 40), "strides": (0, 0)}, "input: .*larger than any memory"),
        ({"strides": (1 << 62,)}, "input: .*larger than any memory"),
        ({"data": None, "byte_offset": 8}, "input: .*NULL"),
        ({"byte_offset": 2}, "input: .*not aligned"),
        ({"lanes": 2}, "unsupported: .*lanes"),
        ({"bits": 24}, "unsupported: "),
        ({"code": 99}, "unsupported: "),
        ({"device_type": 99}, "unsupported: "),
    ],
)
def test_a_tensor_is_refused(is_versioned, fields, problem):
    with pytest.raises(Failed, match=f"^{problem}"):
        (lent := Lent(is_versioned, **fields)).take()
    assert lent.is_deleted_once()


@both_forms
def test_no_description_ends_the_process(is_versioned):
    chance, taken = random.Random(0), 0
    numbers = [0, 1, 1, 2, 2, -1, 1 << 31, 1 << 55, (1 << 63) - 1, -(1 << 63)]
    odd = {"code": range(20), "bits": (0, 1, 4, 8, 16, 64, 128), "lanes": (0, 2)}
    odd |= {"device_type": range(-1, 20), "device_id": (-2, 1, 1000), "byte_offset": (1, 1 << 63)}
    for _ in range(2000):
        shape = chance.choices(numbers, k=chance.randrange(4))
        strides = chance.choice([None, chance.choices(numbers, k=len(shape))])
        fields = {n: chance.choice(values) for n, values in odd.items() if chance.random() < 0.2}
        try:
            (lent := Lent(is_versioned, shape, strides, **fields)).take()
            taken += 1
        except Failed:
            pass
        assert lent.is_deleted_once(), (shape, strides, fields)
    assert 200 < taken < 1800


def test_the_deleter_is_called_even_without_a_place_for_the_result():
    with pytest.raises(Failed, match="^input: .*NULL"):
        call("from_dlpack", byref((lent := Lent(False)).managed), None)
    assert lent.is_deleted_once()
    for name in ("from_dlpack", "from_dlpack_versioned"):
        with pytest.raises(Failed, match="^input: .*NULL"):
            make(name, None)


def test_another_major_version_and_padded_elements_are_refused():
    padded = {"flags": PADDED, "code": 17, "bits": 4, "lanes": 2}
    for fields, problem in ({"major": 2}, "DLPack 2"), (padded, "padded"):
        with pytest.raises(Failed, match=f"^unsupported: .*{problem}"):
            (lent := Lent(True, **fields)).take()
        assert lent.is_deleted_once()


@pytest.mark.parametrize("fast", [False, True])
def test_a_program_writes_to_the_callers_memory_unless_that_is_read_only(planned, fast):
    session = Archive(
        planned(export(lambda m, x: x.add_(10) * 2, torch.ones(4))), fast=fast
    ).session()
    for flags, first in (0, 10), (READ_ONLY, 0):
        (output,) = session.run([(lent := Lent(True, flags=flags)).take()])
        assert from_value(output).tolist() == [20, 22, 24, 26] and lent.memory[0] == first
        assert lent.is_deleted_once()


@pytest.mark.parametrize("offset", [1, 8, 16])
def test_elements_are_copied_to_any_address(offset):
    memory = torch.zeros(160, dtype=torch.uint8)
    for source in (torch.arange(16.0).cdouble()[::2] * 1j, torch.tensor(2j).cdouble().expand(8)):
        address = c_void_p(memory.data_ptr() + offset)
        call("to_buffer", to_value(source), b"complex128", address, c_size_t(128))
        assert memory[offset : offset + 128].clone().view(torch.complex128).equal(source)


def test_a_versioned_tensor_is_lent_without_a_copy():
    source = torch.arange(6.0).view(2, 3).t()[1:]
    call("to_dlpack_versioned", to_value(source), byref(lent := POINTER(Versioned)()))
    tensor = lent.contents.tensor
    assert (lent.contents.major, lent.contents.flags) == (1, 0)
    assert tensor.data + tensor.byte_offset == source.data_ptr()
    assert (tensor.shape[:2], tensor.strides[:2]) == ([2, 2], [1, 3])
    assert from_value(make("from_dlpack_versioned", lent)).equal(source)


@pytest.mark.parametrize(
    ("dtype", "sizes", "offset", "problem"),
    [
        (b"float32", (-1, -4), 0, "negative size"),
        (b"float32", (1 << 32, 1 << 32), 0, "larger than any memory"),
        (b"float64", (1,), 4, "not aligned"),
        (b"complex128", (1,), 8, "not aligned"),
        (b"qint8", (4,), 0, "quantized"),
    ],
)
def test_a_buffer_is_checked_too(dtype, sizes, offset, problem):
    memory, shape = torch.zeros(8), (c_int64 * len(sizes))(*sizes)
    with pytest.raises(Failed, match=f"^input: .*{problem}"):
        make(
            "from_buffer", c_void_p(memory.data_ptr() + offset), dtype, shape, c_size_t(len(sizes))
        )
