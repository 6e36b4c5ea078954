"""The pooling and the layers that sentence-transformers' files put after an encoder."""

from __future__ import annotations

from typing import Any, Final, NoReturn

import safetensors.torch
import torch

from pt2kit.errors import UnsupportedError, quote
from pt2kit.exporting.repository import Repository

#: The modes by their older flags, in the order in which their results are joined.
_MODES: Final = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: Final = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


class Embedder(torch.nn.Module):
    """From tokens to one vector for each text. A model without those files gets their mean."""

    def __init__(self, model: Any, repository: Repository) -> None:
        super().__init__()
        self.model = model
        self.modes = ["mean"]
        self.head = torch.nn.Sequential()
        settings = repository.json("config_sentence_transformers.json")
        self.prefix = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")
        self.width = settings.get("truncate_dim")
        for entry in repository.json("modules.json"):
            kind = entry["type"].rpartition(".")[2]
            if not entry["type"].startswith("sentence_transformers."):
                _refuse(repository, entry["type"])
            elif kind == "Pooling":
                self.modes = self._modes(repository, entry["path"])
            elif kind == "Dense":
                self.head.extend(_dense(repository, entry["path"]))
            elif kind == "Normalize":
                self.head.append(_Normalize())
            elif kind != "Transformer":
                _refuse(repository, entry["type"])

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        tokens = self.model(**inputs, return_dict=True).last_hidden_state
        mask = inputs["attention_mask"].unsqueeze(-1).to(tokens.dtype)
        pooled = torch.cat([_pooled(mode, tokens, mask) for mode in self.modes], -1)
        return self.head(pooled)[:, : self.width]

    def _modes(self, repository: Repository, folder: str) -> list[str]:
        config = repository.json(f"{folder}/config.json")
        flagged = [mode for flag, mode in _MODES.items() if config.get(flag)]
        named = config.get("pooling_mode", flagged)
        modes = [named] if isinstance(named, str) else named
        has_unpooled_prefix = self.prefix and not config.get("include_prompt", True)
        if not modes or has_unpooled_prefix or not set(modes) <= set(_MODES.values()):
            _refuse(repository, config)
        return modes


class _Normalize(torch.nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(vectors, dim=-1)


def _pooled(mode: str, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mode == "max":
        return tokens.masked_fill(mask == 0, -torch.inf).amax(1)
    count = mask.sum(1, keepdim=True)
    weights = mask
    if mode in ("cls", "lasttoken", "weightedmean"):
        place = mask.cumsum(1) * mask  # From 1, on whichever side the padding is.
        chosen = place == (1 if mode == "cls" else count)
        weights = place if mode == "weightedmean" else chosen * mask
    total = weights.sum(1).clamp(min=1e-9)
    return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _dense(repository: Repository, folder: str) -> list[torch.nn.Module]:
    config = repository.json(f"{folder}/config.json")
    activation = config["activation_function"].rpartition(".")[2]
    is_on_tokens = config.get("module_input_name", "sentence_embedding") != "sentence_embedding"
    if activation not in _ACTIVATIONS or is_on_tokens or config.get("use_residual"):
        _refuse(repository, config)
    if path := repository.file(f"{folder}/model.safetensors"):
        weights = safetensors.torch.load_file(path)
    else:
        path = repository.file(f"{folder}/pytorch_model.bin") or f"{folder}/model.safetensors"
        weights = torch.load(path, map_location="cpu", weights_only=True)
    linear = torch.nn.Linear(config["in_features"], config["out_features"], config["bias"])
    linear.load_state_dict({key.removeprefix("linear."): one for key, one in weights.items()})
    return [linear, getattr(torch.nn, activation)()]


def _refuse(repository: Repository, step: object) -> NoReturn:
    raise UnsupportedError(
        f"{quote(repository.name)} has a step that pt2kit does not know: {quote(step, 300)}.",
        "Load it in a function of your own, and export that.",
    )
