"""``pt2kit.h`` through ctypes, so that any test program can be run from its stored plan."""

import ctypes
import functools
import itertools
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p

import torch
from cpp.building import built

import pt2kit
from pt2kit.runtime.module import state_of_module

STATUSES = "ok file damaged no_plan unsupported untrusted limit input failed wrong_file".split()  # noqa: SIM905


class Options(ctypes.Structure):
    _fields_ = [
        ("device", c_char_p),
        ("mmap", c_int),
        ("skip_crcs", c_int),
        ("programs", POINTER(c_char_p)),
        ("trust", POINTER(c_char_p)),
    ]


class Port(ctypes.Structure):
    _fields_ = [
        *((name, c_char_p) for name in ("name", "kind", "dtype")),
        ("sizes", POINTER(c_int64)),
        ("rank", c_size_t),
        ("description", c_char_p),
    ]

    def plain(self):
        texts = [text.decode() for text in (self.name, self.kind, self.dtype, self.description)]
        return (*texts, self.sizes[: self.rank])


class Program(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("inputs", POINTER(Port)),
        ("input_count", c_size_t),
        ("outputs", POINTER(Port)),
        ("output_count", c_size_t),
    ]


class Failed(Exception):
    """Its text starts with the name of the status."""


@functools.cache
def library():
    loaded = ctypes.CDLL(str(next(built().glob("libpt2kit.*"))))
    for name in ("last_error", "kind", "extra_file_at", "parameter_at", "buffer_at", "state_at"):
        getattr(loaded, f"pt2kit_{name}").restype = c_char_p
    loaded.pt2kit_program_at.restype = POINTER(Program)
    return loaded


def call(name, *args):
    if status := getattr(library(), f"pt2kit_{name}")(*args):
        message = library().pt2kit_last_error().decode(errors="replace")
        raise Failed(f"{STATUSES[status]}: {message}")


class Handle:
    def __init__(self, kind, pointer):
        self._as_parameter_, self._free = pointer, getattr(library(), f"pt2kit_{kind}_free")

    def __del__(self):
        self._free(self)


def make(name, *args, kind="value"):
    call(name, *args, byref(pointer := c_void_p()))
    return Handle(kind, pointer)


def listed(name, handle):
    found = (
        getattr(library(), f"pt2kit_{name}_at")(handle, c_size_t(n)) for n in itertools.count()
    )
    return list(itertools.takewhile(bool, found))


def _capsule(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((f"PyCapsule_{name}", ctypes.pythonapi))


_DLTENSOR, _USED = b"dltensor", b"used_dltensor"


def to_value(thing):
    """A tensor keeps its memory, so that what a program writes to it shows."""
    if isinstance(thing, torch.Tensor):
        capsule = torch.utils.dlpack.to_dlpack(thing.detach())
        pointer = _capsule("GetPointer", c_void_p, ctypes.py_object, c_char_p)(capsule, _DLTENSOR)
        _capsule("SetName", c_int, ctypes.py_object, c_char_p)(capsule, _USED)
        return make("from_dlpack", c_void_p(pointer))
    if isinstance(thing, str):
        return make("from_string", thing.encode())
    kinds = {bool: ("bool", c_int), int: ("int", c_int64), float: ("float", c_double)}
    name, cast = next(kinds[kind] for kind in kinds if isinstance(thing, kind))
    return make(f"from_{name}", cast(thing))


def from_value(value):
    kind = library().pt2kit_kind(value).decode()
    if kind == "tensor":
        dtype, sizes, rank = c_char_p(), POINTER(c_int64)(), c_size_t()
        call("shape", value, byref(dtype), byref(sizes), byref(rank))
        tensor = torch.empty(sizes[: rank.value], dtype=getattr(torch, dtype.value.decode()))
        call("to_buffer", value, dtype, c_void_p(tensor.data_ptr()), c_size_t(tensor.nbytes))
        return tensor
    if kind == "string":
        call("to_string", value, byref(text := c_void_p()), byref(size := c_size_t()))
        return ctypes.string_at(text, size.value).decode(errors="surrogateescape")
    if kind == "none":
        return None
    number = c_double() if kind == "float" else c_int64()
    call("to_float" if kind == "float" else "to_int", value, byref(number))
    return bool(number.value) if kind == "bool" else number.value


def texts(items):
    return (c_char_p * len(items))(*(item.encode() for item in items))


def settings(**options):
    """The array and its length. An item of it is two pointers."""
    flat = []
    for name, value in options.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is not None:
                flat += name, item if isinstance(item, str) else str(int(item))
    return texts(flat), c_size_t(len(flat) // 2)


class Archive:
    def __init__(self, source, **options):
        """From a path or from bytes. The options are those of C++."""
        given = settings(**options)
        if isinstance(source, bytes):
            self.handle = make("open_bytes", source, c_size_t(len(source)), *given, kind="archive")
        else:
            self.handle = make("open_file", str(source).encode(), *given, kind="archive")
        found = (program.contents for program in listed("program", self.handle))
        self.programs = {program.name.decode(): program for program in found}

    def session(self):
        return Session(self)


class Session:
    def __init__(self, archive, handle=None):
        self.archive = archive
        self.handle = handle or make("session_new", archive.handle, kind="session")

    def fork(self):
        return Session(self.archive, make("session_fork", self.handle, kind="session"))

    def tensors(self, kind):
        """Copies of each "parameter", "buffer" or "state", by name."""
        names = listed(kind, self.handle)
        return {name.decode(): from_value(make(kind, self.handle, name)) for name in names}

    def save_weights(self, path, program=None):
        call("save_weights", self.handle, str(path).encode(), program and program.encode())

    def load_weights(self, path, program=None):
        call("load_weights", self.handle, str(path).encode(), program and program.encode())

    def run_named(self, inputs, wanted, program=None):
        """`inputs` are pairs of a name and a value."""
        values = [None if leaf is None else to_value(leaf) for _, leaf in inputs]
        pointers = (c_void_p * len(values))(*(value and value._as_parameter_ for value in values))
        given = texts([name for name, _ in inputs]), pointers, c_size_t(len(inputs))
        outputs = (c_void_p * len(wanted))()
        asked = texts(wanted), outputs, c_size_t(len(wanted))
        call("run_named", self.handle, program and program.encode(), *given, *asked)
        return [from_value(Handle("value", c_void_p(pointer))) for pointer in outputs]

    def run(self, values, program=None):
        programs = self.archive.programs
        count = programs.get(program, next(iter(programs.values()))).output_count
        inputs = (c_void_p * len(values))(*(value and value._as_parameter_ for value in values))
        outputs, name = (c_void_p * count)(), program and program.encode()
        call("run", self.handle, name, inputs, c_size_t(len(values)), outputs, c_size_t(count))
        return [Handle("value", c_void_p(pointer)) for pointer in outputs]

    def __call__(self, *leaves, program=None):
        values = [None if leaf is None else to_value(leaf) for leaf in leaves]
        return list(map(from_value, self.run(values, program)))


def module_of(path, model=None, **options):
    """The plan as a function of the exported arguments. Only their containers are Python's work."""
    blank = pt2kit.load_module(path, model=model, map_location="meta", trust=True)
    signature = state_of_module(blank).signature
    session = Archive(path, **options).session()

    def module(*args, **kwargs):
        leaves = signature.check.flatten(args, kwargs)
        library().pt2kit_record_gradients(torch.is_grad_enabled())  # Some kernels depend on it.
        try:
            return signature.out_spec.unflatten(session(*leaves, program=model))
        finally:
            library().pt2kit_record_gradients(False)

    return module
