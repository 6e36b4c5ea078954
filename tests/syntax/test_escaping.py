import ast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pt2kit.syntax.escaping import inert, is_variable, safe_path
from pt2kit.syntax.module_stack import awkward_paths, read_as_stock, read_stack, write_stack
from pt2kit.tools.display import printable

TEXT = st.text(st.sampled_from("a_.'\"\\\n\r\0 ,;([)]é\u2028ｘ"), max_size=8) | st.text(max_size=4)
seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("path", ["", "layers.0.weight", "o'clock.é - a/b", "a.graph", "half"])
def test_an_ordinary_path_is_kept(path):
    assert safe_path(path) == path


@pytest.mark.parametrize(
    ("path", "safe"),
    [
        ('a"b.c', "a_x22_b.c"),
        ("a.if", "a.if_"),
        ("a.if@1", "a.if_@1"),
        ("graph.w", "graph_.w"),
        ("a.__class__", "a.x__class__"),
        ("a..b", "a._.b"),
    ],
)
def test_another_path_is_renamed(path, safe):
    assert safe_path(path) == safe


@seeded
@given(TEXT)
def test_a_safe_path_reads_back_between_double_quotes(path):
    safe = safe_path(path)
    assert ast.literal_eval(f'"{safe}"') == safe == safe_path(safe)


@seeded
@given(TEXT)
def test_inert_text_survives_both_of_torchs_pastings(text):
    for source in (f"'{inert(text)}'", repr(inert(text))):
        assert eval(source, {"__builtins__": {"chr": chr}}) == text
        assert ast.literal_eval(f'"{source}"') == source


@seeded
@given(TEXT)
def test_a_variable_is_read_by_python_under_that_very_name(name):
    assert not is_variable(name) or ast.parse(name, mode="eval").body.id == name


def test_control_characters_are_spelled_out():
    assert printable("é\x1b[0m\n") == "é\\x1b[0m\\n"


@seeded
@given(st.lists(st.tuples(TEXT, TEXT, TEXT), min_size=1, max_size=3))
def test_stock_torch_can_read_any_module_stack_that_we_write(entries):
    text, is_exact = write_stack(entries)
    found = read_as_stock(text)
    assert len(found) == len(entries) and is_exact == (found == entries)


@pytest.mark.parametrize("path", ["plain", "a,b", "a;b", "f(x", "m[1,2]", "a,B;c"])
def test_stock_torchs_unescaped_module_stack_is_read_exactly(path):
    entries = [("L__self__", "", "my.Net"), (f"L__self__{path}", path, "torch.nn.Linear")]
    assert read_stack(";".join(map(",".join, entries)), awkward_paths([path])) == entries
