"""Texts and conversations as tokens, with the tokenizers package alone."""

from __future__ import annotations

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import torch

from pt2kit.errors import InputError, Pt2Error, quote
from pt2kit.tasks.card import CHAT_TEMPLATE, TOKENIZER, Card, text_of_file, unreadable_file
from pt2kit.tasks.optional import optional_module

#: What the user says, or messages that each have a ``role`` and a ``content``.
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]
#: The attribute of an encoding for each input of a model.
FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TextEncoder:
    """An archive's tokenizer and chat template."""

    def __init__(self, files: Mapping[str, Any], card: Card) -> None:
        tokenizers = optional_module("tokenizers", "tokenizers")
        text = text_of_file(files, TOKENIZER)
        try:
            self.tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # It raises nothing narrower.
            raise unreadable_file(TOKENIZER, error) from error
        self._card = card
        self._template = text_of_file(files, CHAT_TEMPLATE) if CHAT_TEMPLATE in files else None

    def encode(self, text: str, pair: str | None = None) -> Any:
        """Encode one text or a pair, and refuse what the model would see only in part."""
        card = self._card
        second = None if pair is None else _valid(pair)
        encoding = self.tokenizer.encode(card.prefix + _valid(text), second)
        if encoding.overflowing:
            raise InputError(
                f"The text is longer than the {card.max_length:,} tokens that the model takes.",
                "Split it.",
            )
        if not encoding.ids:
            raise InputError("The text has no tokens.")
        return encoding

    def inputs(self, encoding: Any) -> dict[str, torch.Tensor]:
        return {name: torch.tensor([getattr(encoding, FIELDS[name])]) for name in self._card.inputs}

    def prompt_tokens(self, prompt: Prompt) -> list[int]:
        """Put a prompt into the chat template, if there is one, and encode it."""
        if self._template is None:
            if not isinstance(prompt, str):
                raise InputError("The model has no chat template.", "Give the prompt as one text.")
            return self.tokenizer.encode(_valid(prompt)).ids
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not messages or not all(isinstance(message, Mapping) for message in messages):
            raise InputError(
                f"The prompt is {quote(prompt, 60)}.",
                "Give a text, or a list of messages that each have a role and a content.",
            )
        text = _rendered(self._template, list(messages), self._card.special_tokens)
        return self.tokenizer.encode(_valid(text), add_special_tokens=False).ids


def _valid(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"The model takes text, not {type(text).__name__}.")
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{quote(text)} is not valid text.", "Convert it to UTF-8.")
    return text


def _rendered(template: str, messages: list[Any], special_tokens: Mapping[str, str]) -> str:
    def refuse(message: str) -> NoReturn:
        raise InputError(f"The chat template refuses these messages: {quote(message, 300)}.")

    variables = {
        **special_tokens,
        "messages": messages,
        "tools": None,
        "documents": None,
        "add_generation_prompt": True,
        "raise_exception": refuse,
        "strftime_now": lambda form: datetime.datetime.now().strftime(form),
    }
    try:
        return _compiled(template).render(variables)
    except Pt2Error:
        raise
    except Exception as error:  # A template can raise whatever its expressions do.
        raise InputError(f"The chat template failed with {quote(error, 300)}.") from error


@functools.lru_cache(4)
def _compiled(template: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # transformers has a block that only marks the assistant's words for training.
    plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template)
    return environment.from_string(plain)
