"""From a text or a picture to an exported model's answer."""

from __future__ import annotations

from statistics import fmean
from typing import Any

import torch

from pt2kit.archive.paths import DEFAULT_MODEL
from pt2kit.errors import InputError, UnsupportedError, quote
from pt2kit.runtime.session import Session
from pt2kit.tasks.card import CARD, LABELS, PREPROCESSOR, Card, json_of_file
from pt2kit.tasks.pictures import open_picture, pixels_of
from pt2kit.tasks.reply import Reply, on_device_of
from pt2kit.tasks.texts import Prompt, TextEncoder


class Pipeline:
    """Answers texts or pictures with an archive of `export`, from any number of threads.

    A text past the model's limit is an `InputError`. The name of a special token in a text becomes
    that token. Pictures are turned upright and resized with Pillow, so transformers' torchvision
    backend gives slightly other pixels. For a batch, pass what the tokenizer's ``encode_batch``
    gives to the module.

    Args:
        session: What `load_modules` gives for the archive.
    """

    def __init__(self, session: Session) -> None:
        if not isinstance(session, Session):
            raise TypeError(f"Pass what pt2kit.load_modules returns, not {quote(session, 40)}")
        files = session.extra_files
        self._session = session
        self._card = json_of_file(files, CARD, Card)
        if self._card.task is None:
            raise UnsupportedError(
                f"The archive was made from {quote(self._card.source)}, which takes only tensors."
            )
        if self.task.endswith("classification"):
            self._labels = json_of_file(files, LABELS, list[str])
        if self.task != "image-classification":
            self._encoder = TextEncoder(files, self._card)

    @property
    def task(self) -> str:
        """The task that the archive was exported for."""
        return str(self._card.task)

    def __call__(self, given: Any, pair: str | None = None) -> dict[str, Any]:
        """Answer one text, pair of texts or picture, with plain data that suits JSON.

        The dict has an ``embedding``, a reranker's ``score``, a reply's ``text`` and ``tokens``, a
        classifier's ``labels`` with the best first, or ``entities``. A label has its ``label`` and
        ``score``, and an entity also its ``start``, ``end`` and ``text``.

        Args:
            given: A text, or a picture as a path, a binary file or one of Pillow's images.
            pair: The second text for a classifier, or the document for a reranker.
        """
        if pair is not None and self.task not in ("reranking", "text-classification"):
            raise InputError(f"A model for {self.task} takes no pair of texts.")
        if self.task == "text-generation":
            reply = self.reply(given)
            return {"text": "".join(reply), "tokens": reply.tokens}
        if self.task == "image-classification":
            return self._ranked(self._scores({"pixel_values": self._pixels(given)}))
        if self.task == "reranking" and pair is None:
            raise InputError("A model for reranking takes two texts: a query and a document.")
        encoding = self._encoder.encode(given, pair)
        scores = self._scores(self._encoder.inputs(encoding))
        if self.task == "embedding":
            return {"embedding": scores.tolist()}
        if self.task == "reranking":
            return {"score": float(scores)}
        if self.task == "token-classification":
            return {"entities": self._entities(given, encoding, scores)}
        return self._ranked(scores)

    def reply(self, prompt: Prompt, max_tokens: int | None = None) -> Reply:
        """Start a greedy reply of up to `max_tokens` to `prompt`, a text or a list of messages.

        It has a cache of its own. Of the model's settings, only the end tokens and the repetition
        penalty apply. A prompt that leaves no room in the cache is an `InputError`, and so is a
        reply that fills it, after the text so far.
        """
        if self.task != "text-generation":
            raise InputError(f"A model for {self.task} generates no text.")
        tokens = self._encoder.prompt_tokens(prompt)
        return Reply(self._session, self._card, self._encoder.tokenizer, tokens, max_tokens)

    def _pixels(self, given: Any) -> torch.Tensor:
        if self._card.image is None:
            raise UnsupportedError(
                "The model's preprocessor does more than resize, crop and normalise.",
                f"Prepare the picture as {PREPROCESSOR} says, and call the model with the tensor.",
            )
        return pixels_of(open_picture(given), self._card.image)[None]

    def _scores(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        module = self._session[DEFAULT_MODEL]
        moved = {name: on_device_of(module, tensor) for name, tensor in inputs.items()}
        with torch.no_grad():
            output = module(**moved)[0].float()
        if self._card.activation == "softmax":
            return output.softmax(-1)
        return output.sigmoid() if self._card.activation == "sigmoid" else output

    def _ranked(self, scores: torch.Tensor) -> dict[str, Any]:
        pairs = zip(self._labels, scores.tolist(), strict=True)
        ranked = sorted(pairs, key=lambda pair: -pair[1])
        return {"labels": [{"label": label, "score": score} for label, score in ranked]}

    def _entities(self, text: str, encoding: Any, scores: torch.Tensor) -> list[dict[str, Any]]:
        """Join neighbouring tokens of one kind, unless a ``B-`` begins another entity."""
        best, numbers = scores.max(-1)
        tokens = zip(encoding.offsets, best.tolist(), numbers.tolist(), strict=True)
        found: list[dict[str, Any]] = []
        for ((start, end), score, number), is_added in zip(
            tokens, encoding.special_tokens_mask, strict=True
        ):
            if is_added:
                continue
            label = self._labels[number]
            kind = label[2:] if label.startswith(("B-", "I-")) else label
            if not found or found[-1]["label"] != kind or label.startswith("B-"):
                found.append({"label": kind, "score": [], "start": start})
            found[-1]["score"].append(score)
            found[-1]["end"] = end
        return [
            {**one, "score": fmean(one["score"]), "text": text[one["start"] : one["end"]]}
            for one in found
            if one["label"] != "O"
        ]
