"""A language model with its cache as buffers."""

from __future__ import annotations

import copy
from typing import Any, Final

import torch
from transformers import cache_utils

from pt2kit.compat.exporting import assert_in_graph
from pt2kit.errors import UnsupportedError

_STATE: Final = ("keys", "values", "cumulative_length")


class CachedDecoder(torch.nn.Module):
    """From new tokens to the logits of the next one. The cache counts the tokens so far."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model = model
        self.context = context
        wanted = cache_utils.StaticCache(config=model.config, max_cache_len=context).layers
        plain = (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer)
        if other := [type(layer).__name__ for layer in wanted if type(layer) not in plain]:
            raise UnsupportedError(f"The model's cache has a {other[0]}, which cannot be exported.")
        # A sliding layer counts in Python, unseen by a trace. The mask alone applies its window.
        self.layers = [cache_utils.StaticLayer(max_cache_len=context) for _ in wanted]
        self._logits(torch.zeros(1, 1, dtype=torch.int64), self.layers)  # This sizes the layers.
        for number, layer in enumerate(self.layers):
            for name in _STATE:
                empty = torch.zeros_like(getattr(layer, name))
                setattr(layer, name, None)
                self.register_buffer(f"{name}_{number}", empty, persistent=False)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        # Before any write, so that the cache stays as it was.
        fits = self.cumulative_length_0 + input_ids.shape[1] <= self.context
        assert_in_graph(fits, f"These tokens would overrun the cache of {self.context}.")
        layers = [copy.copy(layer) for layer in self.layers]
        for number, layer in enumerate(layers):
            for name in _STATE:
                setattr(layer, name, getattr(self, f"{name}_{number}"))
        return self._logits(input_ids, layers)

    def _logits(self, input_ids: torch.Tensor, layers: list[Any]) -> torch.Tensor:
        cache = cache_utils.Cache(layers=layers)
        output = self.model(
            input_ids=input_ids, cache=cache, use_cache=True, logits_to_keep=1, return_dict=True
        )
        return output.logits[:, -1]
