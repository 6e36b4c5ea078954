"""The manual's examples run, and its links lead somewhere."""

import ast
import re
from pathlib import Path

import pytest
from support import run_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def examples(page):
    return EXAMPLE.findall(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_python("\n".join([*examples(page), "print('done')"])).endswith("done")


def test_the_example_script_runs():
    output = run_python((ROOT / "examples" / "round_trip.py").read_text(encoding="utf-8"))
    assert output.count("matches the model") == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*", PAGES[0].read_text(encoding="utf-8"), re.M)
    assert command in (ROOT / ".ci" / "run").read_text(encoding="utf-8").splitlines()


def texts_in(path):
    """The strings of a source file, with neighbouring ones joined and no docstring or comment."""
    source = path.read_text(encoding="utf-8")
    if path.suffix != ".py":
        return re.findall(r'"(.*)"', re.sub(r'"\s+"|//.*', "", source))
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings)
    return [text for text in constants if isinstance(text, str)]


def test_each_message_that_troubleshooting_quotes_is_in_the_source():
    cells = re.findall(r"^\| (`.*?) \|", prose(ROOT / "docs" / "troubleshooting.md"), re.MULTILINE)
    quotes = re.findall(r"`(.+?)`", " ".join(cells))
    files = (path for path in (ROOT / "src").rglob("*") if path.suffix in (".py", ".cpp", ".hpp"))
    source = "\n".join(text for path in files for text in texts_in(path))
    assert quotes and [quote for quote in quotes if quote not in source] == []
