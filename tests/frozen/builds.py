"""Compiled builds without their code, which would run on one torch and one kind of processor.

What remains is all that pt2kit adds to a build: its weights, its interface and its program.
"""

import io
import math

import msgspec

import pt2kit
from pt2kit.archive.reader import Reader
from pt2kit.container import Buffer, read_all
from pt2kit.tools.rewrite.contents import read_contents, write_contents


def compile_without_code(path, programs, options):
    file = io.BytesIO()
    pt2kit.aoti_compile_and_package(programs, package_path=file, **options)
    with Reader(io.BytesIO(file.getvalue())) as reader:
        contents = read_contents(reader)
        for build in contents.builds.values():
            kept = {name: data for name, data in build.files.items() if "metadata" in name}
            build.files = kept | {build.library: Buffer(b"The code was left out.")}
        with open(path, "wb") as out:
            write_contents(contents, out)


def observe_builds(f):
    with Reader(f) as reader:
        return {name: _observe(reader.build(name)) for name in reader.build_files}


def _observe(build):
    interface = msgspec.structs.asdict(build.interface)
    signature = interface.pop("signature")
    return {
        "origin": [build.origin.device, build.origin.torch_version, build.origin.machine],
        "weights": {name: _elements(tensor) for name, tensor in build.weights.items()},
        "ranges": [[r.min_val, r.max_val] for r in signature.range_constraints.values()],
        **{key: interface[key] for key in _INTERFACE},
    }


_INTERFACE = ("numbers", "aliases", "unused", "inside", "optional", "keeps_parameters")


def _elements(tensor):
    """Every weight of these builds is dense and float32."""
    values = memoryview(read_all(tensor.storage.data)).cast("f")
    return values[tensor.offset : tensor.offset + math.prod(tensor.sizes)].tolist()
