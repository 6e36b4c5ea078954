"""Every call selects a model by one rule, and gets it checked."""

import io
from pathlib import Path

import pytest
import torch
from cli.shell import command, error_of
from support import export, members, rezipped, saved

import pt2kit

FROZEN = Path(__file__).parents[1] / "frozen" / "archives"


def archive(*names):
    """Each program returns as many elements as its name has letters."""
    programs = {n: export(lambda m, x, n=n: x.repeat(len(n)), torch.ones(1)) for n in names}
    return saved(programs)


def by_fingerprint(data, model):
    found = pt2kit.fingerprint(io.BytesIO(data), model=model)
    with pt2kit.open(io.BytesIO(data)) as opened:
        return next(len(n) for n in opened.models if opened.program(n).fingerprint == found)


def by_open(data, model):
    with pt2kit.open(io.BytesIO(data)) as opened:
        return len(opened.program(model).name)


CALLS = {
    "load": lambda d, model: len(pt2kit.load(io.BytesIO(d), model=model).module()(torch.ones(1))),
    "load_module": lambda d, model: len(
        pt2kit.load_module(io.BytesIO(d), model=model)(torch.ones(1))
    ),
    "fingerprint": by_fingerprint,
    "open": by_open,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_it_is_the_named_one_or_the_only_one_or_model(call):
    assert call(archive("a", "bb"), "bb") == 2
    assert call(archive("ccc"), None) == 3
    assert call(archive("a", "model"), None) == 5
    with pytest.raises(pt2kit.Pt2Error, match=r"several programs. Pass model= .*\['a', 'bb'\]"):
        call(archive("a", "bb"), None)
    with pytest.raises(pt2kit.Pt2Error, match=r"no program 'model'. Pass model= .*\['a'\]"):
        call(archive("a"), "model")


def test_the_command_selects_alike():
    assert "[5]" in command("run", "-", stdin=archive("a", "model")).out
    assert "several programs" in error_of("run", "-", stdin=archive("a", "bb"))


READERS = {
    "convert": lambda f: pt2kit.convert(f, io.BytesIO()),
    "builds": lambda f: pt2kit.open(f).builds,
    "export_weights": lambda f: pt2kit.export_weights(f, io.BytesIO()),
    "aoti_load_package": pt2kit.aoti_load_package,
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_verify_finds_a_damaged_build_in_the_words_of_every_other_reader(read):
    files = members((FROZEN / "build_with_program.pt2").read_bytes())
    assert pt2kit.verify(rezipped(files)).ok
    (library,) = [name for name in files if name.endswith(".so")]
    files[library] += b"\0"
    with pytest.raises(pt2kit.errors.CorruptArchiveError) as caught:
        read(rezipped(files))
    (finding,) = pt2kit.verify(rezipped(files)).findings
    assert finding.kind == "damaged" and str(caught.value).endswith(finding.message)
