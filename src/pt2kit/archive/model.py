"""One program with all that it needs, whichever layout it came from or goes to."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from pt2kit.schema.manifest import TABLES, Table
from pt2kit.schema.program import DTypeCode, Program
from pt2kit.schema.unions import arm
from pt2kit.schema.values import Value


class Model(msgspec.Struct):
    name: str
    program: Program
    state: dict[str, Value] = {}
    constants: dict[str, Value] = {}
    #: What nodes take inline, and attributes of the graph that are not subgraphs.
    objects: dict[str, Value] = {}
    #: ``(args, kwargs)``, or None.
    samples: Value = None
    #: Critical features that the program alone does not show.
    needs: list[str] = []
    #: Where its graph lies, for messages.
    where: str = ""

    def table(self, table: Table) -> dict[str, Value]:
        return getattr(self, table)

    def entries(self) -> Iterator[tuple[Table, str, Value]]:
        for table in TABLES:
            for name, value in self.table(table).items():
                yield table, name, value

    def module_paths(self) -> set[str]:
        """The modules that the program lists, and the owners of its weights."""
        paths = {entry.fqn for entry in self.program.graph_module.module_call_graph}
        for name in (*self.state, *self.constants):
            while "." in name and (name := name.rpartition(".")[0]) not in paths:
                paths.add(name)
        return paths

    def lifted(self) -> dict[str, Value]:
        """The value behind each graph input that is not the caller's, by the input's name."""
        found = {}
        for spec in self.program.graph_module.signature.input_specs:
            kind, body = arm(spec)
            if (target := lifted_target(kind, body)) is not None:
                found[body.arg.name] = self.state.get(target, self.constants.get(target))
        return found


def lifted_target(kind: str, body: object) -> str | None:
    """The weight or constant that an input spec of this arm names, if it names one."""
    return getattr(body, f"{kind}_name", None)


class Usage(msgspec.Struct):
    """What a program's graphs use. `checks` collects it; a writer compares it with its target."""

    #: Each to the first node or value that uses it.
    arms: dict[str, str] = {}
    targets: dict[str, str] = {}
    dtypes: dict[DTypeCode, str] = {}
    functions: dict[str, str] = {}  #: Size functions in the shapes of tensors.
    classes: dict[str, str] = {}  #: Those that the loading process must have.
    layouts: set[int] = set()
    #: Container types whose tree spec is in our form.
    our_trees: set[str] = set()
