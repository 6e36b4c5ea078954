"""A compiled model, and its entry in the manifest."""

from __future__ import annotations

from typing import Final

import msgspec

from pt2kit.archive.builds.generated_cpp import GeneratedCode
from pt2kit.container import Buffer, Payload, Window
from pt2kit.container.payloads import Joined
from pt2kit.errors import UnsupportedError, quote
from pt2kit.schema.program import Program, Sparse, Tagged
from pt2kit.schema.values import Storage, Tensor

OBJECTS_CONFIG: Final = "custom_objs_config.json"
WEIGHTS_CONFIG: Final = "weights_config.json"
OBJECT_STEM: Final = "custom_obj_"
METADATA_SUFFIX: Final = "_metadata.json"
BLOB_SUFFIX: Final = ".blob"
#: How the compiler's name for a tensor that is neither parameter nor buffer begins.
NUMBERED_WEIGHT: Final = "_tensor_constant"
DEVICE_KEY: Final = "AOTI_DEVICE_KEY"

_LIBRARY_SUFFIXES: Final = (".so", ".pyd")


class Origin(Sparse):
    """What a build was made for. What is not known is empty; stock torch omits the last two."""

    device: str = ""
    platform: str = ""
    machine: str = ""
    vector_isa: str = ""
    compute_capability: str = ""
    torch_version: str = ""
    cpu_features: list[str] = []

    @classmethod
    def from_metadata(cls, metadata: dict[str, str]) -> Origin:
        keys = ("DEVICE_KEY", "PLATFORM", "MACHINE", "CPU_ISA", "COMPUTE_CAPABILITY")
        device, platform, machine, isa, capability = (metadata.get(f"AOTI_{k}", "") for k in keys)
        return cls(device, platform, machine, isa, capability)


class Blob(Sparse):
    """The one file from which torch's loaders take all weights: their storages, end to end."""

    file: str
    #: The bytes that each takes up, by FQN, in order.
    sizes: dict[str, int]


class Interface(Sparse):
    """What the exported program knew, and the compiled code does not say."""

    #: The program's inputs, ranges, guards and output tree, with no nodes and no weights.
    signature: Program
    #: The places of the outputs that are Python numbers. Compiled code returns tensors for them.
    numbers: list[int] = []
    #: The name of a tied weight, to the name under which the code knows it.
    aliases: dict[str, str] = {}
    #: Weights of the program that are known to have no effect on the code.
    unused: list[str] = []
    #: Entries of its ``state_dict()`` that were compiled into the code.
    inside: list[str] = []
    #: Weights of the code that a ``state_dict()`` does not have.
    optional: list[str] = []
    #: Whether it is known that the code never writes to a parameter.
    keeps_parameters: bool = False


class Build(msgspec.Struct):
    #: By name within the model's folder. The files that hold or list what follows are left out.
    files: dict[str, Payload]
    origin: Origin
    #: By FQN. Empty if they are inside the code, in a blob among `files`, or left to the caller.
    weights: dict[str, Tensor] = {}
    #: The pickled file of each torchbind object, by the name that the code has for it.
    objects: dict[str, Payload] = {}
    #: Whether `weights` share payloads with programs and other builds, which only pt2kit loads.
    shares_weights: bool = False
    #: How to store `weights` for torch's loaders. Without one, they are pickled.
    blob: Blob | None = None
    interface: Interface | None = None
    #: Whether the program of the same name keeps its weights in this build's blob.
    holds_program: bool = False
    code: GeneratedCode | None = None
    #: torch's description of the build, with the entries that its author added.
    metadata: dict[str, str] = {}

    @property
    def has_opaque_blob(self) -> bool:
        """Whether the weights are in a blob that only torch's loader can take apart."""
        return any(name.endswith(BLOB_SUFFIX) for name in self.files)

    @property
    def library(self) -> str | None:
        """The file that is loaded. A package of sources has none."""
        libraries = [name for name in self.files if name.endswith(_LIBRARY_SUFFIXES)]
        return max(libraries, key=lambda name: ".wrapper." in name, default=None)

    def can_replace(self, fqn: str) -> bool:
        """False if the code may hold this weight, or values that were computed from it."""
        known = self.interface
        return fqn in self.weights or (
            known is not None and (known.aliases.get(fqn) in self.weights or fqn in known.unused)
        )

    def replace_weight(self, fqn: str, tensor: Tensor) -> None:
        """Use `tensor` for the weight that a program calls `fqn`, if the code has a use for it."""
        if not self.can_replace(fqn):
            raise UnsupportedError(
                f"The weight {quote(fqn)} is inside the compiled code, where it cannot be "
                "replaced. Compile the model again with pt2kit.aoti_compile_and_package."
            )
        name = self.interface.aliases.get(fqn, fqn) if self.interface else fqn
        if (old := self.weights.get(name)) is None:
            return
        if (
            _layout_text(tensor) != _layout_text(old)
            or tensor.storage is None
            or not tensor.is_plain
        ):
            raise UnsupportedError(
                f"The compiled code takes {quote(fqn)} as {_layout_text(old)}. "
                "Pass a plain tensor like that, or compile the model again."
            )
        data, itemsize = tensor.storage.data, old.dtype.itemsize
        if tensor.offset != old.offset:  # The code knows where in its storage a weight begins.
            start = min(tensor.offset * itemsize, data.size)
            rest = Window(data, start, data.size - start)
            data = Joined([Buffer(bytes(old.offset * itemsize)), rest])
        self.weights[name] = msgspec.structs.replace(old, storage=Storage(data))


class BuildEntry(Sparse):
    """``Manifest.builds[name]``."""

    #: The name and size of the library, by which a stale entry is noticed.
    code: tuple[str, int]
    origin: Origin
    weights: dict[str, Tagged] = {}
    shares_weights: bool = False
    blob: Blob | None = None
    interface: Interface | None = None
    holds_program: bool = False


def code_of(build: Build) -> tuple[str, int]:
    library = build.library
    return ("", 0) if library is None else (library, build.files[library].size)


def storage_of(weight: Tensor) -> Storage:
    assert weight.storage is not None  # Whatever makes or changes a build refuses the others.
    return weight.storage


def _layout_text(tensor: Tensor) -> str:
    # The stride of a dimension of one element is never used.
    pairs = zip(tensor.sizes, tensor.strides, strict=True)
    strides = [step if size > 1 else 1 for size, step in pairs]
    return f"{tensor.dtype.name} {list(tensor.sizes)} with strides {strides}"
