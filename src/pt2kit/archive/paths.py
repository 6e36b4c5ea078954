"""Member names, below the root folder."""

from __future__ import annotations

import re
from typing import Final

from pt2kit.errors import BadNameError, quote

ROOT: Final = "archive"
DEFAULT_MODEL: Final = "model"
#: In the folder of a build whose weights are pickled.
WEIGHTS_CONFIG: Final = "weights_config.json"

FORMAT: Final = "archive_format"
ARCHIVE_VERSION: Final = "archive_version"
BYTE_ORDER: Final = "byteorder"
MODELS: Final = "models/"
WEIGHTS: Final = "data/weights/"
CONSTANTS: Final = "data/constants/"
SAMPLES: Final = "data/sample_inputs/"
BUILDS: Final = "data/aotinductor/"
EXECUTORCH: Final = "data/executorch/"
EXTRA: Final = "extra/"

#: Up to torch 2.7, of a program's schema or of a package of builds.
FLAT_VERSION: Final = "version"
FLAT_PROGRAM: Final = "serialized_exported_program.json"
FLAT_EXTRA: Final = "extra_files/"

OURS: Final = "pt2kit/"
MANIFEST: Final = "pt2kit/manifest.json"
#: The weights of a program that torch's members leave out. Under `WEIGHTS`, torch would take them
#: for the pickled weights of a build.
HIDDEN_WEIGHTS: Final = "pt2kit/weights/"
#: Stock torch fails on a file under ``extra/`` that is not UTF-8.
BINARY_EXTRA: Final = "pt2kit/extra/"
PLAN: Final = "pt2kit/plan.msgpack"
#: Its name starts as that of the plan does, so an older pt2kit does not carry a stale one over.
FAST_PLAN: Final = "pt2kit/plan.msgpack.fast"
#: Where the operators that the plan needs came from, for the errors of C++.
PLAN_ORIGINS: Final = "pt2kit/plan.msgpack.origins"
#: A rewrite carries these over unread, as it does the members of other tools.
LIBRARIES: Final = "pt2kit/libraries/"
EXAMPLES: Final = "pt2kit/examples.json"
EXAMPLE_TENSORS: Final = "pt2kit/examples/"
EXAMPLE_STATE: Final = "pt2kit/examples/state.json"

NEEDS_PT2KIT: Final = "needs pt2kit: "

_OF_RANK: Final = re.compile(r"(.+)\.rank(0|[1-9][0-9]{0,8})")
_PART: Final = re.compile(r"(.+)@(0|[1-9][0-9]{0,18})\+(0|[1-9][0-9]{0,18})", re.DOTALL)


def of_rank(model: str, rank: int) -> str:
    """What one rank's program is called in an archive of all ranks."""
    return f"{model}.rank{rank}"


def split_rank(name: str) -> tuple[str, int] | None:
    """Invert `of_rank`."""
    match = _OF_RANK.fullmatch(name)
    return None if match is None else (match[1], int(match[2]))


def program(model: str) -> str:
    return f"{MODELS}{model}.json"


def whole_program(model: str) -> str:
    return f"{OURS}{MODELS}{model}.json"


def samples(model: str) -> str:
    return f"{SAMPLES}{model}.pt"


def folder(table: str) -> str:
    return WEIGHTS if table == "state" else CONSTANTS


def config(table: str, model: str) -> str:
    return f"{folder(table)}{model}_{'weights' if table == 'state' else 'constants'}_config.json"


def pickled_table(table: str, model: str) -> str:
    return f"{folder(table)}{model}.pt"


def nested(member: str, key: object) -> str:
    """The location of a storage inside a ``torch.save`` member."""
    return f"{member}#{key}"


def part(member: str, start: int, size: int) -> str:
    """The location of a storage that is a range of a member, such as a build's weight blob."""
    return f"{member}@{start}+{size}"


def split_part(location: str) -> tuple[str, int, int] | None:
    """Invert `part`."""
    match = _PART.fullmatch(location)
    return None if match is None else (match[1], int(match[2]), int(match[3]))


def check_model_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"The name of a model must be a str, not {quote(name)}")
    if not name.isprintable() or name in ("", ".", "..") or "/" in name or "\\" in name:
        raise BadNameError(
            f"{quote(name)} cannot name a model, since it becomes part of a file name.",
            "Choose one without slashes or control characters.",
        )
