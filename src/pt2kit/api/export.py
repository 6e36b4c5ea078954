"""From a pretrained model or a function to an archive that gives the eager model's answers."""

from __future__ import annotations

import functools
import os
import tempfile
import warnings
from collections.abc import Callable, Collection
from typing import Any

from pt2kit.api.save import package_pt2
from pt2kit.archive.destination import refuse_replacing_other
from pt2kit.container import File, atomic_output
from pt2kit.container.urls import StorageOptions, bind_urls
from pt2kit.errors import InputError, Pt2Warning, quote
from pt2kit.exporting.function import function_job
from pt2kit.exporting.sources import kind_of_source
from pt2kit.limits import Progress, check_progress_argument
from pt2kit.replay.precision import measure
from pt2kit.tasks.card import TASKS, TaskName
from pt2kit.tasks.optional import optional_module
from pt2kit.tools.precision.record import Precision
from pt2kit.tools.precision.shrinking import PrecisionReport, shrinking_for
from pt2kit.tools.rewrite.archives import convert_archive


def export(
    source: str | os.PathLike[str] | Callable[[], Any],
    f: File,
    *,
    task: TaskName | None = None,
    revision: str | None = None,
    context: int | None = None,
    precision: Precision | None = None,
    keep: Collection[str] = (),
    max_error: float | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> PrecisionReport | None:
    """Export a model, and write it to `f` if the archive gives the eager model's answers.

    A module of your own is put in eval mode, and its state is saved as it was before the calls.
    Those are given as the ``examples`` of `save` are. They run in order, a single one twice, and
    each dynamic size is also tried at 1 and 0. A module that counts its calls in a plain attribute
    is refused. If the program can have no plan for C++, a warning says why.

    A language model's programs both append to its cache, and ``reset()`` empties it. A call that
    would overrun it raises a ``RuntimeError`` and leaves it as it was. If a preprocessor does more
    than resize, crop and normalise, the archive takes only tensors, and a warning says so.

    Args:
        source: A name on the Hugging Face Hub, or a folder of such a model. Or a function that
            returns a module and a list of sample calls, or its name as ``package.module:function``.
        task: [What the model does](exporting.md#pretrained-models), if its files do not say. A
            classifier with one label and no ``problem_type`` is taken for a reranker.
        revision: A branch, tag or commit on the Hub.
        context: How many tokens the cache of a language model holds. By default 1,024, or as many
            as the model has positions for.
        trust_remote_code: Run Python code that comes with the model.
        progress: Called with the steps done and their number: loading, exporting, and writing.

    `convert` describes the other options.
    """
    check_progress_argument(progress)
    if task is not None and task not in TASKS:
        raise ValueError(f"task must be one of {', '.join(TASKS)}, not {quote(task)}")
    if context is not None and (type(context) is not int or context < 8):
        raise ValueError(f"context must be 8 or more, not {quote(context)}")
    shrinking = shrinking_for(precision, keep, max_error, measure)
    kind = kind_of_source(source)
    if kind == "function" and (task or revision or context):
        raise InputError("A function has no task, revision or context.")
    if kind == "folder" and revision:
        raise InputError("A folder has no revision.")
    (output,) = bind_urls(f, storage_options=storage_options)
    refuse_replacing_other(output)
    report = progress or (lambda *_: None)
    with atomic_output(output) as out:  # First, so that a wrong path costs no wait.
        report(0, 3)
        if kind == "function":
            job = function_job(source if callable(source) else os.fspath(source))
        else:
            optional_module("transformers.exporters", "pt2kit[export]")
            from pt2kit.exporting.pretrained import pretrained_job

            job = pretrained_job(
                str(source),
                task=task,
                revision=revision,
                context=context,
                trust_remote_code=trust_remote_code,
            )
        report(1, 3)
        programs = job.programs()
        report(2, 3)
        with warnings.catch_warnings():  # The caller did not choose the shared cache.
            warnings.filterwarnings("ignore", "The models .* share state", Pt2Warning)
            if shrinking is None:
                job.write(programs, functools.partial(package_pt2, out))
            else:
                with tempfile.TemporaryFile() as floats:
                    job.write(programs, functools.partial(package_pt2, floats))
                    floats.seek(0)
                    floats.raw.name = job.card.source  # type: ignore[attr-defined]
                    convert_archive(floats, out, shrinking=shrinking, trust=True)
    report(3, 3)
    return None if shrinking is None else shrinking.report
