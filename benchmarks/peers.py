"""The engines that run a model on the CPU, each loaded from a file of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import pt2kit

Engine = Callable[..., Any]


class Files:
    """A model's files, each made when it is first needed and then kept in `folder`."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self._folder = folder

    @functools.cached_property
    def source(self) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...], Any]:
        import models

        return getattr(models, self.name)()

    def export(self) -> torch.export.ExportedProgram:
        module, args, shapes = self.source
        return torch.export.export(module, args, dynamic_shapes=shapes)

    def kept(self, suffix: str, make: Callable[[str], object]) -> str:
        path = self._folder / f"{self.name}.{suffix}"
        if not path.exists():
            make(str(path))
        return str(path)

    def archive(self) -> str:
        return self.kept("pt2", lambda path: pt2kit.save(self.export(), path))

    def onnx(self, opset: int) -> str:
        def make(path: str) -> None:
            program = pt2kit.load(self.archive())
            torch.onnx.export(program, (), path, opset_version=opset, verbose=False)

        return self.kept(f"{opset}.onnx", make)


def ours(files: Files, threads: int, runtime: str = "fast") -> Engine:
    return pt2kit.load_module(files.archive(), runtime)


def onnx_runtime(files: Files, threads: int, opset: int) -> Engine:
    return onnx_engine(files.onnx(opset), threads)


def onnx_engine(path: str, threads: int) -> Engine:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    # Its workers spin within a call as usual, but not while another engine has its turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def openvino(files: Files, threads: int) -> Engine:
    import openvino

    options = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": False,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    request = openvino.Core().compile_model(files.onnx(20), "CPU", options).create_infer_request()
    return lambda *arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def torchscript(files: Files, threads: int) -> Engine:
    def make(path: str) -> None:
        module, args, _ = files.source
        torch.jit.freeze(torch.jit.trace(module, args, check_trace=False)).save(path)

    return torch.jit.optimize_for_inference(torch.jit.load(files.kept("jit", make)))


def aot_inductor(files: Files, threads: int) -> Engine:
    def make(path: str) -> None:
        settings = {"freezing": True, "cpp.dynamic_threads": True}
        torch._inductor.aoti_compile_and_package(
            files.export(), package_path=path, inductor_configs=settings
        )

    import torch._inductor.codecache

    return torch._inductor.aoti_load_package(files.kept("aoti.pt2", make))


ENGINES: dict[str, Callable[[Files, int], Engine]] = {
    "fast": ours,
    "cpp": functools.partial(ours, runtime="cpp"),
    "onnx20": functools.partial(onnx_runtime, opset=20),
    "onnx23": functools.partial(onnx_runtime, opset=23),
    "openvino": openvino,
    "torchscript": torchscript,
    "aoti": aot_inductor,
}
TAKE_ARRAYS = ("onnx20", "onnx23", "openvino")
