"""``pt2kit run``."""

from __future__ import annotations

from typing import Any

import click

from pt2kit.cli import options, running
from pt2kit.cli.profile import page_of, say_profile
from pt2kit.cli.terminal import Styled, progress_bar, say, say_json
from pt2kit.limits import Limits


@click.command()
@click.argument("file", type=options.PATH)
@running.inputs
@click.option(
    "--text",
    "texts",
    multiple=True,
    help="A text, for an archive of pt2kit export. May be repeated. A reranker takes the first as "
    "the query and the others as documents.",
)
@click.option("--pair", help="A second text to classify with each --text.")
@click.option(
    "--image",
    "images",
    metavar="FILE",
    type=options.PATH,
    multiple=True,
    help="A picture, for an archive of pt2kit export. May be repeated.",
)
@click.option(
    "--max-tokens", type=click.IntRange(1), metavar="N", help="The longest reply. By default 256."
)
@options.output(
    "Save the outputs as .safetensors, .npz or, if there is just one, .npy. With --profile, "
    "an .html file gets the graph page, coloured by time."
)
@running.runtime
@running.device
@running.ignore_machine
@click.option(
    "--seed", type=click.IntRange(0, 2**63 - 1), metavar="N", help="Seed torch's random numbers."
)
@click.option(
    "--profile", is_flag=True, help="List the time by module and by operator, and what was fused."
)
@running.imports
@options.model
@options.pin
@options.trust
@options.as_json
@options.limits
def run(
    file: str,
    inputs: tuple[str, ...],
    texts: tuple[str, ...],
    pair: str | None,
    images: tuple[str, ...],
    max_tokens: int | None,
    output: str | None,
    imports: tuple[str, ...],
    profile: bool,
    as_json: bool,
    limits: Limits,
    **settings: Any,
) -> None:
    """Run a program on its sample inputs, or on your tensors, texts or pictures.

    Each -i goes by position, or under the name that inspect shows, which an input that was exported
    by keyword or in a dict needs. If you give one input, give them all, since samples are never
    mixed with your values. Running a model is not sandboxed.
    """
    if texts or images:
        model = settings.pop("model")
        seed = settings.pop("seed")
        if inputs or output or profile or model is not None or seed is not None:
            raise click.UsageError(
                "--text and --image take no --input, --output, --model, --seed or --profile."
            )
        settings = options.with_signature(settings)
        with running.torch_with(imports):
            from pt2kit.api.load_module import load_modules
            from pt2kit.cli.task_run import answer
            from pt2kit.tasks.pipeline import Pipeline

            with progress_bar("Loading") as progress:
                f = options.source(file)
                session = load_modules(f, limits=limits, progress=progress, **settings)
            answer(Pipeline(session), texts, pair, images, max_tokens, as_json)
        return
    if pair is not None or max_tokens is not None:
        raise click.UsageError("--pair and --max-tokens need --text.")
    if (as_json or profile) and output == options.STANDARD:
        flag = "--json" if as_json else "--profile"
        raise click.UsageError(f"{flag} and the outputs cannot both go to standard output.")
    is_page = profile and (output or "").lower().endswith((".html", ".htm"))
    endings = ".safetensors", ".npz", ".npy"
    if output not in (None, options.STANDARD) and not (is_page or output.endswith(endings)):
        raise click.UsageError(
            f"{output!r} must end in .safetensors, .npz or .npy, or with --profile in .html."
        )
    target = None if output is None else options.destination(output)
    settings = options.with_signature(settings)
    profiles: list[Any] = []
    pages: list[str] = []

    def keep(found: Any, *origin: Any) -> None:
        profiles.append(found)
        if is_page:
            pages.append(page_of(found, *origin))

    settings["on_profile"] = keep if profile else None
    with running.torch_with(imports):
        from pt2kit.cli import one_call, tensor_files
        from pt2kit.container import atomic_output
        from pt2kit.container.identity import refuse_overwriting

        given = running.read_inputs(inputs, target, limits)
        f = options.source(file)
        if target is not None:
            refuse_overwriting(target, f)
            if is_page:
                from pt2kit.tools.draw.render import refuse_replacing_with_picture

                refuse_replacing_with_picture(target)
        with progress_bar("Loading") as progress:
            outputs = one_call.run_once(f, given, limits=limits, progress=progress, **settings)
    if target is not None and is_page:
        with atomic_output(target) as out:
            out.write(pages[0].encode())
    elif target is not None:
        tensor_files.write_outputs(target, outputs)
    described = [
        one_call.describe(name, value, as_json and target is None)
        for name, value in outputs.items()
    ]
    if as_json:
        say_json({"outputs": described} | ({"profile": profiles[0]} if profile else {}))
    elif output != options.STANDARD:
        for entry, value in zip(described, outputs.values(), strict=True):
            say(Styled(entry["name"], "bold"), "  ", Styled(entry["type"], "cyan"))
            if target is None and not profile:
                for line in one_call.preview(value):
                    say(line)
        for one in profiles:
            say_profile(one)
