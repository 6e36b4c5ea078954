"""The inputs and outputs of ``pt2kit run`` as safetensors and NumPy files."""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy
import torch

from pt2kit.container import Buffer, File, Payload, Window, atomic_output, read_all, whole_file
from pt2kit.container.opening import NUMPY_FILE, format_of
from pt2kit.container.output import write_fully
from pt2kit.container.replacing import refuse_replacing
from pt2kit.errors import Pt2Error, UnsupportedError, quote
from pt2kit.limits import Limits
from pt2kit.objects.devices import torch_dtype
from pt2kit.schema.dtypes import DTYPE_BY_NAME
from pt2kit.schema.values import Storage, Tensor, contiguous_strides
from pt2kit.tools.dense import dense
from pt2kit.tools.weights.safetensors import (
    is_marked,
    plan_checkpoint,
    read_checkpoint,
    write_checkpoint,
)

_WORDS = {"true": True, "false": False, "none": None}
#: In the metadata of saved outputs, so that they are told from weights.
_MARK = {"written by": "pt2kit run"}
#: The same, at the end of a zip file.
_COMMENT = b"written by pt2kit run"


def read_inputs(name: str | None, f: File, limits: Limits) -> list[tuple[str | None, Any]]:
    """The values in a file or in a number's text, each with the input that it is for, if known."""
    if isinstance(f, str) and not os.path.exists(f):
        if f.lower() in _WORDS:
            return [(name, _WORDS[f.lower()])]
        for number in (int, float):
            with suppress(ValueError):
                return [(name, number(f))]
    with whole_file(f) as file:
        data = read_all(file)
        label = file.label
    if data.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        found = _read_numpy(data, label)
    else:
        with ExitStack() as stack:
            stream = io.BytesIO(data)
            stream.name = label
            tensors = read_checkpoint(stream, stack, limits)
            found = [
                (key, _live(tensor, f"{label}: {quote(key)}")) for key, tensor in tensors.items()
            ]
    if name is not None and len(found) != 1:
        raise Pt2Error(f"{label}: holds {len(found)} tensors.", f"Pass it without {name}=.")
    return [(name or key, value) for key, value in found]


def _read_numpy(data: bytes, label: str) -> list[tuple[str | None, Any]]:
    try:
        loaded = numpy.load(io.BytesIO(data), allow_pickle=False)
        arrays = [(None, loaded)] if isinstance(loaded, numpy.ndarray) else loaded.items()
        return [
            (key, torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C")))
            for key, array in arrays
        ]
    except Exception as error:  # NumPy, zipfile and torch each have their own.
        raise Pt2Error(f"{label}: is not a NumPy file of numbers ({error}).") from error


def _live(tensor: Tensor, where: str) -> torch.Tensor:
    if tensor.dtype.name not in DTYPE_BY_NAME:
        raise UnsupportedError(
            f"{where} is {tensor.dtype.name}{list(tensor.sizes)}, which torch cannot hold.",
            "Save it in another dtype.",
        )
    dtype = torch_dtype(tensor.dtype)
    if not tensor.numel:
        return torch.empty(tensor.sizes, dtype=dtype)
    return torch.frombuffer(bytearray(read_all(dense(tensor))), dtype=dtype).reshape(tensor.sizes)


def write_outputs(f: File, outputs: Mapping[str, Any]) -> None:
    """Save the outputs. A number becomes a tensor with no dimensions, and None is left out."""
    tensors = {name: _tensor(name, value) for name, value in outputs.items() if value is not None}
    if not (isinstance(f, str) and f.endswith((".npy", ".npz"))):
        stored = {name: _stored(tensor) for name, tensor in tensors.items()}
        checkpoint = plan_checkpoint(f, stored)
        for file in checkpoint.files:
            refuse_replacing(file, lambda old: is_marked(old, _MARK), "the outputs of a run")
        write_checkpoint(checkpoint, _MARK)
        return
    if f.endswith(".npy") and len(tensors) != 1:
        raise Pt2Error(f"{f}: holds one array, and there are {len(tensors)}.", "Use .npz instead.")
    arrays = {}
    for name, tensor in tensors.items():
        try:
            arrays[name] = tensor.numpy()
        except TypeError:
            problem = f"NumPy has no {tensor.dtype}, which {name} is"
            raise UnsupportedError(f"{f}: {problem}.", "Use .safetensors instead.") from None
    data = io.BytesIO()
    if f.endswith(".npy"):
        refuse_replacing(f, lambda old: format_of(old) == NUMPY_FILE, NUMPY_FILE)
        numpy.save(data, *arrays.values())
    else:
        refuse_replacing(f, _has_comment, "the outputs of a run")
        numpy.savez(data, **arrays)
        with zipfile.ZipFile(data, "a") as archive:
            archive.comment = _COMMENT
    with atomic_output(f) as out:
        write_fully(out, data.getvalue())


def _has_comment(file: Payload) -> bool:
    start = file.size - len(_COMMENT)
    return start >= 0 and read_all(Window(file, start, len(_COMMENT))) == _COMMENT


def _tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, bool | int | float):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    if not isinstance(value, torch.Tensor) or value.is_nested or value.is_quantized:
        raise UnsupportedError(
            f"{name} is {quote(value)}, which a file of dense tensors cannot hold.",
            "Print the outputs instead.",
        )
    return value.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()


def _stored(tensor: torch.Tensor) -> Tensor:
    data = bytearray(tensor.numel() * tensor.element_size())
    if data:
        flat = tensor.as_strided((tensor.numel(),), (1,))  # Some dtypes copy only as bytes.
        torch.frombuffer(data, dtype=torch.uint8).copy_(flat.view(torch.uint8))
    dtype = DTYPE_BY_NAME[str(tensor.dtype).removeprefix("torch.")]
    sizes = tuple(tensor.shape)
    return Tensor(Storage(Buffer(data)), dtype, sizes, contiguous_strides(sizes))
