"""Takes apart the weights of a tensor subclass whose graph only reads their inner tensors.

torchao's quantised weights are such. Each becomes buffers that are named ``weight.part``.
"""

from __future__ import annotations

from typing import Final

from msgspec.structs import replace

from pt2kit.checks import Checked
from pt2kit.checks.editing import GraphEditor
from pt2kit.checks.subgraphs import subgraph_call
from pt2kit.schema.arguments import items_of, names_made, pack_list, value_name
from pt2kit.schema.model import Model
from pt2kit.schema.program import (
    Argument,
    BufferInput,
    InputSpec,
    Name,
    NamedArgument,
    Node,
    TensorMeta,
)
from pt2kit.schema.values import Tensor, Value
from pt2kit.syntax.subclass_pickles import subclass_view

_ACCESS: Final = "torch.ops.export.access_subclass_inner_tensor.default"
#: By the dotted way to each inner tensor that is read: its description.
_Parts = dict[str, TensorMeta]


def on_inner_tensors(checked: Checked) -> Model:
    """Return the model, which must then be checked, or `checked.model` if nothing changes."""
    if _ACCESS not in checked.usage.targets:
        return checked.model
    editor = GraphEditor(checked)
    state = dict(checked.model.state)
    constants = dict(checked.model.constants)
    kept_whole = {*(checked.model.writes or ()), *(checked.ranks.shards if checked.ranks else ())}
    specs: list[InputSpec] = []
    old_specs = checked.model.program.graph_module.signature.input_specs
    for given, spec in zip(checked.inputs, old_specs, strict=True):
        name = given.target or ""
        table = state if name in state else constants
        is_frozen = isinstance(given.description, TensorMeta) and not (
            given.description.requires_grad or name in kept_whole
        )
        tensors = _tensors_in(table.get(name)) if is_frozen else {}
        parts = _parts_read(editor, given.name, "") if tensors else None
        if parts is None or not parts.keys() <= tensors.keys():
            specs.append(spec)
            continue
        del table[name]
        for way, arg in zip(parts, _take_apart(editor, given.name, parts), strict=True):
            table[name + way] = replace(tensors[way], is_parameter=False, requires_grad=False)
            specs.append({"buffer": BufferInput(arg["as_tensor"], name + way, table is state)})
    model = editor.finished().model
    module = model.program.graph_module
    module = replace(module, signature=replace(module.signature, input_specs=specs))
    program = replace(model.program, graph_module=module)
    return replace(model, program=program, state=state, constants=constants)


def _tensors_in(value: Value) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for key, part in view.parts.items() if (view := subclass_view(value)) else ():
        inner = {"": part} if isinstance(part, Tensor) else _tensors_in(part)
        found |= {f".{key}{way}": tensor for way, tensor in inner.items()}
    return found


def _parts_read(editor: GraphEditor, name: str, way: str) -> _Parts | None:
    """Find what is read of a value. Return None if anything uses the whole."""
    if name in map(value_name, editor.graph.outputs):
        return None
    parts: _Parts = {}
    for user in editor.users(name):
        found: list[_Parts | None] = [None]
        if user.target == _ACCESS and len(names_made(user)) == 1:
            (result,) = names_made(user)
            inner = way + _step_of(user)
            is_subclass = any(one.target == _ACCESS for one in editor.users(result))
            own = {inner: editor.graph.tensor_values[result]}
            found = [_parts_read(editor, result, inner) if is_subclass else own]
        elif inputs := _inputs_behind(editor, user, name):
            found = [_parts_read(body, input_name, way) for body, input_name in inputs]
        for one in found:
            if one is None:
                return None
            parts |= one
    return parts


def _step_of(access: Node) -> str:
    return next(f".{named.arg['as_string']}" for named in access.inputs if named.name == "attr")


def _inputs_behind(editor: GraphEditor, node: Node, name: str) -> list[tuple[GraphEditor, str]]:
    """Find what stands for a value in the subgraphs of `node`, if it is passed once, as it is."""
    call = subgraph_call(node)
    if call is None or editor.taken_by(node).count(name) != 1:
        return []
    if (arg := {"as_tensor": Name(name)}) not in call.shared:
        return []
    place = call.operands.index(arg)
    bodies = editor.subgraphs(node)
    return [(body, value_name(body.graph.inputs[place]) or "") for body in bodies]


def _take_apart(editor: GraphEditor, name: str, parts: _Parts) -> list[Argument]:
    """Put new inputs for the `parts` in the place of the input `name`, and return them."""
    args = {way: editor.new_value(name + way.replace(".", "_"), parts[way]) for way in parts}
    new = list(args.values())

    def remove_accesses(whole: str, way: str) -> None:
        for user in editor.users(whole):
            if user.target == _ACCESS:
                (result,) = names_made(user)
                if (inner := way + _step_of(user)) in args:
                    editor.replace_uses(result, args[inner]["as_tensor"].name)
                    editor.replace_result(result, args[inner]["as_tensor"].name)
                else:
                    remove_accesses(result, inner)
                editor.remove(user)

    remove_accesses(name, "")
    for user in editor.users(name):
        for body, input_name in _inputs_behind(editor, user, name):
            _take_apart(body, input_name, parts)
        editor.change(user, [one for named in user.inputs for one in _spread(named, name, new)])
    editor.graph.inputs = _replaced(editor.graph.inputs, name, new)
    return new


def _spread(named: NamedArgument, name: str, new: list[Argument]) -> list[NamedArgument]:
    if items := items_of(named.arg):
        spread = _replaced(items, name, new)
        return [named if spread == items else replace(named, arg=pack_list(spread))]
    return [replace(named, arg=arg) for arg in _replaced([named.arg], name, new)]


def _replaced(args: list[Argument], name: str, new: list[Argument]) -> list[Argument]:
    return [one for arg in args for one in (new if value_name(arg) == name else [arg])]
