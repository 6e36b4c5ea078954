"""The ``examples`` argument, and its calls as stored inputs."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from msgspec.structs import replace

from pt2kit.archive.examples import (
    converted_state,
    counts_by_model,
    only_of,
    read_recordings,
    renamed,
    values_in,
)
from pt2kit.archive.paths import DEFAULT_MODEL
from pt2kit.archive.reader import Reader
from pt2kit.compat.eager import is_fake, ordinary_tensors
from pt2kit.compat.pytrees import pytree
from pt2kit.container import Buffer, File, read_all
from pt2kit.errors import InputError, Pt2Error, Remedy, quote
from pt2kit.limits import DEFAULT_LIMITS, TRUST_NOTHING, Limits, Trust
from pt2kit.objects.decode.containers import decode_tree
from pt2kit.objects.decode.values import decoder_without_data
from pt2kit.objects.devices import Placement
from pt2kit.objects.loading import Loading
from pt2kit.replay.copying import copied
from pt2kit.replay.player import Answer, Player
from pt2kit.replay.state import changes_in
from pt2kit.schema.examples import RecordedCall, Recording
from pt2kit.schema.values import tensors_in


@dataclasses.dataclass(frozen=True)
class Example:
    """Stands for one call of a model, in the argument ``examples``.

    It copies its tensors when it is made, so you can reuse a buffer. If the eager call writes to an
    input, give that call a clone. An exported program shares its buffers with the eager model, so
    get the outputs of a stateful one from a copy of it.

    Args:
        model: Which model, if the archive has several.
        outputs: What the eager model returned for this call. By default the archive's own answer is
            recorded. If the two disagree, a save raises a `MismatchError` and writes nothing, while
            `record` warns and keeps these for `check` to report.
        seed: What torch's random generators are seeded with before the call.
        args: The positional arguments.
        kwargs: The keyword arguments.
    """

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] | None = None
    _: dataclasses.KW_ONLY
    model: str | None = None
    outputs: Any = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.args, tuple):
            raise TypeError(f"args must be a tuple, not {type(self.args).__name__}")
        if not isinstance(self.kwargs, Mapping | None):
            raise TypeError(f"kwargs must be a dict, not {type(self.kwargs).__name__}")
        if type(self.seed) is not int or not 0 <= self.seed < 1 << 63:
            raise ValueError(f"seed must be from 0 to 2**63 - 1, not {quote(self.seed)}")
        kwargs = None if self.kwargs is None else dict(self.kwargs)
        copies = copied((self.args, kwargs, self.outputs))
        for name, value in zip(("args", "kwargs", "outputs"), copies, strict=True):
            object.__setattr__(self, name, value)


def of_model(example: Example, model: str | None) -> Example:
    """The same call of another model, without a further copy of its tensors."""
    object.__setattr__(other := copy.copy(example), "model", model)
    return other


ExamplesArgument: TypeAlias = (
    bool | File | Sequence[Example | tuple[Any, ...] | Mapping[str, Any]] | None
)
#: Calls that run in order from the saved state.
Script: TypeAlias = list[Example]
#: The command makes its calls only once the archive is open. It gets the model that is meant.
ExampleMaker: TypeAlias = Callable[[Loading, str | None], Script]


def is_archive(examples: object) -> bool:
    return isinstance(examples, str | os.PathLike) or hasattr(examples, "read")


def recordings_from(
    f: Any,
    models: Collection[str],
    trust: Trust = TRUST_NOTHING,
    limits: Limits = DEFAULT_LIMITS,
    *,
    is_choice: bool = False,
) -> list[Recording]:
    """Another archive's examples of these `models`, in memory. Single models match by any name.

    Examples of any other model are an error, unless `models` are the caller's own choice.
    """
    models = dict.fromkeys(models)
    with Reader(f, limits, trust) as reader:
        recordings = read_recordings(reader)
        held = reader.select(None)
        if len(held) == len(models) == 1:
            recordings = renamed(recordings, dict(zip(held, models, strict=True)))
        counts = counts_by_model(recordings)
        lost = [name for name in counts if name not in models]
        if lost and len(lost) < len(counts) and not is_choice:
            raise Pt2Error(
                f"{reader.label}: has examples of {quote(lost)}, and the models here are only "
                f"{quote(list(models))}.",
                "Give the models the names that they have there. If one is meant to be gone, take "
                "the examples from a copy without it, which pt2kit convert --model makes.",
            )
        if not (recordings := only_of(recordings, models)):
            raise Pt2Error(
                f"{reader.label}: has no recorded example of {quote(list(models))}.",
                "Record some there first.",
            )
        values = [values_in(call) for one in recordings for call in one.calls]
        for storage in {tensor.storage for tensor in tensors_in(values)}:
            if storage is not None:
                storage.data = Buffer(read_all(storage.data))
        with ordinary_tensors():  # A writer trusts its own archive, so ask for this one's now.
            decoder_without_data(Placement("cpu"), trust, limits)(values, reader.label)
    return recordings


def listed_examples(examples: object) -> Script:
    if not isinstance(examples, list | tuple):
        raise TypeError(
            f"examples must be True, an archive or a list of calls, not {type(examples).__name__}"
        )
    if not examples:
        raise ValueError("examples is empty: pass True or at least one call")
    return [_example(item, position) for position, item in enumerate(examples)]


def _example(item: object, position: int) -> Example:
    if isinstance(item, Example):
        return item
    if type(item) is tuple:
        return Example(item)
    if isinstance(item, Mapping):
        return Example((), item)
    raise TypeError(
        f"examples[{position}] must be a tuple of arguments, a dict of keywords or a "
        f"pt2kit.Example, not {type(item).__name__}. One call with one input is examples=[(x,)]"
    )


def with_models(script: Script, reader: Reader, default: str | None = None) -> Script:
    """Give each example the name of the model that it means."""
    held = reader.select(None)
    if not (default or len(held) < 2 or DEFAULT_MODEL in held or all(e.model for e in script)):
        raise Pt2Error(
            f"An example must say which of {quote(held, 400)} it calls.",
            "Give it as pt2kit.Example(args, model=...).",
        )
    known = set(held)

    def chosen(name: str | None) -> str:
        if isinstance(name, str) and name in known:
            return name
        return reader.select_one(name, "either")

    return [of_model(one, chosen(one.model or default)) for one in script]


def independent_parts(script: Script, loading: Loading) -> list[Script]:
    """The calls of models that share no state, so that each can be kept without the others."""
    loading.refuse_unsettled_state({example.model or "" for example in script})
    groups = {name: group[0] for group in loading.reader.sharing_groups() for name in group}
    parts: dict[str | None, Script] = {}
    for example in script:
        parts.setdefault(groups.get(example.model or "", example.model), []).append(example)
    return list(parts.values())


def sample_of(loading: Loading, name: str) -> Example | None:
    """A model's sample inputs as an example, or None if the archive has no values for them."""
    from pt2kit.fx.decode.sample_inputs import decode_samples

    if name not in loading.reader.program_names:
        return None
    checked = loading.program(name)
    loading.expect_devices([checked])
    decoder = loading.with_new_memory().decoder(lambda _: torch.empty(0, device="meta"))
    with ordinary_tensors():
        spec = decode_tree(checked.call.inputs, decoder, checked.model)
        found = decode_samples(checked, spec, decoder)
    if found is None:
        return None if checked.user_inputs else Example(model=name)
    args, kwargs = found
    return Example(tuple(args), kwargs, model=name) if has_data(found) else None


def has_data(inputs: Any) -> bool:
    tensors = (leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor))
    return not any(t.is_meta or is_fake(t) for t in tensors)


def no_samples(where: str, names: list[str]) -> Pt2Error:
    return Pt2Error(
        f"{where}: has no values for the sample inputs of {quote(names)}.",
        Remedy("Give the calls with {examples}.", examples=None),
    )


def stored_call(example: Example, player: Player) -> RecordedCall:
    """Make a record of an example, which refers to its memory and has no outputs yet."""
    from pt2kit.fx.encode.sample_inputs import encode_samples

    assert example.model is not None  # `with_models` has chosen it.
    checker = player.states[example.model].signature.check
    args = example.args
    try:
        leaves = checker(args, example.kwargs or {})
    except InputError as error:
        problem = f"An example does not fit {quote(example.model)}. {error.problem}"
        is_pair = len(args) == 2 and isinstance(args[0], tuple) and isinstance(args[1], dict)
        remedy = "For a pair of args and kwargs, pass pt2kit.Example(args, kwargs)."
        raise InputError(problem, remedy if is_pair else error.remedy) from None
    if not has_data(leaves):
        raise InputError(
            f"An example of {quote(example.model)} has a tensor without data.", "Pass real inputs."
        )
    with ordinary_tensors():
        inputs, _, _ = encode_samples(leaves, _encoder())
    return RecordedCall(example.model, example.seed, inputs, {})


def answered_call(call: RecordedCall, outputs: dict[str, Any], answer: Answer) -> RecordedCall:
    """Complete a record from `answer`, but with `outputs`, which may be the eager model's."""
    encoder = _encoder()
    # A record without state stands for "not known", and an empty one for "unchanged".
    changes = None if answer.state.is_hidden else changes_in(answer.state)
    return replace(
        call,
        outputs={name: encoder(value, name) for name, value in outputs.items()},
        is_random=answer.is_random,
        state=converted_state(changes, lambda value: encoder(value, "The state")),
    )


def _encoder() -> Any:
    from pt2kit.fx.encode.program import ProgramEncoder

    return ProgramEncoder().value_encoder()
