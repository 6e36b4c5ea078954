"""A loaded build and its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

from pt2kit.archive.builds.build import Build
from pt2kit.archive.builds.generated_cpp import CompiledWeight
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.compat.inductor import LoadedCode
from pt2kit.errors import InputError, UnsupportedError, quote, warn
from pt2kit.objects.devices import CPU, torch_dtype
from pt2kit.runtime.aoti.tensor_layout import has_strides, is_ordinary, restrided, same_bits
from pt2kit.schema.values import overlaps


class CompiledModel(torch.nn.Module):
    """A loaded build, with the methods of torch's ``AOTICompiledModel``. It checks its inputs."""

    runtime = "aoti"

    def __init__(
        self,
        code: LoadedCode,
        call: Callable[[tuple[Any, ...], Mapping[str, Any]], Any],
        constants: CompiledWeights,
    ) -> None:
        super().__init__()
        #: torch's ``AOTIModelPackageLoader``, which checks nothing.
        self.loader = code.loader
        self._code, self._call, self._constants = code, call, constants

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self.require_weights()
        return self._call(args, kwargs)

    def require_weights(self) -> None:
        if self._constants.missing:
            raise UnsupportedError(
                f"The package has no values for {quote(sorted(self._constants.missing), 400)}.",
                "Pass them to load_constants first.",
            )

    def get_metadata(self) -> dict[str, str]:
        return self._code.metadata()

    def get_constant_fqns(self) -> list[str]:
        return self._constants.fqns

    def load_constants(
        self,
        constants_map: Mapping[str, torch.Tensor],
        *,
        check_full_update: bool,
        user_managed: bool = False,
        allow_h2d_copy: bool = False,
    ) -> None:
        """Replace weights by name: all that are given or, if one does not fit, none.

        Args:
            constants_map: Such as the model's ``state_dict()``.
            check_full_update: Refuse a map that leaves out a weight.
            user_managed: Use the tensors themselves, so that later writes to them take effect.
            allow_h2d_copy: Take CPU tensors for a model on another device.
        """
        if user_managed and allow_h2d_copy:
            raise ValueError("allow_h2d_copy makes a copy, which user_managed forbids")
        self._constants.load(constants_map, check_full_update, user_managed, allow_h2d_copy)

    def __deepcopy__(self, memo: Any) -> CompiledModel:
        warn(
            "A copy of a compiled model shares its weights.",
            "Load the package again for a new one.",
        )
        return CompiledModel(self._code, self._call, self._constants)


_AGAIN = "Compile the model with pt2kit.aoti_compile_and_package, which leaves every weight out."


class CompiledWeights:
    """The weights of a loaded build. torch would take any tensor for one, so these are checked.

    The code only ever gets tensors that are held here. torch's own copying of a weight goes by
    the size of its storage, and so can write past the room for it.
    """

    def __init__(self, code: LoadedCode, build: Build, device: torch.device) -> None:
        self._code, self._interface, self._device = code, build.interface, device
        self._expected: dict[str, CompiledWeight | None] = dict.fromkeys(code.weight_names())
        if build.code is not None:
            self._expected = {constant.fqn: constant for constant in build.code.constants}
        for fqn, weight in build.weights.items():
            if self._expected.get(fqn, False) is None:
                layout = weight.dtype, weight.sizes, weight.strides, weight.offset
                self._expected[fqn] = CompiledWeight(
                    fqn, *layout, 0, weight.device.type, True, False
                )
        is_inside = build.code.has_weights if build.code else not build.weights
        #: The code would crash without these.
        self.missing = set() if is_inside or build.has_opaque_blob else set(self._expected)
        self._held: dict[str, torch.Tensor] = {}

    @property
    def fqns(self) -> list[str]:
        return list(self._expected)

    def load(
        self, given: Mapping[str, torch.Tensor], is_full: bool, in_place: bool, may_move: bool
    ) -> None:
        """Nothing is replaced unless all of `given` fits."""
        tensors = self._by_fqn(given)
        if is_full:
            self._check_full(tensors)
        with ordinary_tensors():
            ready = {fqn: self._ready(fqn, t, in_place, may_move) for fqn, t in tensors.items()}
        if ready:
            self._code.use_weights(ready)
        self._held.update(ready)
        self.missing -= ready.keys()

    def _by_fqn(self, given: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if not isinstance(given, Mapping):
            raise TypeError(f"constants_map must be a dict of tensors, not {quote(given)}")
        known, tensors = self._interface, dict[str, torch.Tensor]()
        for name, tensor in given.items():
            if not isinstance(tensor, torch.Tensor) or not is_ordinary(tensor):
                _refuse_weight(name, f"must be a plain dense tensor, not a {type(tensor).__name__}")
            if known and name in known.unused:
                continue
            fqn = known.aliases.get(name, name) if known else name
            if fqn not in self._expected:
                self._refuse_name(name)
            first = tensors.setdefault(fqn, tensor)
            is_alike = (first.dtype, first.shape) == (tensor.dtype, tensor.shape)
            if first is not tensor and not (is_alike and same_bits(first, tensor)):
                _refuse_weight(name, "is tied to another weight, which was given other values")
        return tensors

    def _refuse_name(self, name: str) -> NoReturn:
        if self._interface and name in self._interface.inside:
            raise UnsupportedError(
                f"The weight {quote(name)} is inside the compiled code, where it cannot be "
                "replaced.",
                _AGAIN,
            )
        hint = "" if self._interface else " If it is small, it may be inside the code."
        raise InputError(
            f"The compiled code has no weight {quote(name)}. It has {quote(self.fqns, 400)}.{hint}",
            _AGAIN if hint else "",
        )

    def _check_full(self, tensors: Mapping[str, torch.Tensor]) -> None:
        absent = {fqn: c for fqn, c in self._expected.items() if fqn not in tensors}
        if self._interface:
            for name in self._interface.inside:
                self._refuse_name(name)
            optional = set(self._interface.optional)
        else:
            optional = {fqn for fqn, c in absent.items() if c is None or not c.is_parameter}
        if required := [fqn for fqn in absent if fqn not in optional or fqn in self.missing]:
            raise InputError(
                f"The weights {quote(required, 400)} were not given.",
                "Add them, or pass check_full_update=False to replace only some.",
            )
        buffers = [fqn for fqn, c in absent.items() if c is None or c.is_buffer]
        if buffers and not self._interface:  # They may be the ones that no state_dict() has.
            warn(f"The weights {quote(buffers, 400)} were not given, and keep their values.")

    def _ready(
        self, fqn: str, tensor: torch.Tensor, in_place: bool, may_move: bool
    ) -> torch.Tensor:
        expected = self._expected[fqn]
        if expected is None or expected.dtype is None:
            raise UnsupportedError(
                f"The layout in which the compiled code takes {quote(fqn)} is not known, so it "
                f"cannot be replaced.",
                _AGAIN,
            )
        dtype, strides = torch_dtype(expected.dtype), expected.strides
        device = CPU if expected.device == "cpu" else self._device
        if (tensor.dtype, tuple(tensor.shape)) != (dtype, expected.sizes):
            found = f"{tensor.dtype} {list(tensor.shape)}"
            _refuse_weight(fqn, f"must be {dtype} {list(expected.sizes)}, not {found}")
        if tensor.device != device and not (may_move and tensor.is_cpu):
            _refuse_weight(fqn, f"must be on {device}, not on {tensor.device}")
        if (in_place or overlaps(expected.sizes, strides)) and not has_strides(tensor, strides):
            _refuse_weight(
                fqn, f"must have the strides {list(strides)}, not {list(tensor.stride())}"
            )
        return tensor.detach() if in_place else restrided(tensor, strides, device)


def _refuse_weight(name: str, problem: str) -> NoReturn:
    raise InputError(f"The weight {quote(name)} {problem}. No weight was replaced.")
