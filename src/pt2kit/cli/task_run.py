"""``pt2kit run`` with ``--text`` or ``--image``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import click

from pt2kit.cli import options
from pt2kit.cli.terminal import Styled, say, say_json, say_pieces, say_table
from pt2kit.errors import Remedy, warn
from pt2kit.tasks.pipeline import Pipeline

_DEFAULT_TOKENS: Final = 256
_SHOWN_LABELS: Final = 5


def answer(
    pipeline: Pipeline,
    texts: Sequence[str],
    pair: str | None,
    images: Sequence[str],
    max_tokens: int | None,
    as_json: bool,
) -> None:
    """Print the answer to each text or picture. A reranker's first text is its query."""
    task = pipeline.task
    takes_pictures = task == "image-classification"
    if texts if takes_pictures else images:
        flag = "--image" if takes_pictures else "--text"
        raise click.UsageError(f"The model is for {task}, and takes {flag}.")
    if max_tokens is not None and task != "text-generation":
        raise click.UsageError(f"The model is for {task}, and takes no --max-tokens.")
    calls: list[tuple[Any, str | None]] = [(text, pair) for text in texts]
    calls += [(options.source(path), pair) for path in images]
    if task == "reranking" and pair is None and texts[1:]:
        calls = [(texts[0], document) for document in texts[1:]]
    results = []
    for given, second in calls:
        if task == "text-generation" and second is None:
            results.append(_reply(pipeline, given, max_tokens, as_json))
            continue
        results.append(pipeline(given, second))
        if not as_json:
            _show(results[-1], second)
    if as_json:
        say_json({"task": task, "results": results})


def _reply(pipeline: Pipeline, text: str, max_tokens: int | None, as_json: bool) -> dict[str, Any]:
    reply = pipeline.reply(text, max_tokens or _DEFAULT_TOKENS)
    if as_json:
        list(reply)
    else:
        say_pieces(reply)
    if max_tokens is None and not reply.is_complete:
        remedy = Remedy("For more, pass {max_tokens}.", max_tokens=None)
        warn(f"The reply was stopped after {_DEFAULT_TOKENS} tokens.", remedy)
    return {"text": reply.text, "tokens": reply.tokens, "is_complete": reply.is_complete}


def _show(result: dict[str, Any], second: str | None) -> None:
    if "embedding" in result:
        say(" ".join(f"{value:.7g}" for value in result["embedding"]))
    elif "score" in result:
        say(f"{result['score']:.4f}  {second}")
    else:
        rows = result["entities"] if "entities" in result else result["labels"][:_SHOWN_LABELS]
        say_table(
            [f"{row['score']:.4f}", Styled(row["label"], "bold"), row.get("text", "")]
            for row in rows
        )
