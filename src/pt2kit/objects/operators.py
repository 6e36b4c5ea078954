"""Operators by name, and their arguments by schema."""

from __future__ import annotations

import keyword
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from pt2kit.checks.allowed_operators import (
    SAFE_BUILTINS,
    SAFE_HIGHER_ORDER,
    split_operator,
    trust_name,
)
from pt2kit.compat import import_module
from pt2kit.compat.dispatcher import (
    HigherOrderOperator,
    OpOverload,
    find_higher_order,
    find_overload,
    is_in_dispatcher,
    operator_schema_of,
    register_lazy_operators,
    torch_extension_handlers,
)
from pt2kit.errors import NotRegisteredError, Remedy, UnsupportedError, quote
from pt2kit.limits import TRUST_ALL, Trust
from pt2kit.locks import ForkSafeLock
from pt2kit.schema.arguments import HIGHER_ORDER
from pt2kit.schema.origins import OperatorOrigin
from pt2kit.schema.program import KEYWORD, POSITIONAL


class ExtensionHandler(Protocol):
    """Names the operators of another library's type. torch's ``ExtensionHandler`` fits."""

    def namespace(self) -> str: ...
    def to_op_name(self, op: Any) -> str: ...
    def from_op_name(self, name: str) -> Any: ...
    def op_schema(self, op: Any) -> torch.FunctionSchema: ...


_HANDLERS: dict[type, ExtensionHandler] = {}
_HANDLERS_LOCK = ForkSafeLock()


def register_extension(op_type: type, handler: ExtensionHandler) -> None:
    """Save nodes whose target is an `op_type` as ``#namespace:name``, and load them back.

    `handler` has the methods ``namespace()``, ``to_op_name(op)``, ``from_op_name(name)`` and
    ``op_schema(op)``. Register it before saving and before loading. Handlers that are registered
    with torch work too.
    """
    methods = ("namespace", "to_op_name", "from_op_name", "op_schema")
    if not isinstance(op_type, type) or not all(hasattr(handler, name) for name in methods):
        raise TypeError(
            f"register_extension takes a class, and a handler with {', '.join(methods)}"
        )
    namespace = handler.namespace()
    if not namespace or ":" in namespace:
        raise ValueError(f"{quote(namespace)} cannot be a namespace: it is empty or has a colon")
    with _HANDLERS_LOCK():
        for known, other in _HANDLERS.items():
            if (known is op_type) != (other.namespace() == namespace):
                raise ValueError(f"{known} is already registered as {other.namespace()!r}")
        _HANDLERS[op_type] = handler


def _handlers() -> dict[type, ExtensionHandler]:
    return {**torch_extension_handlers(), **_HANDLERS}


def _handler_for(target: Any) -> ExtensionHandler | None:
    handlers = _handlers()
    return next((handlers[cls] for cls in type(target).__mro__ if cls in handlers), None)


def operator_name(target: Any) -> str:
    if (handler := _handler_for(target)) is not None:
        return f"#{handler.namespace()}:{handler.to_op_name(target)}"
    if isinstance(target, OpOverload):
        return f"torch.ops.{target}"
    if isinstance(target, HigherOrderOperator):
        return HIGHER_ORDER + target.name()
    module = (getattr(target, "__module__", None) or "").replace("torch._ops", "torch.ops")
    return f"{module}.{getattr(target, '__name__', type(target).__name__)}"


def operator_schema(target: Any) -> Any:
    """None for a higher-order operator or a plain function."""
    if (handler := _handler_for(target)) is not None:
        return handler.op_schema(target)
    return operator_schema_of(target) if isinstance(target, OpOverload) else None


def find_operator(name: str, trust: Trust, where: str, origin: OperatorOrigin | None = None) -> Any:
    """The operator for a name that has passed the checks."""
    if name.startswith("#"):
        found = _find_extension(name, where)
    elif (parts := split_operator(name)) is None:
        found = _find_function(name)
    elif parts[2] is None:
        found = find_higher_order(parts[1])
    else:
        found = find_overload(*parts)  # type: ignore[arg-type]
        if found is None:
            register_lazy_operators(parts[0])
            found = find_overload(*parts)  # type: ignore[arg-type]
    if found is None:
        is_torch = not name.startswith("torch.ops.") or name.split(".")[2] in (
            "aten",
            "higher_order",
        )
        overload = (split_operator(name) or ("", "", None))[2] or "default"
        shown = trust_name(name) + ("" if overload == "default" else f".{overload}")
        raise NotRegisteredError(
            f"{where}: the operator {quote(shown)} is not registered in torch {torch.__version__}."
            + (f" It is from {origin}." if origin else ""),
            "Load the file with the torch that wrote it, or a newer one."
            if is_torch
            else _how_to_register(origin, trust),
        )
    if reason := reason_for_trust(name, found):
        trust.require(trust_name(name), reason, where)
    return found


def _how_to_register(origin: OperatorOrigin | None, trust: Trust) -> Remedy:
    if origin and any("/" not in name for name in origin.libraries):  # It is in no package.
        return Remedy("Give that to torch.ops.load_library first, or save with libraries=True.")
    if origin and origin.module and trust.allows(origin.module):
        return Remedy("Install that, and see that {} can be imported.", quote(origin.module))
    if origin and origin.module:
        template = "Install that. Then import {} first or, if you trust this file, pass {trust}."
        return Remedy(template, quote(origin.module), trust={origin.module})
    return Remedy("Import the package that defines it, or call torch.ops.load_library, first.")


def is_registered(name: str) -> bool:
    try:
        find_operator(name, TRUST_ALL, "")
    except NotRegisteredError:
        return False
    return True


def reason_for_trust(name: str, operator: Any) -> str | None:
    """Why an operator needs trust, where only torch can tell that it does."""
    if (parts := split_operator(name)) is None:
        return None
    if parts[2] is None:
        is_torch = type(operator).__module__.startswith("torch.")
        is_unknown = is_torch and name not in SAFE_HIGHER_ORDER
        return "is not known to run only its own subgraphs" if is_unknown else None
    is_builtin = parts[0] in ("aten", "prim") and not is_in_dispatcher(operator)
    is_unknown = is_builtin and trust_name(name) not in SAFE_BUILTINS
    return "is a TorchScript builtin, not an operator" if is_unknown else None


def _find_extension(name: str, where: str) -> Any:
    namespace, _, op_name = name[1:].partition(":")
    for handler in reversed(_handlers().values()):
        if handler.namespace() == namespace:
            try:
                return handler.from_op_name(op_name)
            except Exception as error:
                raise NotRegisteredError(
                    f"{where}: the extension {quote(namespace)} has no operator {quote(op_name)} "
                    f"({error!r}).",
                    "Import the package that defines it first.",
                ) from error
    raise NotRegisteredError(
        f"{where}: no extension is registered for {quote(name)}.",
        "Import the package that defines it, or call pt2kit.register_extension, first.",
    )


def _find_function(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(import_module(module), attribute, None)  # A name from our own tables.
    except ImportError:
        return None


class Binding(NamedTuple):
    """How a node's inputs become a call. Numbers are positions among the inputs."""

    #: An input, or a one-item tuple of the default that fills a gap.
    positional: list[int | tuple[Any]]
    keywords: list[tuple[str, int]]
    #: Whether the inputs are simply the positional arguments.
    is_direct: bool


def bind(
    schema: Any, given: Sequence[tuple[str, int | None]], is_function: bool, where: str
) -> Binding:
    """`given` has the name and kind of each input."""
    positional: list[int | tuple[Any]]
    if schema is None:
        by_keyword = [
            bool(name) and (kind == KEYWORD or not (kind or is_function)) for name, kind in given
        ]
        positional = [i for i, is_keyword in enumerate(by_keyword) if not is_keyword]
        keywords = [(given[i][0], i) for i, is_keyword in enumerate(by_keyword) if is_keyword]
    else:
        positional, keywords = _bind_to_schema(schema, given, where)
    return Binding(positional, keywords, positional == list(range(len(given))))


def _bind_to_schema(
    schema: Any, given: Sequence[tuple[str, int | None]], where: str
) -> tuple[list[int | tuple[Any]], list[tuple[str, int]]]:
    places = {name: index for index, (name, _) in enumerate(given)}
    parameters = schema.arguments
    unknown = places.keys() - {parameter.name for parameter in parameters}
    missing = [p.name for p in parameters if p.name not in places and not p.has_default_value()]
    if unknown or missing or len(places) != len(given):
        raise UnsupportedError(
            f"{where}: its arguments {quote([name for name, _ in given], 300)} do not fit "
            f"{schema} in torch {torch.__version__}.",
            "Load the file with the versions of torch and of the operator's package that wrote "
            "it, or newer ones.",
        )
    count = 0
    for index, parameter in enumerate(parameters):
        if parameter.name in places and not parameter.kwarg_only:
            kind = given[places[parameter.name]][1]
            is_required = not kind and not parameter.has_default_value()
            if kind == POSITIONAL or is_required or keyword.iskeyword(parameter.name):
                count = index + 1
    positional = [
        places.pop(p.name) if p.name in places else (p.default_value,) for p in parameters[:count]
    ]
    if clash := [name for name in places if keyword.iskeyword(name)]:
        raise UnsupportedError(
            f"{where}: its keyword-only argument {clash[0]!r} is a Python keyword, which "
            "generated code cannot pass.",
            "Rename it in the operator's schema.",
        )
    return positional, list(places.items())
