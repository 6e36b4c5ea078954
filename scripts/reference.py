"""Writes docs/api.md from the docstrings, and docs/command.md from the command's help.

    python scripts/reference.py

It fails if a public name, parameter, field or flag is not described. A parameter is described under
``Args``, by its name in backticks in the text, by a call that a closing sentence such as "`load`
describes the other options." names, or under ``Args`` of the package.
"""

import collections
import inspect
import re
import textwrap
from pathlib import Path

import click
import griffe

import pt2kit
from pt2kit import cli, distributed

ROOT = Path(__file__).parents[1]
GROUPS = {
    "The six calls": "save load_module load_modules load open verify",
    "Modules and sessions": "ProgramModule Session",
    "Pretrained models": "export Pipeline Reply",
    "Rewriting": "convert PrecisionReport merge set_extra export_weights replace_weights "
    "Replacement",
    "Proving a release": "Example record check CheckReport OutputCheck compare Comparison "
    "Divergence NodeInfo SignatureBundle Limits",
    "Looking inside": "Archive ProgramInfo ValueInfo RangeInfo WeightInfo StateInfo RankInfo "
    "BuildInfo Report Finding Requirement diff Difference Deviation draw fingerprint "
    "canonical_form",
    "Compiled models": "aoti_compile_and_package aoti_load_package CompiledModel package_aoti "
    "load_package",
    "In place of torch's calls": "package_pt2 load_pt2 PT2ArchiveContents is_pt2_package "
    "export_for_training register_extension NamedTupleAdapter patch_torch TorchPatch",
    "Several ranks": "distributed.save distributed.load_module distributed.load_modules "
    "distributed.StorageReader",
    "Errors": "Pt2Error Pt2Warning errors.Remedy",
}
NAMES = " ".join(GROUPS.values()).split()
#: Callers make these. They only receive the other classes.
CONSTRUCTED = ("Example", "Pipeline", "SignatureBundle", "StorageReader")
#: Methods that only pt2kit or torch calls.
INTERNAL = (
    *("enforce", "extra_repr", "validate_checkpoint_id", "StorageReader.reset", "read_metadata"),
    *("set_up_storage_reader", "prepare_local_plan", "prepare_global_plan", "read_data"),
)
REFERRAL = re.compile(r"\s*((?:`[\w.]+`(?: and )?)+) describes? the other options\.")
NOTICE = "<!-- Written by scripts/reference.py. Edit the {} and run that again. -->"
SHARED = "[Shared options](#shared-options)"


class Undescribed(Exception):
    """Something public has no description."""


def link(name):
    return f"[`{name}`](#{name.replace('.', '').replace(' ', '-').lower()})"


def one_line(text):
    return " ".join(text.split())


def table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    cells = ([one_line(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def read_docstring(thing):
    """Its text, its ``Args`` by name, and the calls to which it leaves the other options."""
    if not thing.docstring:
        raise Undescribed(f"{thing.path} has no docstring.")
    texts, arguments = [], {}
    for section in thing.docstring.parse("google", warnings=False):
        if section.kind is griffe.DocstringSectionKind.parameters:
            arguments = {item.name: item.description for item in section.value}
        else:
            texts.append(section.value)
    text = "\n\n".join(texts)
    referrals = re.findall(r"`(?:pt2kit\.)?([\w.]+)`", "".join(REFERRAL.findall(text)))
    return REFERRAL.sub("", text), arguments, referrals


def parameters_of(thing):
    is_called = thing.is_function or thing.name in CONSTRUCTED
    found = thing.parameters if is_called else ()
    return [one for one in found if one.name != "self" and not one.name.startswith("_")]


def signature(name, thing):
    parts = []
    for one in parameters_of(thing):
        if one.kind is griffe.ParameterKind.keyword_only and "*" not in "".join(parts):
            parts.append("*")
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(one.kind.value, "")
        default = "" if stars or one.default is None else f"={one.default}"
        parts.append(f"{stars}{one.name}{default}".replace("DEFAULT_LIMITS", "Limits()"))
    returns = str(thing.returns) if thing.is_function else "None"
    arrow = "" if returns == "None" or len(returns) == 1 else f" -> {returns}"  # Or a TypeVar.
    lines = textwrap.wrap(f"{name}({', '.join(parts)}){arrow}", 88, subsequent_indent="    ")
    return "\n".join(["```py", *lines, "```"])


class ApiPage:
    def __init__(self, package):
        self.package = package
        classes = package["errors"].classes.values()
        self.errors = [one for one in classes if re.fullmatch(r"(?!Pt2)\w+Error", one.name)]

    def render(self):
        public = {*pt2kit.__all__, *(f"distributed.{name}" for name in distributed.__all__)}
        if missing := public - set(NAMES):
            raise Undescribed(f"Add {listed(sorted(missing))} to GROUPS.")
        text, shared, _ = read_docstring(self.package)
        contents = [(group, ", ".join(map(link, names.split()))) for group, names in GROUPS.items()]
        _, what_is_public, files = text.split("\n\n", 2)
        blocks = ["# API", NOTICE.format("docstrings"), what_is_public.replace("``", "`")]
        blocks.append(table(["Group", "Names"], contents))
        for number, (group, names) in enumerate(GROUPS.items()):
            blocks.append(f"## {group}")
            for name in names.split():
                blocks += [f"### `{name}`", *self.entry(f"pt2kit.{name}", self.package[name])]
            if number == 0:
                blocks += ["## Shared options", self.markdown(files), self.options(shared, shared)]
        blocks += ["### Kinds of error", "These classes are in `pt2kit.errors`.", self.kinds()]
        return "\n\n".join(blocks) + "\n"

    def markdown(self, text, plain=()):
        """Link each public name that is in single backticks, unless it is one of `plain`."""

        def spelled(match):
            name = match[2].removeprefix("pt2kit.")
            if match[1] == "`" and match[2] not in plain:
                if name in NAMES:
                    return link(name)
                if name == "Remedy":
                    return "[`Remedy`](#errorsremedy)"
                if name in (error.name for error in self.errors):
                    return f"[`{name}`](#kinds-of-error)"
            return f"`{one_line(match[2])}`"

        return re.sub(r"(``?)([^`]+)\1", spelled, text)

    def options(self, described, plain):
        items = (
            f"- `{name}`: {one_line(self.markdown(described[name], plain))}" for name in described
        )
        return "\n".join(items)

    def home_of(self, parameter, referrals):
        """The first of those calls, or of the ones that they refer to, which describes it."""
        for name in referrals:
            _, arguments, further = read_docstring(self.package[name])
            if home := link(name) if parameter in arguments else self.home_of(parameter, further):
                return home
        return None

    def entry(self, name, thing):
        text, arguments, referrals = read_docstring(thing)
        parameters = [one.name for one in parameters_of(thing)]
        if unknown := arguments.keys() - set(parameters):
            raise Undescribed(f"{name} describes {listed(sorted(unknown))}, which it lacks.")
        shared = read_docstring(self.package)[1]
        elsewhere = collections.defaultdict(list)
        for parameter in (one for one in parameters if one not in arguments):
            home = self.home_of(parameter, referrals) or (parameter in shared and SHARED)
            if home and name.startswith("pt2kit."):  # A method takes no shared option.
                elsewhere[home].append(parameter)
            elif not re.search(f"(?<!`)`{parameter}`", text):
                raise Undescribed(f"{name} does not describe its parameter {parameter}.")
        plain = [*parameters, name.removeprefix("pt2kit.")]
        if thing.is_function or parameters:
            yield signature(name, thing)
        yield self.markdown(text, plain)
        if arguments:
            yield self.options(
                {one: arguments[one] for one in parameters if one in arguments}, plain
            )
        if elsewhere:
            yield " ".join(f"See {home} for {listed(names)}." for home, names in elsewhere.items())
        if thing.is_class:
            yield from self.members(thing, [*arguments, *re.findall(r"`(\w+)`", text)])

    def members(self, cls, described):
        fields, methods = [], []
        for name, member in cls.members.items():
            full_name = f"{cls.name}.{name}"
            if (name[0] == "_" and name != "__call__") or {name, full_name} & {*INTERNAL}:
                continue
            if member.is_function:
                methods += [f"#### `{full_name}`", *self.entry(full_name, member)]
            elif member.docstring or name not in described:
                default = f" The default is `{member.value}`." if cls.name == "Limits" else ""
                meaning = self.markdown(read_docstring(member)[0]) + default
                fields.append(f"- `{name}` (`{member.annotation}`): {one_line(meaning)}")
        for base in (str(base) for base in cls.bases if str(base) in NAMES):
            yield f"It also has all that {link(base)} has."
        if fields:
            yield "It has these attributes:"
            yield "\n".join(fields)
        yield from methods

    def kinds(self):
        rows = [
            (f"`{one.name}`", listed(one.bases), self.markdown(read_docstring(one)[0]))
            for one in self.errors
        ]
        return table(["Error", "Is a", "Meaning"], rows)


def commands_under(context):
    for name, command in getattr(context.command, "commands", {}).items():
        inner = click.Context(command, context, name)
        yield inner
        yield from commands_under(inner)


def call_link(match):
    return f"[{match[0]}](api.md#{match[1].lower()})"


def help_markdown(text):
    """Help is plain text, so its flags and variables are marked here, and its calls linked."""
    paragraphs = []
    for paragraph in inspect.cleandoc(text).split("\n\n"):
        if paragraph.startswith("\b"):
            paragraphs.append(f"```text{paragraph[1:]}\n```")
            continue
        code = r"`[^`]*`|((?<![\w-])--?[a-z][\w-]*|\$?[A-Z][A-Z\d]+_[A-Z_]+(?:=1)?)"
        paragraph = re.sub(code, lambda m: f"`{m[1]}`" if m[1] else m[0], paragraph)
        paragraphs.append(re.sub(r"`pt2kit\.(\w+)`", call_link, paragraph))
    return "\n\n".join(paragraphs)


def flags_of(context):
    """Each option's long name, and its line on the page."""
    for option in context.command.params:
        if isinstance(option, click.Option):
            if not option.help:
                raise Undescribed(f"{context.command_path} {option.opts[0]} has no help.")
            spelling = option.get_help_record(context)[0]
            required = " It is required." if option.required else ""
            yield option.opts[-1], f"- `{spelling}`: {help_markdown(option.help)}{required}"


def command_page(command):
    top = click.Context(command, info_name="pt2kit")
    contexts = {one.command_path.removeprefix("pt2kit "): one for one in commands_under(top)}
    uses = collections.Counter(flag for one in contexts.values() for flag in flags_of(one))
    shared = {}
    for (name, line), count in uses.most_common():
        if count > 2 and name != "--output":
            shared.setdefault(name, line)
    contents, sections = [], []
    for name, context in contexts.items():
        if not context.command.help:
            raise Undescribed(f"pt2kit {name} has no help.")
        text = help_markdown(context.command.help)
        contents.append((link(name), re.split(r"(?<=\.)\s", text)[0]))
        usage = " ".join([context.command_path, *context.command.collect_usage_pieces(context)])
        flags = dict(flags_of(context))
        common = [flag for flag, line in flags.items() if shared.get(flag) == line]
        sections += [f"{'#' * len(context.command_path.split())} `{name}`"]
        sections += [f"```text\n{usage}\n```", text]
        sections.append("\n".join(line for flag, line in flags.items() if flag not in common))
        sections.append(f"See {SHARED} for {listed(common)}." if common else "")
    blocks = [
        *("# The command", NOTICE.format("help texts"), help_markdown(command.help)),
        "`python -m pt2kit` is the same command, and `pt2kit COMMAND --help` prints its section.",
        "\n".join(line for _, line in flags_of(top)),
        table(["Command", "What it does"], contents),
        *sections,
        *("## Shared options", "\n".join(line for _, line in sorted(shared.items()))),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def load_package():
    """Read the source without running it, so that the pages do not depend on torch."""
    return griffe.load("pt2kit", search_paths=[ROOT / "src"], allow_inspection=False)


if __name__ == "__main__":
    pages = {"api.md": ApiPage(load_package()).render(), "command.md": command_page(cli.command)}
    for name, text in pages.items():
        (ROOT / "docs" / name).write_text(text, encoding="utf-8", newline="\n")
