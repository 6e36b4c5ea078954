"""Damage to any layout gives an error that names the member, never another program."""

import collections
import copy
import io
import random
import re
import warnings
import zipfile

import pytest
import torch
from container.zips import flipped, opened, ours, theirs
from safety import specimens as s
from safety.editing import Edit, saved_value
from safety.isolation import in_child

import pt2kit
from pt2kit.archive.reader import Reader
from pt2kit.container import Buffer
from pt2kit.errors import CorruptArchiveError, UnsupportedError

_BATCH = 250
#: No loader looks at these.
_UNREAD = ("version", "archive/.data/version")


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("layout", s.LAYOUTS)
def test_a_change_to_any_member_is_named(layout, mmap, tmp_path):
    data, path = s.archive(layout), tmp_path / "model.pt2"
    with opened(data) as container:
        spans = {name: (m.start(), m.size) for name, m in container.members.items()}
    for name, (start, size) in spans.items():
        for offset in (start, start + size // 2, start + size - 1):
            path.write_bytes(flipped(data, offset))
            assert any(name in found.message for found in pt2kit.verify(path).findings)
            if name not in _UNREAD:
                with pytest.raises(CorruptArchiveError, match=re.escape(name)):
                    pt2kit.load(path, mmap=mmap, extra_files={})


@pytest.mark.parametrize("loader", s.LOADERS)
@pytest.mark.parametrize("layout", s.LAYOUTS)
def test_every_loader_checks_weights_that_are_too_big_to_read_at_once(layout, loader):
    data = s.saved(s.small(width=100_000), target=s.LAYOUTS[layout])
    weight = s.small(width=100_000).state_dict["weight"].detach().numpy().tobytes()
    with pytest.raises(CorruptArchiveError, match=r"(weights/|state_dict).*CRC"):
        s.LOADERS[loader](io.BytesIO(flipped(data, data.index(weight) + len(weight) - 1)))


def test_a_flip_cannot_turn_a_member_into_litter():
    data = s.archive("raw")
    with pytest.raises(CorruptArchiveError, match=r"\._note"):
        s.load(flipped(data, data.rindex(b"n_note"), 6), extra_files={})


def _with_weight(layout, size):
    """The archive with the payload of `weight` cut to `size` bytes, and sound CRCs."""
    files = s.unzipped(s.archive(layout))
    if layout == "raw":
        name = "archive/data/weights/weight_0"
        return ours({**files, name: files[name][:size]})
    (name,) = (name for name in files if name.endswith(("weights/model.pt", "state_dict.pt")))
    with Reader(io.BytesIO(s.archive(layout))) as reader:
        state = reader.program("model").model.state
        state["weight"].storage.data = Buffer(bytes(size))
        return ours({**files, name: saved_value(state)})


@pytest.mark.parametrize("loader", s.LOADERS)
@pytest.mark.parametrize("layout", s.LAYOUTS)
@pytest.mark.parametrize("size", [4, 63])
def test_a_short_payload_is_an_error(layout, loader, size):
    with pytest.raises(CorruptArchiveError, match=f"'weight'.* 64 bytes.* has {size}"):
        s.LOADERS[loader](io.BytesIO(_with_weight(layout, size)))


@pytest.mark.parametrize("loader", ["load", "load_pt2", "load_module"])
@pytest.mark.parametrize("layout", s.LAYOUTS)
def test_an_empty_payload_is_never_zeros(layout, loader):
    data = _with_weight(layout, 0)
    assert not pt2kit.verify(io.BytesIO(data)).ok
    words = 'map_location="meta"' if layout == "raw" else "has 0"
    with pytest.raises(CorruptArchiveError, match=words):
        s.LOADERS[loader](io.BytesIO(data))


def test_an_empty_payload_loads_on_meta_and_stays_empty_when_converted():
    data = _with_weight("raw", 0)
    assert s.load(data, map_location="meta").state_dict["weight"].shape == (4, 4)
    with pytest.warns(pt2kit.Pt2Warning, match="without data"):
        converted = s.LOADERS["convert"](io.BytesIO(data))
    with pytest.raises(CorruptArchiveError, match="empty"):
        s.load(converted)


def _duplicated():
    files = s.unzipped(s.archive("raw"))
    return theirs({**files, "archive/data/weights/WEIGHT_0": bytes(64)})


def _overlapping():
    data = s.archive("raw")
    first, second = (data.rindex(b"archive/data/weights/weight_%d" % n) for n in (0, 1))
    return data[: second - 4] + data[first - 4 : first] + data[second:]


def _two_dtypes():
    edit = Edit()
    spare = edit.weights["spare"] = copy.deepcopy(edit.weights["shift"])
    spare["tensor_meta"]["dtype"] = 4
    return edit.data()


def _pickle_beside_config():
    return ours({**s.unzipped(s.archive("raw")), "archive/data/weights/model.pt": saved_value({})})


def _missing():
    files = s.unzipped(s.archive("raw"))
    del files["archive/data/weights/weight_1"]
    return ours(files)


def _big_endian():
    return ours({**s.unzipped(s.archive("raw")), "archive/byteorder": b"big"})


@pytest.mark.parametrize("loader", s.LOADERS)
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (_duplicated, "share a name.*WEIGHT_0"),
        (_overlapping, "weight_.' overlaps"),
        (_two_dtypes, "weight_1.*another dtype"),
        (_pickle_beside_config, "model.pt: stands beside"),
        (_missing, "weight_1: the member is missing"),
        (_big_endian, "not little-endian"),
    ],
)
def test_what_stock_torch_misreads_is_refused(make, words, loader):
    with pytest.raises(pt2kit.Pt2Error, match=words):
        s.LOADERS[loader](io.BytesIO(make()))
    assert re.search(words, pt2kit.verify(io.BytesIO(make())).findings[0].message)


@pytest.mark.parametrize("layout", s.LAYOUTS)
@pytest.mark.parametrize("wrong", [torch.ones(5), torch.ones(4, 1), torch.ones(4).double()])
def test_weights_that_contradict_the_graph_are_not_saved(layout, wrong, tmp_path):
    program = s.load(s.archive("raw"))
    program.state_dict["shift"] = wrong
    with pytest.raises(UnsupportedError, match=r"'shift'.*the graph takes float32\[4\]"):
        pt2kit.save(program, tmp_path / "model.pt2", target=s.LAYOUTS[layout])
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def originals():
    """Each layout as we write it and as a zip tool does, and stock torch's own file."""
    found = [s.archive(layout) for layout in s.LAYOUTS]
    found += [theirs(s.unzipped(data), zipfile.ZIP_DEFLATED) for data in found]
    torch.export.save(s.small(), stock := io.BytesIO(), extra_files={"n_note": "text"})
    return [*found, stock.getvalue()]


def _damaged(data, rng):
    if rng.random() < 0.2:
        return data[: rng.randrange(len(data))]
    # Members have a CRC, so half of the flips go where there is none: the headers and the index.
    headers = [found.start() for found in re.finditer(b"PK[\1\3\5\6\7]", data)]
    near = min(rng.choice(headers) + rng.randrange(90), len(data) - 1)
    return flipped(data, rng.choice([near, rng.randrange(len(data))]), rng.randrange(8))


def _all_that_loads(path, mmap):
    """Saving it again compares every node, weight, sample and piece of metadata."""
    program = pt2kit.load(path, extra_files=(files := {}), mmap=mmap)
    return s.saved(program, extra_files=files)


_USES = (
    lambda path: _all_that_loads(path, mmap=False),
    lambda path: _all_that_loads(path, mmap=True),
    lambda path: pt2kit.load_module(path)(s.inputs()).tolist(),
    s.LOADERS["convert"],
)


def _sweep(originals, seeds, path):
    warnings.simplefilter("error", pt2kit.Pt2Warning)
    outcomes, right = collections.Counter(), {}
    for seed in seeds:
        rng = random.Random(seed)
        data, use = originals[seed % len(originals)], rng.choice(_USES)
        if (data, use) not in right:
            path.write_bytes(data)
            right[data, use] = use(path)
        path.write_bytes(_damaged(data, rng))
        is_sound = pt2kit.verify(path).ok
        try:
            assert use(path) == right[data, use], f"seed {seed} gave another program"
            outcomes["right"] += 1
        except pt2kit.Pt2Error:
            assert not is_sound, f"verify missed the damage of seed {seed}"
            outcomes["refused"] += 1
    return outcomes


@pytest.mark.parametrize("count", [750, pytest.param(10_000, marks=pytest.mark.slow)])
def test_flips_and_truncations_give_the_right_program_or_an_error(originals, count, tmp_path):
    total = collections.Counter()
    for start in range(0, count, _BATCH):
        total += in_child(_sweep, originals, range(start, start + _BATCH), tmp_path / "model.pt2")
    print(dict(total))
    assert total["right"] > count / 20 and total["refused"] > count / 2
