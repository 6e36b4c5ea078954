"""The arguments and options that several subcommands take."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any, cast

import click

from pt2kit.limits import Limits

if TYPE_CHECKING:
    from pt2kit.container import File

STANDARD = "-"
#: Only for the shell's completion. A URL is no local path, so nothing is checked.
PATH = click.Path(readable=False, allow_dash=True)
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def source(path: str) -> File:
    if path != STANDARD:
        return path
    state = click.get_current_context().meta
    if state.get("has_read_stdin"):
        raise click.UsageError("Standard input can stand for only one file.")
    if sys.stdin.isatty():
        raise click.UsageError("Standard input is a terminal. Pipe a file in, or name one.")
    state["has_read_stdin"] = True
    return sys.stdin.buffer


def destination(path: str, *, is_text: bool = False) -> File:
    if path != STANDARD:
        return path
    if sys.stdout.isatty() and not is_text:
        raise click.UsageError("Standard output is a terminal. Redirect it, or name a file.")
    return cast("IO[bytes]", _Forward())


class _Forward(io.BufferedIOBase):
    """Standard output without ``seek``: a writer would rewind a file that the shell shares."""

    name = "<stdout>"

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return sys.stdout.fileno()

    def write(self, data: Any) -> int:
        return sys.stdout.buffer.write(data)


def byte_count(text: str) -> int:
    """Parse a size such as 500MB or 2GiB."""
    match = re.fullmatch(r"(\d{1,30})(\.\d{1,30})? ?(?:([kmgt])(i?))?b?", text.lower())
    # Without a unit, 1.000 may be a thousand.
    if match is None or (match[2] and not match[3]):
        raise ValueError(f"{text!r} is not a size such as 500MB or 2GiB.")
    unit = (1024 if match[4] else 1000) ** _UNITS[match[3] or ""]
    return int(match[1]) * unit + round(float(match[2] or 0) * unit)


def _to_limits(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Limits:
    fields = {}
    for name, _, amount in (item.partition("=") for item in given):
        if name not in Limits.__struct_fields__:
            raise click.BadParameter(f"{name!r} is none of {', '.join(Limits.__struct_fields__)}.")
        try:
            fields[name] = byte_count(amount)
        except ValueError:
            raise click.BadParameter(
                f"{amount!r} is not a whole number or a size such as 2GiB."
            ) from None
    return Limits(**fields)


def _to_trust(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> object:
    return "all" in given or set(given)


def _to_target(context: click.Context, option: click.Parameter, given: str | None) -> str | None:
    from pt2kit.versions.releases import release_number

    if given is not None and release_number(given) is None:
        raise click.UsageError(f"--target must be a torch version such as 2.7, not {given!r}.")
    return given


def output(help: str, *, required: bool = False) -> Callable[[Any], Any]:
    return click.option("-o", "--output", type=PATH, metavar="OUT", required=required, help=help)


def pin(command: Any) -> Any:
    """The options that say which file is meant. `with_signature` gathers them."""
    for name, metavar, help in (
        ("--issuer", "URL", "The OIDC issuer of --identity."),
        ("--identity", "NAME", "The signer's Sigstore identity, in place of a key."),
        ("--public-key", "FILE", "The signer's public key."),
        ("--signature", "FILE", "A model-signing bundle that must be of this file."),
        ("--sha256", "DIGEST", "The digest that the whole file must have."),
    ):
        kind = PATH if metavar == "FILE" else str
        command = click.option(name, metavar=metavar, type=kind, help=help)(command)
    return command


def with_signature(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with the signature's options gathered in a `SignatureBundle`."""
    settings = dict(settings)
    key, identity, issuer = map(settings.pop, ("public_key", "identity", "issuer"))
    if settings["signature"] is not None:
        from pt2kit.container.pinning import SignatureBundle

        bundle = source(settings["signature"])
        key = None if key is None else source(key)
        settings["signature"] = SignatureBundle(
            bundle, public_key=key, identity=identity, issuer=issuer
        )
    elif (key, identity, issuer) != (None, None, None):
        raise click.UsageError("A key or an identity needs --signature.")
    return settings


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
model = click.option("-m", "--model", metavar="NAME", help="One program of several.")
in_place = output("Where to write. By default FILE is replaced.")
strip = click.option(
    "--strip",
    is_flag=True,
    help="Leave out stack traces, recorded examples and the values of the sample inputs.",
)
target = click.option(
    "--target",
    metavar="VERSION",
    callback=_to_target,
    help="The torch release that must read the result, such as 2.7. By default, the source's.",
)
trust = click.option(
    "--trust",
    metavar="NAME",
    multiple=True,
    callback=_to_trust,
    help="Allow this operator, class, module or library, or with 'all' anything. May be repeated.",
)
limits = click.option(
    "--limit",
    "limits",
    metavar="NAME=N",
    multiple=True,
    callback=_to_limits,
    help="Change one of the limits on an archive. May be repeated.",
)
