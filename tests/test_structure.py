"""The rules of the source tree that import-linter cannot see."""

import ast
import collections
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import mlp, run_python

import pt2kit

ROOT = Path(pt2kit.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_bytes())
    for path in ROOT.rglob("*.py")
}


def dotted_names(tree):
    """What is imported, reached by attribute, or named to a function that imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("module"):
            yield from (str(arg.value) for arg in node.args if isinstance(arg, ast.Constant))


def modules_that_use(pattern):
    """Each module with a dotted name that matches, and one such name."""
    names = ((module, name) for module, tree in TREES.items() for name in dotted_names(tree))
    return {module: name for module, name in names if re.match(pattern, name)}


def packages(modules):
    return {module.split(".")[1] for module in modules}


def test_the_source_never_imports_torchs_serializer():
    assert modules_that_use(r"torch\._export\.verifier")
    assert not modules_that_use(r"torch\.(_export\.serde|export\.pt2_archive)")


def test_only_compat_uses_torchs_private_names():
    found = modules_that_use(r"torch(\.\w+)*\._[a-zA-Z]")
    assert packages(found) == {"compat"}, found


def test_a_module_is_worked_on_only_through_its_state():
    """A private attribute is for its own object, or for the file that sets it."""
    users = [name for name in TREES if re.match(r"pt2kit\.(runtime|replay|distributed)\b", name)]
    reached = []
    for name in users:
        nodes = [node for node in ast.walk(TREES[name]) if isinstance(node, ast.Attribute)]
        own = [node for node in nodes if ast.unparse(node.value) in ("self", "super()")]
        allowed = {"_replace", *(node.attr for node in own if isinstance(node.ctx, ast.Store))}
        private = (node for node in nodes if re.match("_[a-z]", node.attr) and node not in own)
        reached += [(name, ast.unparse(node)) for node in private if node.attr not in allowed]
    assert "pt2kit.runtime.family" in users and reached == []
    assert list(modules_that_use(r".*\.__pt2kit_state__")) == ["pt2kit.runtime.module"]


def test_listing_the_runtimes_imports_neither_torch_nor_any_of_them():
    code = "import sys, pt2kit.runtime.registry; print(*sys.modules)"
    imported = [name for name in run_python(code).split() if re.search("torch|runtime.", name)]
    assert imported == ["pt2kit.runtime.registry"]


def test_only_versions_compares_releases():
    def compares(node):
        is_comparison = isinstance(node, ast.Compare) and isinstance(
            node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE
        )
        return is_comparison and re.search(r"\(2, \d+\)|\.number\b|__version__", ast.unparse(node))

    found = [module for module, tree in TREES.items() if any(map(compares, ast.walk(tree)))]
    assert packages(found) == {"versions"}, found


def test_no_imports_form_a_cycle():
    """Those inside functions and those for the type checker count too."""

    def imports(tree):
        for node in ast.walk(tree):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in TREES else node.module

    graph = {module: set(imports(tree)) & TREES.keys() for module, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_no_two_classes_have_one_name():
    classes = (n for tree in TREES.values() for n in tree.body if isinstance(n, ast.ClassDef))
    counts = collections.Counter(node.name for node in classes if node.name[0] != "_")
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("package", ["fx", "objects"])
def test_encoding_and_decoding_mirror_each_other(package):
    encode, decode = (
        {path.name for path in (ROOT / package / side).glob("*.py")}
        for side in ("encode", "decode")
    )
    assert encode == decode and len(encode) > 1


def test_api_defines_only_public_names():
    nodes = (node for name, tree in TREES.items() if ".api" in name for node in tree.body)
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    assert "load" in defined and defined <= set(pt2kit.__all__)


@pytest.mark.parametrize(
    ("call", "needless"),
    [
        ("load", r"\.encode|\.writer|\.saving|\.tools|\.runtime|\.builds"),
        (
            "load_module",
            r"\.encode|\.writer|\.fx|\.tools|\.aoti|\.builds|runtime\.(cpp|history)",
        ),
        ("verify", r"^(torch|numpy)$|\.encode|\.writer"),
    ],
)
def test_a_call_imports_only_what_it_needs(call, needless, tmp_path):
    pt2kit.save(mlp(), tmp_path / "a.pt2")
    code = f"import sys, pt2kit; pt2kit.{call}(sys.argv[1]); print(*sys.modules)"
    imported = run_python(code, tmp_path / "a.pt2").split()
    assert "pt2kit.archive.reader" in imported
    ours = [name for name in imported if name.startswith("pt2kit") or "." not in name]
    assert [name for name in ours if re.search(needless, name)] == []


def test_a_type_checker_knows_every_public_name_and_no_other(tmp_path):
    pytest.importorskip("mypy")
    lines = ["import pt2kit", "pt2kit.laod", *(f"pt2kit.{name}" for name in pt2kit.__all__)]
    (tmp_path / "use.py").write_text("\n".join(lines))
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nimplicit_reexport = False\n"
        "[mypy-torch.*,sympy.*,numpy.*]\nfollow_imports = skip\nfollow_imports_for_stubs = True"
    )
    command = [sys.executable, "-m", "mypy", "--no-error-summary", "use.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    (finding,) = output.stdout.splitlines()
    assert 'use.py:2: error: Module has no attribute "laod"' in finding
