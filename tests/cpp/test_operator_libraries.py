"""Where operators came from, and the libraries that an archive carries for them."""

import importlib.util
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cpp.building import built, drive, needs_cmake, needs_cpp
from support import export, members, rezipped, run_python, saved, stock_load
from torchbind_library import load_library

import pt2kit
from pt2kit.errors import UnsupportedError
from pt2kit.objects.libraries import this_platform

pytestmark = needs_cpp
DAMAGED, UNSUPPORTED, UNTRUSTED = 2, 4, 5
X = torch.tensor([1.0, 2.0, 3.0])


@pytest.fixture(scope="module")
def program():
    load_library()
    scaler = torch.classes.pt2kit_test.Scaler(torch.full((3,), 2.0), 1)
    return export(lambda m, x: torch.ops.pt2kit_test.scale(m.scaler, x), X, scaler=scaler)


@pytest.fixture(scope="module")
def trusted():
    return f"libraries/{load_library().name}"


@pytest.fixture(scope="module")
def folder(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    pt2kit.save(program, folder / "bare.pt2", cpp=True)
    pt2kit.save(program, folder / "packed.pt2", cpp=True, libraries=True)
    files = members(data := (folder / "packed.pt2").read_bytes())
    (name,) = (name for name in files if "/libraries/" in name)
    other = name.replace(this_platform(), "darwin-aarch64-torch2.1")
    variants = {
        "elsewhere": {other if key == name else key: value for key, value in files.items()},
        "both": files | {other: b"For another platform."},
        "no_library": files | {name: b"No library."},
    }
    for stem, variant in variants.items():
        (folder / f"{stem}.pt2").write_bytes(rezipped(variant).getvalue())
    at = data.index(b"\x7fELF") + 1000
    (folder / "damaged.pt2").write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    return folder


@needs_cmake
def test_cpp_loads_a_library_only_if_it_is_trusted_whole_and_for_this_platform(
    folder, trusted, tmp_path, monkeypatch
):
    built()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    trust = {trusted: 1}
    for stem in "packed", "both":
        assert drive(folder / f"{stem}.pt2", "run", X, **trust)["output"].tolist() == [3, 5, 7]
    for stem, options, status, message in (
        ("packed", {"libraries/other.so": 1}, UNTRUSTED, f"'{trusted}' is native code"),
        ("elsewhere", trust, UNSUPPORTED, f"-torch2.1', and this is '{this_platform()}'"),
        ("no_library", trust, UNSUPPORTED, "cannot be loaded"),
        ("damaged", trust, DAMAGED, "CRC"),
        ("bare", trust, UNSUPPORTED, f"It is from the library '{load_library().name}', the module"),
    ):
        assert message in drive(folder / f"{stem}.pt2", "run", X, status=status, **options)
    assert not list(tmp_path.iterdir())


@needs_cmake
def test_c_loads_it_once_and_only_if_it_is_trusted(folder, trusted):
    code = """
        import ctypes as c, sys
        library = c.CDLL(sys.argv[1])
        path, trusted = map(str.encode, sys.argv[2:])
        for count in 0, 1, 1, 0:
            archive, session = c.c_void_p(), c.c_void_p()
            settings = (c.c_char_p * 2)(b"trust", trusted)
            assert not library.pt2kit_open_file(path, settings, c.c_size_t(count), c.byref(archive))
            print(library.pt2kit_session_new(archive, c.byref(session)))
    """
    statuses = run_python(code, next(built().glob("libpt2kit.*")), folder / "packed.pt2", trusted)
    assert statuses.split() == [str(UNTRUSTED), "0", "0", "0"]


def test_python_imports_and_loads_only_what_is_trusted(folder, trusted, monkeypatch):
    (folder / "my_operators.py").write_text(
        "import torch\n"
        "@torch.library.custom_op('my_operators::twice', mutates_args=())\n"
        "def twice(x: torch.Tensor) -> torch.Tensor: return x * 2\n"
        "twice.register_fake(lambda x: torch.empty_like(x))\n"
    )
    monkeypatch.syspath_prepend(folder)
    twice = importlib.import_module("my_operators").twice
    pt2kit.save(export(lambda m, x: twice(x), X), folder / "python.pt2")
    code = """
        import os, sys, torch, pt2kit
        os.chdir(sys.argv[1])
        sys.path.append(sys.argv[1])
        def attempt(stem, *trust, load=pt2kit.load_module):
            try:
                print(load(f"{stem}.pt2", trust=trust)(torch.ones(3)).tolist())
            except pt2kit.Pt2Error as error:
                print(type(error).__name__, error)
        attempt("python", "another")
        attempt("python", "my_operators")
        attempt("packed", "my_operators")
        for stem in "bare", "elsewhere", "no_library", "damaged":
            attempt(stem, sys.argv[2])
        attempt("both", sys.argv[2], load=lambda *a, **k: pt2kit.load(*a, **k).module())
        attempt("elsewhere")
    """
    expected = [
        ("NotRegisteredError", "from the module 'my_operators'", "trust={'my_operators'}"),
        ("[2.0, 2.0, 2.0]",),
        ("UntrustedError", f"trust={{'{trusted}'}}"),
        ("Error", f"from the library '{load_library().name}'", "libraries=True"),
        ("UnsupportedError", "'darwin-aarch64-torch2.1'", this_platform()),
        ("UnsupportedError", "cannot be loaded"),
        ("CorruptArchiveError", "CRC"),
        ("[3.0, 3.0, 3.0]",),
        ("[3.0, 3.0, 3.0]",),
    ]
    for line, parts in zip(run_python(code, folder, trusted).splitlines(), expected, strict=True):
        assert all(part in line for part in parts), line


def test_the_tools_show_origins_and_keep_libraries(folder, trusted, tmp_path):
    packed = folder / "packed.pt2"
    needs = {need.name: need for need in pt2kit.verify(packed).requirements}
    assert needs["pt2kit_test::scale"].origin.startswith(f"the library '{load_library().name}'")
    assert (needs[trusted].kind, needs[trusted].origin) == ("native code", this_platform())
    assert trusted in str(pt2kit.verify(packed, strict=True).findings)
    for command in "inspect", "verify":
        text = subprocess.check_output([sys.executable, "-m", "pt2kit", command, packed], text=True)
        assert trusted in text and this_platform() in text and "the library 'pt2kit-" in text
    assert str(load_library().parent).encode() + b"/" not in (folder / "bare.pt2").read_bytes()
    assert stock_load(packed.read_bytes()).module()(X).tolist() == [3, 5, 7]

    pt2kit.convert(packed, converted := tmp_path / "a.pt2", strip=True)
    sources = converted, folder / "both.pt2"
    pt2kit.merge(sources, merged := tmp_path / "b.pt2", prefix_extras=True, share_state=False)
    report = pt2kit.verify(merged)
    platforms = [need.origin for need in report.requirements if need.name == trusted]
    assert report.ok and sorted(platforms) == ["darwin-aarch64-torch2.1", this_platform()]


def test_a_library_that_cannot_be_found_is_refused(program, monkeypatch, tmp_path):
    (other := tmp_path / "other.so").write_bytes(b"<stdin>\0scale")  # Of another namespace.
    monkeypatch.setattr(torch.ops, "loaded_libraries", {str(other)})
    with pytest.raises(UnsupportedError, match="library of 'pt2kit_test::scale' cannot be found"):
        pt2kit.save(program, io.BytesIO(), libraries=True)


def test_an_object_that_poses_as_a_module_is_passed_over(program, monkeypatch):
    poser = type("Poser", (), {"__slots__": (), "__class__": type(sys)})()  # As cffi's do.
    monkeypatch.setitem(sys.modules, "poser", poser)
    assert saved(program)


def test_a_program_of_torchs_operators_has_nothing_added():
    program = export(lambda m, x: x.relu(), X)
    files = members(data := saved(program, cpp=True))
    assert saved(program, cpp=True, libraries=True) == data
    assert not any("origins" in name for name in files)
    assert b"origins" not in files["pt2kit/manifest.json"]


@needs_cmake
def test_a_detector_runs_without_python_on_no_box_one_and_many(tmp_path, monkeypatch):
    built()
    if home := os.environ.get("PT2KIT_TORCHVISION"):  # conda-forge's, with its own C++ library.
        (packages,) = {path.resolve() for path in Path(home).glob("lib/python*/site-packages")}
        monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
        monkeypatch.setenv("LD_LIBRARY_PATH", f"{home}/lib", prepend=os.pathsep)
    elif importlib.util.find_spec("torchvision") is None:
        pytest.skip("needs torchvision")
    subprocess.run([sys.executable, Path(__file__).with_name("detector.py"), tmp_path], check=True)
    report = pt2kit.verify(packed := tmp_path / "packed.pt2")
    (library,) = (need.name for need in report.requirements if need.kind == "native code")
    assert report.ok and library.startswith("libraries/torchvision/_C")
    answers = torch.load(tmp_path / "answers.pt")
    assert [len(expected) for _, expected in answers] == [0, 1, 3]
    for picture, expected in answers:
        for fast in False, True:
            found = drive(packed, "run", picture, fast=fast, **{library: 1})["output"]
            torch.testing.assert_close(found, expected)
    message = drive(tmp_path / "bare.pt2", "run", picture, status=UNSUPPORTED)
    assert "'torchvision::nms'" in message and "the distribution 'torchvision 0." in message


def test_no_import_loads_a_packed_library_again(tmp_path, monkeypatch):
    (package := tmp_path / "both_kinds").mkdir()
    (package / "__init__.py").write_text(
        "import torch\n"
        "@torch.library.custom_op('both_kinds::twice', mutates_args=())\n"
        "def twice(x: torch.Tensor) -> torch.Tensor: return x * 2\n"
        "twice.register_fake(lambda x: torch.empty_like(x))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    twice = importlib.import_module("both_kinds").twice
    load_library()
    scaler = torch.classes.pt2kit_test.Scaler(torch.full((3,), 2.0), 1)
    both = export(lambda m, x: twice(torch.ops.pt2kit_test.scale(m.scaler, x)), X, scaler=scaler)
    pt2kit.save(both, path := tmp_path / "a.pt2", cpp=True, libraries=True)
    name = load_library().name
    files = members(path.read_bytes()).items()
    path.write_bytes(rezipped({k.replace(name, f"both_kinds/{name}"): v for k, v in files}).read())
    code = """
        import os, sys, torch, pt2kit
        sys.path.append(os.path.dirname(sys.argv[1]))
        for runtime, trust in ("python", ()), ("cpp", sys.argv[2:]), ("python", ["both_kinds"]):
            try:
                print(pt2kit.load_module(sys.argv[1], runtime, trust=trust)(torch.ones(3)).tolist())
            except pt2kit.Pt2Error as error:
                print(error)
    """
    first, second, third = run_python(code, path, f"libraries/both_kinds/{name}").splitlines()
    assert "trust={'both_kinds'}" in first and second == "[6.0, 6.0, 6.0]"
    assert "in a new process" in third
