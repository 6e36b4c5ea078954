"""The source uses nothing of torch's serializer. import-linter cannot see below ``torch``."""

import ast
from pathlib import Path

import pt2kit

BANNED = ("torch._export.serde", "torch.export.pt2_archive")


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


def test_the_source_never_imports_torchs_serializer():
    sources = Path(pt2kit.__file__).parent.rglob("*.py")
    names = {name for path in sources for name in dotted_names(ast.parse(path.read_bytes()))}
    assert "torch._export.verifier" in names
    assert not [name for name in names if name.startswith(BANNED)]
