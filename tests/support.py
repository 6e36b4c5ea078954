"""What the tests of saving and loading share."""

import copy
import io
import json
import re
import subprocess
import sys
import textwrap
import warnings
import zipfile

import pytest
import torch
from torch.utils import _pytree as pytree

import pt2kit

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])


class Function(torch.nn.Module):
    """A module around a function of itself and its inputs."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.function(self, *args)


def export(function, *args, dynamic=None, strict=False, buffers=None, **attributes):
    module = Function(function, **attributes)
    for name, buffer in (buffers or {}).items():
        module.register_buffer(name, buffer)
    shapes = None if dynamic is None else (tuple(dynamic),)
    program = torch.export.export(module, args, dynamic_shapes=shapes, strict=strict)
    if TORCH < (2, 10):  # Its module() cannot check a guard that names an input through *args.
        guards = program._guards_code
        program._guards_code = [re.sub(r"L\['args'\]\[(\d+)\]", r"L['args_\1']", g) for g in guards]
    return program


def mlp(seed=0, dynamic=True):
    torch.manual_seed(seed)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    shapes = ({0: torch.export.Dim("batch", min=3, max=64)},) if dynamic else None
    return torch.export.export(net, (torch.randn(5, 4),), dynamic_shapes=shapes)


def saved(program, **options):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Program .* will load only with pt2kit")
        if isinstance(program, dict):
            pt2kit.package_pt2(file, exported_programs=program, **options)
        else:
            pt2kit.save(program, file, **options)
    return file.getvalue()


def stock_saved(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def round_trip(program, **options):
    return pt2kit.load(io.BytesIO(saved(program)), **options)


def members(data):
    """By their names below the root folder."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def rezipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in files.items():
            archive.writestr(f"archive/{name}", content)
    return io.BytesIO(file.getvalue())


def graph_json(data, model="model"):
    return json.loads(members(data)[f"models/{model}.json"])


def stock_load(data):
    """The program as stock torch loads it, or None if it refuses with our message."""
    try:
        return torch.export.load(io.BytesIO(data))
    except KeyError as error:
        if "needs pt2kit: " not in str(error):
            raise
    return None


def run(module, args, kwargs=None):
    """The results, and the inputs as the call left them."""
    args, kwargs = copy.deepcopy((args, kwargs or {}))
    torch.manual_seed(1)
    return module(*args, **kwargs), args, kwargs


def assert_same_values(got, want):
    got_leaves, got_spec = pytree.tree_flatten(got)
    want_leaves, want_spec = pytree.tree_flatten(want)
    assert got_spec == want_spec
    for a, b in zip(got_leaves, want_leaves, strict=True):
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        else:
            assert (type(a), repr(a)) == (type(b), repr(b))


def describe_example(value):
    if isinstance(value, (list, tuple)):
        return [describe_example(item) for item in value]
    if isinstance(value, torch.Tensor):
        strided = value.layout == torch.strided
        layout = (value.stride(), value.storage_offset()) if strided else None
        return str((value.dtype, value.device, value.shape, layout, value.requires_grad))
    return getattr(value, "class_fqn", None) or str(value)


def describe_argument(arg):
    if isinstance(arg, (list, tuple)):
        return isinstance(arg, tuple), [describe_argument(item) for item in arg]
    if isinstance(arg, dict):
        return {key: describe_argument(item) for key, item in arg.items()}
    return f"%{arg.name}" if isinstance(arg, torch.fx.Node) else repr(arg)


def describe_trace(trace):
    """Without the folders and the numbers of generated files, which a save changes."""
    trace = re.sub(r"(<eval_with_key>\.)\d+", r"\1", trace)
    return re.sub(r'(File "(?:<\S+ from )?)[^"]*[/\\]', r"\1", trace)


def describe_graph(module):
    nodes = []
    for node in module.graph.nodes:
        target = node.target if node.op == "call_function" else None
        attribute = getattr(module, node.target) if node.op == "get_attr" else None
        is_graph = isinstance(attribute, torch.fx.GraphModule)
        has_example = node.op in ("placeholder", "call_function")
        nodes.append(
            (
                (node.op, node.name, target),
                describe_argument((node.args, dict(node.kwargs))),
                describe_example(node.meta.get("val")) if has_example else None,
                describe_trace(node.meta.get("stack_trace") or ""),
                {key: node.meta.get(key) or None for key in ("torch_fn", "custom")},
                list(node.meta.get("nn_module_stack", {}).values()),
                describe_graph(attribute) if is_graph else None,
            )
        )
    return nodes


def assert_same_program(loaded, original):
    """Node for node: names, targets, arguments, example values and metadata."""
    got, want = describe_graph(loaded.graph_module), describe_graph(original.graph_module)
    for got_node, want_node in zip(got, want, strict=False):
        assert got_node == want_node, f"\n{got_node}\n!=\n{want_node}"
    assert len(got) == len(want)
    got, want = str(loaded.graph_signature), str(original.graph_signature)
    assert got == want, f"{got}!={want}"
    assert loaded.call_spec.in_spec == original.call_spec.in_spec
    assert loaded.call_spec.out_spec == original.call_spec.out_spec
    assert list(map(str, loaded.range_constraints)) == list(map(str, original.range_constraints))


def assert_round_trips(program, args=None, kwargs=None, stock_reads=None, compare_results=True):
    """Through `load`, `load_module` and stock torch. Returns the loaded program."""
    if args is None:
        args, kwargs = program.example_inputs
    data = saved(program)
    loaded = pt2kit.load(io.BytesIO(data))
    assert_same_program(loaded, program)
    by_stock = stock_load(data)
    assert stock_reads in (None, by_stock is not None)
    if not compare_results:
        return loaded
    modules = [loaded.module(), pt2kit.load_module(io.BytesIO(data))]
    want = run(program.module(), args, kwargs)
    for module in modules + ([by_stock.module()] if by_stock else []):
        assert_same_values(run(module, args, kwargs), want)
    return loaded


def run_python(code, *args):
    """The output of `code` in a fresh process."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.strip()


def import_or_skip(name):
    """torchao, which transformers imports, fails on a torch that is older than it supports."""
    pytest.importorskip(_WORKING_PART[name], exc_type=ImportError)
    return sys.modules[name]


_WORKING_PART = {"transformers": "transformers.modeling_utils", "torchao": "torchao.quantization"}
