"""Who registered an operator, and tracing through a kernel that is written in Python."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple

import torch

from pt2kit.compat import import_module
from pt2kit.compat.capabilities import needs_private

#: In the order in which they serve a device that has no kernel of its own.
_GENERAL_KEYS: Final = (
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutograd",
)


class Registration(NamedTuple):
    has_python_kernel: bool
    #: The source files of its schema, its kernels and its fake, in Python or in C++.
    files: list[str]


@needs_private
def has_python_schema(op: Any) -> bool:
    return op.name() in torch.library._defs


@needs_private
def registered_namespaces() -> set[str]:
    return {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}


@needs_private
def registration_of(op: Any, device_type: str) -> Registration:
    name = op.name()
    dump = torch._C._dispatch_dump(name)
    keys = re.findall(r"^(\w+)(?:\[alias\])?: ", dump, re.MULTILINE)
    own_key = torch._C._dispatch_key_for_device(device_type)
    key = next((one for one in (own_key, *_GENERAL_KEYS) if one in keys), own_key)
    stem = name.replace("::", "/")
    spellings = (key, "") if key == _GENERAL_KEYS[-1] else (key,)
    files = re.findall(r"registered at (.+?):\d+(?: ::|$)", dump, re.MULTILINE)
    if (definition := torch._library.custom_ops.OPDEFS.get(name)) is not None:
        code = getattr(definition._init_fn, "__code__", None)
        files = [code.co_filename] if code else []
    if (fake := torch._library.simple_registry.singleton.find(name).fake_impl.kernel) is not None:
        files.append(fake.source.rpartition(":")[0])
    return Registration(
        has_python_kernel=any(f"{stem}/{one}" in torch.library._impls for one in spellings),
        files=files,
    )


@needs_private
def kernel_of(op: Any, device_type: str) -> Callable[..., Any]:
    """Get what computes an operator on a device. It takes fake tensors if it is in Python."""
    key = torch._C._dispatch_key_for_device(device_type)
    kernel = torch.library.get_kernel(op, key)
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return lambda *args, **kwargs: kernel.call_boxed(keys, *args, **kwargs)


@needs_private
def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    mode: Any,
    replacements: Mapping[Any, Callable[..., Any]],
) -> torch.fx.GraphModule:
    """Trace on fake `args`, with composite operators left whole and no size taken for 2 or more."""
    make_fx = import_module("torch.fx.experimental.proxy_tensor").make_fx
    config = import_module("torch.fx.experimental._config")
    with mode, torch.no_grad(), config.patch(backed_size_oblivious=True):
        return make_fx(function, dict(replacements), pre_dispatch=True)(*args)


@needs_private
def assumptions_of(mode: Any) -> list[Any]:
    """List the conditions on sizes that tracing has taken for granted so far."""
    return [guard.expr for guard in mode.shape_env.guards]


@needs_private
def real_tensors() -> Any:
    """Return a block in which operators are neither traced nor faked."""
    return import_module("torch.utils._python_dispatch")._disable_current_modes()
