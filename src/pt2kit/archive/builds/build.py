"""A compiled model, its check, and its entry in the manifest."""

from __future__ import annotations

from typing import Final

import msgspec
from msgspec.structs import asdict

from pt2kit.archive.builds.generated_cpp import GeneratedCode
from pt2kit.checks.program import Checked, check_model
from pt2kit.container import Payload
from pt2kit.errors import CorruptArchiveError, quote
from pt2kit.limits import Limits, Trust
from pt2kit.schema.model import Model
from pt2kit.schema.program import Program, Sparse, Tagged
from pt2kit.schema.values import Storage, Tensor

OBJECTS_CONFIG: Final = "custom_objs_config.json"
OBJECT_STEM: Final = "custom_obj_"
METADATA_SUFFIX: Final = "_metadata.json"
BLOB_SUFFIX: Final = ".blob"
#: How the compiler's name for a tensor that is neither parameter nor buffer begins.
NUMBERED_WEIGHT: Final = "_tensor_constant"
#: The same for what torch's export calls a tensor that was written as a literal.
LITERAL: Final = "lifted_tensor_"
#: Keys in the metadata of `Interface.signature`, which a reader that lacks them passes over.
SIZE_CONDITIONS: Final = "pt2kit_size_conditions"
COMPILED_VALUES: Final = "pt2kit_compiled_values"
DEVICE_KEY: Final = "AOTI_DEVICE_KEY"

PACKAGE_AGAIN: Final = "Restore the file from a good copy, or package the model again."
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
        return cls(
            device=metadata.get(DEVICE_KEY, ""),
            platform=metadata.get("AOTI_PLATFORM", ""),
            machine=metadata.get("AOTI_MACHINE", ""),
            vector_isa=metadata.get("AOTI_CPU_ISA", ""),
            compute_capability=metadata.get("AOTI_COMPUTE_CAPABILITY", ""),
        )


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
    #: The weights of the code that it may write to.
    writes: list[str] | None = None
    #: For ``train`` and for ``eval``, a node of the program that contradicts it.
    modes: dict[str, str] = {}

    @property
    def compiled_values(self) -> str | None:
        """A digest of the weights that went into the code, if pt2kit ran the compiler."""
        return self.signature.graph_module.metadata.get(COMPILED_VALUES)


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
    #: Whether it has the very weights of the program of its name, which is then stored on them.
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

    @property
    def copies(self) -> dict[str, str]:
        """A map from each copy that the compiler made for another device to its original."""
        if self.code is None:
            return {}
        known = self.interface
        return {
            c.fqn: c.copy_of
            for c in self.code.constants
            if c.copy_of and (known is None or c.fqn in known.optional)
        }

    def can_replace(self, fqn: str) -> bool:
        """Tell whether the code surely holds neither this weight nor values computed from it."""
        known = self.interface
        return fqn in self.weights or (
            known is not None and (known.aliases.get(fqn) in self.weights or fqn in known.unused)
        )

    @property
    def written(self) -> frozenset[str]:
        """The weights that the code may write to, as recorded or as far as its source shows."""
        known = self.interface
        if known is not None and known.writes is not None:
            return frozenset(known.writes).difference(self.copies)
        if self.code is None:
            return frozenset(self.weights)
        keeps_parameters = known is None or known.keeps_parameters
        return frozenset(
            c.fqn
            for c in self.code.constants
            if c.is_written or not (c.use == "reads" or (keeps_parameters and c.is_parameter))
        ).difference(self.copies)

    @property
    def can_hold_program(self) -> bool:
        has_files = self.blob is not None or bool(self.weights)
        return self.holds_program and has_files and not self.shares_weights

    @property
    def may_hold_weights(self) -> bool:
        """Whether `files` may have any values of the model's, however small."""
        code = self.code
        known = self.interface
        if code is None or known is None or known.inside or self.objects or self.library is None:
            return True
        if known.compiled_values is None and not self.holds_program:
            return True
        return self.has_opaque_blob or (code.has_weights and bool(code.constants))

    @property
    def lacks_weights(self) -> bool:
        """Whether the code was packaged with no weights at all."""
        needs_some = self.code is not None and self.code.constants and not self.code.has_weights
        return bool(needs_some) and not self.weights and not self.has_opaque_blob


class CheckedBuild(Build, kw_only=True):
    """A build that has passed the checks. Only `check_build` makes one."""

    where: str
    #: How it is called, as a program with no nodes. Stock torch does not record that.
    signature: Checked | None


def check_build(build: Build, where: str, limits: Limits, trust: Trust) -> CheckedBuild:
    """Raise a `Pt2Error` unless its weights fit their data and its interface is sound."""
    for fqn, weight in build.weights.items():
        numbers = (weight.offset, *weight.sizes, *weight.strides) if type(weight) is Tensor else ()
        if not (
            numbers
            and weight.is_plain
            and weight.storage is not None
            and len(weight.sizes) == len(weight.strides)
            and all(0 <= number < 1 << 63 for number in numbers)
            and weight.extent <= weight.storage.data.size
        ):
            problem = f"the weight {quote(fqn)} is not a plain tensor that fits its data"
            raise CorruptArchiveError(f"{where}: {problem}.", PACKAGE_AGAIN)
    if build.blob is not None and build.blob.sizes.keys() != build.weights.keys():
        raise CorruptArchiveError(f"{where}: its blob lists other weights than it.", PACKAGE_AGAIN)
    model = build.interface and Model("", build.interface.signature, where=where)
    signature = model and check_model(model, limits, trust)
    return CheckedBuild(**{**asdict(build), "where": where, "signature": signature})


class BuildEntry(Sparse):
    """What the manifest says of one build."""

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
