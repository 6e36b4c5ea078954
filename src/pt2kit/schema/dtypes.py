"""dtypes, layouts and memory formats, and what each file format calls them."""

from __future__ import annotations

from typing import Any, Final, NamedTuple

from pt2kit.schema.program import Device, DTypeCode


class DType(NamedTuple):
    name: str  #: The attribute of ``torch``.
    itemsize: int
    number: int | None = None  #: In torch's schema.
    storage: str | None = None  #: The class that pickles name, where there is one.
    safetensors: str | None = None
    numpy: str | None = None

    @property
    def code(self) -> DTypeCode:
        return self.name if self.number is None else self.number

    @property
    def kind(self) -> str:
        """What it has in common with other widths: ``bool``, ``int``, ``uint``, ``float``..."""
        kinds = ("complex", "float", "qint", "quint", "uint", "int")
        return next((kind for kind in kinds if kind in self.name), self.name)

    @property
    def is_differentiable(self) -> bool:
        return "float" in self.name or "complex" in self.name

    def as_numpy(self) -> Any:
        """Return NumPy's dtype for it. Those of bfloat16 and float8 come from ``ml_dtypes``."""
        import numpy as np

        if self.numpy is not None:
            return np.dtype(f"<{self.numpy}")
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.name))


_ALL = (
    DType("uint8", 1, 1, "ByteStorage", "U8", "u1"),
    DType("int8", 1, 2, "CharStorage", "I8", "i1"),
    DType("int16", 2, 3, "ShortStorage", "I16", "i2"),
    DType("int32", 4, 4, "IntStorage", "I32", "i4"),
    DType("int64", 8, 5, "LongStorage", "I64", "i8"),
    DType("float16", 2, 6, "HalfStorage", "F16", "f2"),
    DType("float32", 4, 7, "FloatStorage", "F32", "f4"),
    DType("float64", 8, 8, "DoubleStorage", "F64", "f8"),
    DType("complex32", 4, 9),
    DType("complex64", 8, 10, "ComplexFloatStorage", "C64", "c8"),
    DType("complex128", 16, 11, "ComplexDoubleStorage", None, "c16"),
    DType("bool", 1, 12, "BoolStorage", "BOOL", "b1"),
    DType("bfloat16", 2, 13, "BFloat16Storage", "BF16"),
    DType("uint16", 2, 28, None, "U16", "u2"),
    DType("float8_e4m3fn", 1, 29, None, "F8_E4M3"),
    DType("float8_e5m2", 1, 30, None, "F8_E5M2"),
    DType("float8_e4m3fnuz", 1, 31, None, "F8_E4M3FNUZ"),
    DType("float8_e5m2fnuz", 1, 32, None, "F8_E5M2FNUZ"),
    DType("float8_e8m0fnu", 1, 33, None, "F8_E8M0"),
    DType("uint32", 4, 34, None, "U32", "u4"),
    DType("uint64", 8, 35, None, "U64", "u8"),
    DType("qint8", 1, None, "QInt8Storage", None, "i1"),
    DType("quint8", 1, None, "QUInt8Storage", None, "u1"),
    DType("qint32", 4, None, "QInt32Storage", None, "i4"),
    DType("quint4x2", 1, None, "QUInt4x2Storage"),
    DType("quint2x4", 1, None, "QUInt2x4Storage"),
    DType("float4_e2m1fn_x2", 1, None, None, "F4"),
    DType("bcomplex32", 4),
    DType("bits16", 2),
    *(DType(f"bits{packing}", 1) for packing in ("8", "1x8", "2x4", "4x2")),
    *(DType(f"{sign}int{bits}", 1) for sign in ("", "u") for bits in range(1, 8)),
)
DTYPE_BY_NAME: Final = {dtype.name: dtype for dtype in _ALL}
DTYPE_BY_CODE: Final = {dtype.code: dtype for dtype in _ALL}

STRIDED: Final = 7
LAYOUTS: Final = {
    1: "sparse_coo",
    2: "sparse_csr",
    3: "sparse_csc",
    4: "sparse_bsr",
    5: "sparse_bsc",
    6: "_mkldnn",
    STRIDED: "strided",
    -1: "jagged",  # Ours.
}
MEMORY_FORMATS: Final = {
    1: "contiguous_format",
    2: "channels_last",
    3: "channels_last_3d",
    4: "preserve_format",
}


def device_text(device: Device) -> str:
    return device.type if device.index is None else f"{device.type}:{device.index}"
