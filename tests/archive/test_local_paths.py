"""Neither an archive nor a picture of it names a folder of the machine that exported it."""

import importlib
import io
import sys

import pytest
import torch
from compiled_models import bound_package, needs_compiler
from support import members, saved, stock_saved

import pt2kit
from pt2kit.archive.compiler_folders import without_folders
from pt2kit.container import Buffer, read_all
from pt2kit.syntax.stack_traces import PathShortener

NET = """
import torch
from far_helpers.maths import doubled

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(2)

    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda a: a.sin(), lambda a: a.cos(), (x,))
        return doubled(self.norm(y)) + torch.ones(2)
"""
SOURCES = {
    "far_model/__init__.py": "",
    "far_model/layers/net.py": NET,
    "far_helpers/__init__.py": "",
    "far_helpers/maths.py": "def doubled(x):\n    return x * 2\n",
}


def exported_in(home, strict):
    for name, text in SOURCES.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    sys.path.insert(0, str(home))
    try:
        net = importlib.import_module("far_model.layers.net").Net()
        program = torch.export.export(net, (torch.ones(2),), strict=strict)
        return saved(program), stock_saved(program)
    finally:
        sys.path.remove(str(home))
        for name in [name for name in sys.modules if name.startswith("far_")]:
            del sys.modules[name]


@pytest.fixture(scope="module", params=[False, True], ids=["non-strict", "strict"])
def export(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("secret_project")
    return request.param, *exported_in(home, request.param)


def assert_names_no_folder(data):
    assert b"far_model/layers/net.py" in data
    for folder in (b"secret_project", b"site-packages", b'File \\"/', b" at 0x"):
        assert folder not in data


def test_a_save_names_each_file_from_its_package_root(export):
    strict, ours, _ = export
    assert_names_no_folder(ours)
    assert (b'"far_helpers/maths.py' if strict else b'"torch/nn/modules/normalization.py') in ours


def test_another_machine_writes_the_same_bytes(tmp_path):
    first, _ = exported_in(tmp_path / "alice", strict=False)
    second, _ = exported_in(tmp_path / "bob" / "work", strict=False)
    assert first == second


@pytest.mark.parametrize("rewrite", ["convert", "merge", "replace", "load and save"])
def test_a_rewrite_of_torchs_archive_loses_its_folders(rewrite, export):
    stock = export[-1]
    assert b"secret_project" in stock
    source, out = io.BytesIO(stock), io.BytesIO()
    if rewrite == "convert":
        pt2kit.convert(source, out)
    elif rewrite == "merge":
        pt2kit.merge({"a": source, "b": io.BytesIO(stock)}, out)
    elif rewrite == "replace":
        pt2kit.export_weights(source, weights := io.BytesIO())
        pt2kit.replace_weights(source, weights, out)
    else:
        pt2kit.save(pt2kit.load(source), out)
    assert_names_no_folder(out.getvalue().replace(b" at 0x", b""))


def test_no_picture_of_torchs_archive_names_a_folder(export, tmp_path):
    (path := tmp_path / "a.pt2").write_bytes(export[-1])
    pt2kit.compare(path, path, page=tmp_path / "errors.html")
    for page in (pt2kit.draw(path).encode(), (tmp_path / "errors.html").read_bytes()):
        assert_names_no_folder(page)
    for text in (pt2kit.draw(path, "svg"), pt2kit.draw(path, "dot")):
        assert "secret_project" not in text and tmp_path.name not in text


@pytest.mark.parametrize(
    ("path", "short"),
    [
        ("/home/al/train.py", "train.py"),
        ("/home/al/pkg/sub/net.py", "pkg/sub/net.py"),
        ("/home/al/pkg/sub/net/__init__.py", "pkg/sub/net/__init__.py"),
        ("/home/al/model/encoder.py", "encoder.py"),
        ('/home/a "b" c/x.py', "x.py"),
        ("/opt/venv/lib/python3.12/site-packages/timm/a.py", "timm/a.py"),
        ("/usr/lib/python3/dist-packages/six.py", "six.py"),
        (".venv/lib/site-packages/timm/a.py", "timm/a.py"),
        ("../al/x.py", "x.py"),
        (r"C:\Users\Al\venv\Lib\site-packages\torch\nn\a.py", "torch/nn/a.py"),
        (r"C:\Users\Al\pkg\sub\net.py", "pkg/sub/net.py"),
        ("C:/Users/Al/x.py", "x.py"),
        (r"\\server\share\x.py", "x.py"),
        ("<eval>.1 from /a/site-packages/b/c.py:7 in f", "<eval>.1 from b/c.py:7 in f"),
        (r"<eval_with_key>.1 from C:\Al\c.py:7 in f", "<eval_with_key>.1 from c.py:7 in f"),
        ("<stdin>", "<stdin>"),
        ("pkg/other.py", "pkg/other.py"),
    ],
)
def test_a_path_is_shortened_once_and_for_all(path, short):
    stack = "L__self__,,pkg.sub.net.Net;key,model.encoder.0,torch.nn.Linear"
    frame = '  File "{}", line 3, in forward\n    return x / y\n'
    trace = PathShortener()(frame.format(path) * 2, stack)
    assert trace == frame.format(short) * 2 == PathShortener()(trace, stack)


def compiled(command, library):
    source = b"int f();\n// Compile cmd\n// " + command + b"\n"
    files = without_folders({"a.cpp": Buffer(source), "a.so": Buffer(library)}, "a.so")
    return read_all(files["a.cpp"]), read_all(files["a.so"])


@pytest.mark.parametrize("padding", [1, (1 << 20) - 9, (1 << 20) - 4100])
def test_a_library_loses_its_folders_and_nothing_in_it_moves(padding):
    start = b"\x7fELF" + bytes(padding)
    source, library = compiled(
        b"g++ /home/al/out/a.cpp '-I/home/al/my env/include' -mavx2 -o /home/al/out/a.so",
        start + b"/home/al/out/a.cpp\0/home/al/my env/include/x.h\0/opt/gcc/include\0/proc/self\0",
    )
    assert source.endswith(b"g++ ./a.cpp '-I.' -mavx2 -o ./a.so\n")
    blanked = [b"_" * 12 + b"/a.cpp", b"_" * 23 + b"/x.h", b"_" * 8 + b"/include", b"/proc/self"]
    assert library == start + b"\0".join(blanked) + b"\0"


@pytest.mark.parametrize("argument", [b"-Wl,-rpath,/opt/ops/lib", b"/opt/ops/lib/libops.so"])
def test_a_library_still_finds_those_that_it_is_linked_to(argument):
    library = b"\x7fELF\0/opt/ops/lib\0/opt/ops/lib/libops.so\0"
    assert compiled(b"g++ -L/opt/ops/lib " + argument, library)[1] == library


@needs_compiler
def test_a_real_build_names_no_folder():
    folder = torch.__path__[0].encode()
    files = members(bound_package().read_bytes())
    (library,) = (name for name in files if name.endswith(".so"))
    assert any(folder in data for data in files.values())
    blanked = without_folders({name: Buffer(data) for name, data in files.items()}, library)
    assert [name for name, file in blanked.items() if folder in read_all(file)] == []
