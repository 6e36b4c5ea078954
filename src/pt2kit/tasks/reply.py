"""Greedy generation on a session's cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from pt2kit.errors import InputError, Remedy, quote
from pt2kit.runtime.session import Session
from pt2kit.tasks.card import Card

_LARGER_CACHE = Remedy("Shorten the prompt, or export with a larger {context}.", context=None)


class Reply(Iterator[str]):
    """Generates the text of a reply, piece by piece, as you iterate over it."""

    tokens: list[int]
    """The tokens so far."""
    text: str
    """The text so far."""
    is_complete: bool
    """Whether the model has ended the reply itself."""

    def __init__(
        self,
        session: Session,
        card: Card,
        tokenizer: Any,
        prompt: list[int],
        max_tokens: int | None,
    ) -> None:
        from tokenizers.decoders import DecodeStream

        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise InputError(f"max_tokens must be a whole number from 1, not {quote(max_tokens)}.")
        if not prompt:
            raise InputError("The prompt has no tokens.")
        if len(prompt) >= card.max_length:
            raise InputError(
                f"The prompt has {len(prompt):,} tokens, which leaves no room for a reply in the "
                f"cache of {card.max_length:,}.",
                _LARGER_CACHE,
            )
        self.tokens = []
        self.text = ""
        self.is_complete = False
        self._session = session.new_session()
        self._card = card
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
        self._prompt = prompt
        self._max_tokens = max_tokens

    def __next__(self) -> str:
        piece = None
        while not piece and not self.is_complete and len(self.tokens) != self._max_tokens:
            token = self._next_token()
            self.tokens.append(token)
            self.is_complete = token in self._card.end_tokens
            piece = self._stream.step(self._tokenizer, token)
        # At the end, the stream may still hold the bytes of a character that is not whole.
        piece = piece or self._tokenizer.decode(self.tokens)[len(self.text) :]
        if not piece:
            raise StopIteration
        self.text += piece
        return piece

    def _next_token(self) -> int:
        seen = self._prompt + self.tokens
        if len(seen) == self._card.max_length:
            raise InputError(
                f"The reply is cut off: with the prompt of {len(self._prompt):,} tokens, it has "
                f"filled the cache of {len(seen):,}.",
                _LARGER_CACHE,
            )
        module = self._session["decode" if self.tokens else "prefill"]
        new = torch.tensor([self.tokens[-1:] or self._prompt])
        with torch.no_grad():
            logits = module(input_ids=on_device_of(module, new))[0]
        if (penalty := self._card.repetition_penalty) != 1:
            values = logits[seen]
            logits[seen] = torch.where(values < 0, values * penalty, values / penalty)
        return int(logits.argmax())


def on_device_of(module: torch.nn.Module, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(next(module.parameters(), tensor).device)
