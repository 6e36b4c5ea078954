"""Edits that an archive's author could make to the specimens."""

import copy
import functools
import json

import plain_programs as p
from safety import specimens as s

from pt2kit.archive.layouts.torch_save import write_saved
from pt2kit.container import read_all
from pt2kit.schema.tagged import to_tagged


@functools.cache
def _members(program, in_our_form):
    data = s.saved(program())
    return s.editable(s.in_our_form(data) if in_our_form else data)


class Edit:
    def __init__(self, program=s.small, *, in_our_form=False):
        self.members = copy.deepcopy(_members(program, in_our_form))
        self.whole = self.members.get(s.WHOLE)
        self.program = self.whole["program"] if in_our_form else self.members[s.PROGRAM]
        self.module = self.program["graph_module"]
        self.graph = self.module["graph"]
        self.call = self.module["module_call_graph"][0]["signature"]
        self.weights = self.members[s.WEIGHTS]["config"]

    def data(self):
        return s.sealed(self.members)

    def load(self, **options):
        return s.load(self.data(), **options)

    def add(self, target, /, *args, **named):
        """Append a node with no result. `target` is below ``torch.ops`` unless it has a root."""
        node = p.node(target, *args, **named)
        if target.startswith(("torch.", "builtins.", "os.", "_operator.", "math.", "#")):
            node["target"] = target
        self.graph["nodes"].append(node)
        return self

    def inline(self, value):
        """Pass a value to a function, so that FX prints it in the source."""
        return self.add("_operator.not_", {"as_value": to_tagged(value)})

    def size(self, text, hint=None):
        """Describe the program's result as having this size."""
        meta = self.graph["tensor_values"][self.graph["outputs"][-1]["as_tensor"]["name"]]
        meta["sizes"][0] = {"as_expr": {"expr_str": text, "hint": hint and {"as_int": hint}}}
        return self

    def samples(self, value):
        self.members[s.SAMPLES] = saved_value(value)
        return self

    def input_tree(self, tree):
        """Put the one input inside `tree`. A guard makes torch look at how it is reached."""
        self.call["in_spec"] = p.spec(p.call_tree(tree))
        self.members[s.SAMPLES] = b""
        self.program["guards_code"] = ["1 == 1"]
        return self


def our_branch(type_name, context, *children):
    return {**p.branch(type_name, *children), "pt2kit": to_tagged(context)}


def stock_branch(type_name, context, *children):
    return p.branch(type_name, *children, context=json.dumps(context))


def saved_value(value):
    return read_all(write_saved(value, 2)[0])
