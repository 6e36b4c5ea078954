"""A loaded build."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from pt2kit.errors import UnsupportedError, quote, warn
from pt2kit.runtime.aoti.constants import Constants


class CompiledModel(torch.nn.Module):
    """It has the methods of torch's ``AOTICompiledModel``, and checks what it is given."""

    runtime = "aoti"

    def __init__(
        self,
        loader: Any,
        call: Callable[[tuple[Any, ...], Mapping[str, Any]], Any],
        constants: Constants,
    ) -> None:
        super().__init__()
        #: torch's ``AOTIModelPackageLoader``, which checks nothing.
        self.loader = loader
        self._call, self._constants = call, constants

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self.require_weights()
        return self._call(args, kwargs)

    def require_weights(self) -> None:
        if self._constants.missing:
            raise UnsupportedError(
                f"The package has no values for {quote(sorted(self._constants.missing), 400)}. "
                "Pass them to load_constants first."
            )

    def get_metadata(self) -> dict[str, str]:
        return self.loader.get_metadata()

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
        warn("A copy of a compiled model shares its weights. Load the package again for a new one.")
        return CompiledModel(self.loader, self._call, self._constants)
