"""The ``pt2kit`` command. Each subcommand imports its tools when it runs, to start quickly."""

from __future__ import annotations

import errno
import os
import stat
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

import click

from pt2kit import __version__
from pt2kit.cli import answers, cache, export, inspect, rewrite, run, verify, weights
from pt2kit.cli.failures import ERROR, report_error, report_warning
from pt2kit.errors import Pt2Warning

_NAME = "pt2kit"
_INTERRUPTED = 130
_PIPE_CLOSED = 141


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except OSError as error:  # click would make it status 1, which here means a finding.
            if not _is_closed_pipe(error):
                raise
            return _leave_closed_pipe()


def _is_closed_pipe(error: Exception) -> bool:
    """Windows says "invalid argument" of a pipe that its reader has closed."""
    if sys.platform == "win32" and type(error) is OSError and error.errno == errno.EINVAL:
        with suppress(OSError):  # Not every stream has a descriptor.
            return error.filename is None and stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    return isinstance(error, BrokenPipeError)


def _leave_closed_pipe() -> int:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the flush at exit.
    return _PIPE_CLOSED


@click.group(
    cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, "-V", "--version", message="%(prog)s %(version)s")
def command() -> None:
    """Look inside, compare, convert and run PyTorch PT2 archives.

    Only `export`, `run`, `record`, `check`, `compare`, and `convert` with --precision or --inputs
    need torch.

    A FILE is a path, a URL such as s3://bucket/model.pt2, or - for standard input or output. The
    exit status is 0 for success, 1 for findings or differences, and 2 for an error. An error is a
    line or two on standard error, and PT2KIT_DEBUG=1 adds the traceback. JSON has infinities and
    NaN as strings. NO_COLOR turns colour off.

    An output replaces only an empty file or one of its own kind, such as an archive, a picture that
    pt2kit drew or outputs that it saved. For .npy that is any NumPy file, and a URL that cannot be
    read is written unasked. Only an archive may be written over its own input.
    """


@command.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes pt2kit's arguments in a shell.

    \b
    bash, zsh:  eval "$(pt2kit completion bash)"
    fish:       pt2kit completion fish | source
    """
    from click.shell_completion import shell_complete

    shell_complete(command, {}, _NAME, "_PT2KIT_COMPLETE", f"{shell}_source")


@command.command("cmake-path")
def cmake_path() -> None:
    """Print the folder of the C++ runtime, for CMAKE_PREFIX_PATH."""
    click.echo(os.path.join(os.path.dirname(os.path.dirname(__file__)), "cpp"))


for _subcommand in (
    *(inspect.inspect, verify.verify, verify.diff),
    *(export.export, run.run, answers.record, answers.check, answers.compare),
    *(rewrite.graph, rewrite.convert, rewrite.merge, weights.weights, rewrite.extra),
    *(cache.fetch, cache.cache),
):
    command.add_command(_subcommand)
cache.offer_cache_dir(command)


def main(args: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", Pt2Warning)
            warnings.showwarning = lambda message, *_, **__: report_warning(message)
            status = command.main(args, _NAME, standalone_mode=False)
        sys.stdout.flush()
        return status or 0
    except click.Abort:
        return _INTERRUPTED
    except Exception as error:
        if _is_closed_pipe(error):
            return _leave_closed_pipe()
        report_error(error)
        return ERROR
