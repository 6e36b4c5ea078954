"""Finding the archive inside a container: its root folder, its layout and its parts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from pt2kit.archive import paths
from pt2kit.archive.layouts.torch_save import check_byte_order
from pt2kit.container import Container, Member
from pt2kit.container.read_plan import fetch_spans
from pt2kit.errors import CorruptArchiveError, NotAnArchiveError, UnsupportedError, quote
from pt2kit.limits import Limits

_KNOWN = (
    *(paths.FORMAT, paths.ARCHIVE_VERSION, paths.BYTE_ORDER, paths.MANIFEST, paths.BINARY_EXTRA),
    *(paths.MODELS, paths.WEIGHTS, paths.CONSTANTS, paths.SAMPLES, paths.BUILDS, paths.EXTRA),
    *(
        paths.OURS + paths.MODELS,
        paths.HIDDEN_WEIGHTS,
        paths.PLAN,
        paths.EXAMPLES,
        paths.EXAMPLE_TENSORS,
        paths.EXECUTORCH,
        paths.FLAT_EXTRA,
        ".data/",
    ),
)


class Directory:
    def __init__(self, container: Container, limits: Limits) -> None:
        self.container = container
        self.limits = limits
        self.label = container.label
        root, self.is_flat = _find_root(container)
        self.root = root
        #: By their names below the root.
        self.members: dict[str, Member] = {}
        for name, member in container.members.items():
            relative = name.removeprefix(root)
            if name.startswith(root):
                self.members[relative] = member
            if not (name.startswith(root) and relative.startswith(_KNOWN)):
                # Reads its own header: it may be a known member whose name the index garbled.
                member.start()
        self.prefetch([paths.FORMAT, paths.ARCHIVE_VERSION, paths.BYTE_ORDER, paths.MANIFEST])
        if not self.is_flat:
            self._check_format()

    def where(self, name: str) -> str:
        return f"{self.label}: {name if name.isprintable() else quote(name)}"

    def member(self, name: str) -> Member:
        if name not in self.members:
            raise CorruptArchiveError(f"{self.where(name)}: the member is missing.")
        return self.members[name]

    def text(self, name: str) -> bytes:
        """A member that is read into memory whole."""
        member = self.member(name)
        self.limits.enforce("json_bytes", member.size, self.where(name))
        return member.read()

    def prefetch(self, files: Iterable[str] = (), zips: Iterable[str] = ()) -> None:
        """Get at once from a server what is about to be read: files whole, and zips' indexes."""
        if self.container.source is not None and self.container.source.remote:
            whole, inner = (list(filter(None, map(self.members.get, n))) for n in (files, zips))
            small = (member for member in whole if member.size <= self.limits.json_bytes)
            spans = [span for member in small for span in member.spans(0, member.size)]
            fetch_spans(spans + [span for member in inner for span in member.index_spans()])

    def under(self, folder: str) -> dict[str, Member]:
        return {
            name.removeprefix(folder): member
            for name, member in self.members.items()
            if name.startswith(folder)
        }

    def _check_format(self) -> None:
        if (found := self.text(paths.FORMAT).strip()) != b"pt2":
            raise NotAnArchiveError(
                f"{self.where(paths.FORMAT)}: says {quote(found)}, not 'pt2'.",
                "Pass a file written by torch.export.save or pt2kit.save.",
            )
        version = paths.ARCHIVE_VERSION
        if version not in self.members and self._is_early_package():
            version = paths.FLAT_VERSION
        if (found := self.text(version).strip()) != b"0":
            raise UnsupportedError(
                f"{self.where(version)}: the archive has version {quote(found)}, "
                "and this pt2kit reads version 0.",
                "Upgrade pt2kit.",
            )
        check_byte_order(self.members.get(paths.BYTE_ORDER), self.where(paths.BYTE_ORDER))

    def _is_early_package(self) -> bool:
        """Up to torch 2.7, builds came alone, with their version under another name."""
        is_alone = not self.under(paths.MODELS) and paths.BYTE_ORDER not in self.members
        return is_alone and paths.FLAT_VERSION in self.members


def has_archive(container: Container) -> bool:
    return any(map(_is_marker, container.members))


def _is_marker(name: str) -> bool:
    return name.rpartition("/")[2] in (paths.FORMAT, paths.FLAT_PROGRAM)


def _find_root(container: Container) -> tuple[str, bool]:
    """The root folder with its slash, and whether the layout is the flat one."""
    markers = [(name.count("/"), name) for name in container.members if _is_marker(name)]
    if not markers:
        _refuse_other_zip(container)
    depth = min(markers)[0]
    found = [name for level, name in markers if level == depth]
    if len(found) > 1:
        raise NotAnArchiveError(
            f"{container.label}: holds several archives ({quote(found)}).",
            "Unpack it and pass one.",
        )
    root, slash, marker = found[0].rpartition("/")
    return root + slash, marker == paths.FLAT_PROGRAM


def is_torchscript(container: Container) -> bool:
    return {"constants.pkl", "data.pkl"} <= {name.rpartition("/")[2] for name in container.members}


def _refuse_other_zip(container: Container) -> NoReturn:
    names = {name.rpartition("/")[2] for name in container.members}
    export = "export the model with torch.export.export and save that."
    if is_torchscript(container):
        problem = "is a TorchScript file, not a PT2 archive"
        remedy = (
            "If you trust it, convert it with sample calls: pt2kit convert SRC DST --inputs "
            "x.npy, or pt2kit.convert(src, dst, inputs=[(x,)])."
        )
    elif "data.pkl" in names:
        problem = "is a torch.save checkpoint, not a PT2 archive"
        remedy = f"Load it with torch.load, put the weights in the model, then {export}"
    elif inner := sorted(name for name in container.members if name.endswith(".pt2")):
        problem = f"is not itself a PT2 archive, but holds {quote(inner)}"
        remedy = "Pass that file."
    else:
        problem = (
            f"is not a PT2 archive, or is a damaged one: it has neither {paths.FORMAT} nor "
            f"{paths.FLAT_PROGRAM}"
        )
        remedy = "Pass a file written by torch.export.save or pt2kit.save."
    raise NotAnArchiveError(f"{container.label}: {problem}.", remedy)
