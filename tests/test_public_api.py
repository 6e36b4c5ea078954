"""``public_api.txt`` lists what programs may rely on. Lines are added to it, and never removed."""

import inspect
import re
from pathlib import Path

import click

import pt2kit
from pt2kit import cli, distributed, errors

PINNED = set(Path(__file__).with_name("public_api.txt").read_text(encoding="utf-8").splitlines())
#: Callers make these. They only receive the other classes.
CONSTRUCTED = ("Archive", "Limits", "NamedTupleAdapter", "PT2ArchiveContents")
#: Methods that only pt2kit or torch calls.
INTERNAL = ("enforce", "extra_repr")
ERRORS = {
    name: cls
    for name, cls in inspect.getmembers(errors, inspect.isclass)
    if name[0] != "_" and cls.__module__ == errors.__name__
}


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({place}: {parameter.name}{default.partition('(')[0]})"


def attributes(name, cls):
    """Fields and properties, and methods with their parameters."""
    for owner in cls.__mro__:
        own = [*vars(owner), *vars(owner).get("__annotations__", ())]
        for key in own if owner.__module__.startswith("pt2kit") else ():
            if not key.startswith("_") and key not in INTERNAL:
                yield f"{name}.{key}"
                if inspect.isfunction(method := vars(owner).get(key)):
                    yield from parameters(f"{name}.{key}", method.__get__(cls))


def library():
    for name in pt2kit.__all__:
        thing = getattr(pt2kit, name)
        yield f"pt2kit.{name}"
        if not isinstance(thing, type) or name in CONSTRUCTED:
            yield from parameters(f"pt2kit.{name}", thing)
        if isinstance(thing, type):
            yield from attributes(f"pt2kit.{name}", thing)
    for name in distributed.__all__:
        yield f"pt2kit.distributed.{name}"
        yield from parameters(f"pt2kit.distributed.{name}", getattr(distributed, name))
    yield f"pt2kit.distributed.{distributed.StorageReader.close.__qualname__}"
    for name, cls in ERRORS.items():
        bases = (base for base in cls.__bases__ if base.__name__[0] != "_" and base is not object)
        yield from (f"pt2kit.errors.{name} is a {base.__name__}" for base in bases)
    yield from attributes("pt2kit.errors.Remedy", errors.Remedy)


def command(name, found):
    yield name
    for option in found.params:
        if isinstance(option, click.Option):
            yield from (f"{name} {flag}" for flag in (*option.opts, *option.secondary_opts))
    if isinstance(found, click.Group):
        context = click.Context(found)
        for child in found.list_commands(context):
            yield from command(f"{name} {child}", found.get_command(context, child))


def surface():
    return {*library(), *command("pt2kit", cli.command)}


def test_nothing_public_is_removed_or_changed():
    assert sorted(PINNED - surface()) == []


def test_whatever_is_public_is_pinned():
    assert sorted(surface() - PINNED) == []


def test_the_reference_names_everything_public():
    """Each name and command has a section. test_reference.py holds that to its description."""
    docs = Path(__file__).parents[1] / "docs"
    sections = {}
    for page, prefix in (("api.md", "pt2kit."), ("command.md", "pt2kit ")):
        text = (docs / page).read_text(encoding="utf-8")
        for section in re.split(r"^#{2,3} ", text, flags=re.MULTILINE):
            sections[prefix + section.partition("\n")[0].strip("`")] = section

    def words(*titles):
        return set(re.findall(r"[\w-]+", " ".join(sections[title] for title in titles)))

    missing = []
    for line in surface():
        if match := re.fullmatch(r"pt2kit\.errors\.(\w+) is a \w+", line):
            found = match[1] in words("pt2kit.Kinds of error") or f"pt2kit.{match[1]}" in sections
        elif match := re.fullmatch(r"(pt2kit [a-z][a-z -]+?)(?: (-\S+))?", line):
            found = match[1] in sections and (
                not match[2] or match[2] in words(match[1], "pt2kit Shared options")
            )
        elif match := re.match(r"(pt2kit\.(?:distributed\.|errors\.)?\w+)", line):
            found = match[1] in sections
        else:
            found = line.split()[-1] in words("pt2kit # The command")
        missing += [] if found else [line]
    assert sorted(missing) == []
