"""The reference is what the docstrings and the help give, and they describe all that is public."""

import runpy
import sys
from pathlib import Path

import click
import pytest

from pt2kit import cli

if sys.version_info < (3, 11):
    pytest.skip("griffe needs Python 3.11", allow_module_level=True)

ROOT = Path(__file__).parents[1]
SCRIPT = runpy.run_path(str(ROOT / "scripts" / "reference.py"))
STALE = "Run python scripts/reference.py"


@pytest.fixture(scope="module")
def package():
    return SCRIPT["load_package"]()


def test_the_api_page_is_up_to_date(package):
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert page == SCRIPT["ApiPage"](package).render(), STALE


def test_the_commands_page_is_up_to_date():
    page = (ROOT / "docs" / "command.md").read_text(encoding="utf-8")
    assert page == SCRIPT["command_page"](cli.command), STALE


@pytest.mark.parametrize("name", ["merge", "Session.fork", "RangeInfo.min", "errors.RankError"])
def test_a_name_without_a_docstring_is_refused(package, name, monkeypatch):
    thing = package[name]
    monkeypatch.setattr(thing.final_target if thing.is_alias else thing, "docstring", None)
    with pytest.raises(SCRIPT["Undescribed"], match=f"{name} has no docstring"):
        SCRIPT["ApiPage"](package).render()


def test_a_parameter_without_a_description_is_refused(package, monkeypatch):
    docstring = package["load"].docstring
    monkeypatch.setattr(docstring, "value", docstring.value.replace("prefetch:", "    "))
    with pytest.raises(SCRIPT["Undescribed"], match="its parameter prefetch"):
        SCRIPT["ApiPage"](package).render()


def test_a_flag_without_help_is_refused():
    group = click.Group(help="All.")
    group.add_command(click.Command("one", help="One.", params=[click.Option(["--bare"])]))
    with pytest.raises(SCRIPT["Undescribed"], match="one --bare has no help"):
        SCRIPT["command_page"](group)
