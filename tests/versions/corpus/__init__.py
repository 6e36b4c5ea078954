"""813 programs that 13 real torch releases saved. Needs only torch, in any of those releases.

``archives.tar.xz`` holds a folder for each release, with the files that `cases` describes.
"""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

from versions.corpus import cases


@functools.cache
def all_cases():
    folder = tempfile.mkdtemp(prefix="corpus-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    shutil.unpack_archive(Path(__file__).with_name("archives.tar.xz"), folder)
    return list(cases.iter_cases(folder))


NO_FBGEMM = "this torch lacks FBGEMM, which packs float16 weights"


def runs_here(case):
    """torch for Windows has no FBGEMM."""
    import torch

    has_fbgemm = "fbgemm" in torch.backends.quantized.supported_engines
    return has_fbgemm or not case.name.startswith("torchbind")


class AsStockReads(cases.Case):
    """Stock torch has no spelling for a comma or a semicolon in a module's name."""

    @property
    def record(self):
        record = super().record
        for metadata in (program["metadata"] for program in record["programs"]):
            paths = [path for stack in metadata.get("module_paths", {}).values() for path in stack]
            if any("," in path or ";" in path for path in paths):
                del metadata["module_paths"]
        return record
