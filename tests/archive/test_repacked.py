"""What zip tools, desktops and editors do to an archive does not stop it loading."""

import codecs
import io
import json
import posixpath
import zipfile

import pytest
import torch
from container.zips import ours, theirs
from safety import specimens as s

import pt2kit
from pt2kit.errors import CorruptArchiveError

pytestmark = pytest.mark.filterwarnings("error::pt2kit.Pt2Warning")


def _moved(files, root):
    return {root + name.removeprefix("archive/"): data for name, data in files.items()}


def _folders(files):
    return sorted({posixpath.dirname(name) + "/" for name in files if "/" in name})


def _from_a_mac(files):
    litter = {f"{folder}.DS_Store": b"\0\1\xff" for folder in ("", *_folders(files))}
    for name in files:
        folder, file = posixpath.split(name)
        litter[posixpath.join("__MACOSX", folder, f"._{file}")] = b"\0\5\xff"
    return theirs({**dict.fromkeys(_folders(files), b""), **files, **litter}, zipfile.ZIP_DEFLATED)


def _edited(files, encode):
    return theirs(
        {
            name: encode(json.loads(data)) if name.endswith(".json") else data
            for name, data in files.items()
        }
    )


def _notepad(document):
    return codecs.BOM_UTF8 + f"{json.dumps(document, indent=4)}\n".replace("\n", "\r\n").encode()


VARIANTS = {
    "unaligned": theirs,
    "deflated": lambda files: theirs(files, zipfile.ZIP_DEFLATED),
    "zip64 and a comment": lambda files: theirs(files, zip64=True, comment=b"Made by a tool"),
    "directory entries": lambda files: theirs({**dict.fromkeys(_folders(files), b""), **files}),
    "from a Mac": _from_a_mac,
    "sorted": lambda files: theirs(dict(sorted(files.items(), reverse=True))),
    "no root": lambda files: theirs(_moved(files, "")),
    "a dot for a root": lambda files: theirs(_moved(files, "./")),
    "a nested root": lambda files: theirs(_moved(files, "Downloads/mödel (1)/archive/")),
    "a stray beside the root": lambda files: theirs({**_moved(files, "m/"), "README": b"\xff"}),
    "backslashes": lambda files: theirs({k.replace("/", "\\"): v for k, v in files.items()}),
    "BOM, CRLF and indentation": lambda files: _edited(files, _notepad),
    "UTF-16": lambda files: _edited(files, lambda value: json.dumps(value).encode("utf-16")),
}


def _assert_loads(path, original, **options):
    program = pt2kit.load(path, extra_files=(files := {}), **options)
    assert s.saved(program) == s.saved(s.load(original))
    assert files == {"n_note": "text"}
    assert s.is_right(pt2kit.load_module(path, **options))
    assert s.is_right(pt2kit.load_module(io.BytesIO(s.LOADERS["convert"](path))))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("layout", s.LAYOUTS)
def test_a_variant_is_the_same_program(layout, variant, tmp_path):
    (path := tmp_path / "model.bin").write_bytes(VARIANTS[variant](s.unzipped(s.archive(layout))))
    for mmap in (False, True):
        _assert_loads(path, s.archive(layout), mmap=mmap)
    report = pt2kit.verify(path)
    assert report.ok and not report.warnings


@pytest.mark.parametrize("layout", s.LAYOUTS)
def test_a_folder_loads_but_is_unverified(layout, tmp_path):
    with zipfile.ZipFile(io.BytesIO(_from_a_mac(s.unzipped(s.archive(layout))))) as archive:
        archive.extractall(tmp_path)
    for folder in (tmp_path, *tmp_path.glob("archive")):
        _assert_loads(folder, s.archive(layout), mmap=True)
        assert [finding.kind for finding in pt2kit.verify(folder).findings] == ["unverified"]


def test_unaligned_weights_are_copied_and_aligned_ones_mapped(tmp_path):
    files = s.unzipped(s.archive("raw"))
    for shift in range(1, 17):
        (path := tmp_path / f"{shift}.pt2").write_bytes(theirs({"x" * shift: b"", **files}))
        assert pt2kit.load(path, mmap=True).state_dict["weight"].data_ptr() % 16 == 0


def test_a_name_is_checked_after_its_backslashes_are_turned():
    files = {**s.unzipped(s.archive("raw")), "archive\\..\\outside": b"text"}
    with pytest.raises(CorruptArchiveError, match="points outside"):
        s.load(theirs(files))


def _with_program_edited(data, old, new):
    files = s.unzipped(data)
    (name,) = (name for name in files if name.endswith((s.PROGRAM, "exported_program.json")))
    assert old in files[name]
    return ours({**files, name: files[name].replace(old, new)})


@pytest.mark.parametrize("layout", s.LAYOUTS)
def test_a_graph_edited_by_hand_loads_with_a_warning(layout):
    data = _with_program_edited(s.archive(layout), b"1.25", b"2.5")
    with pytest.warns(pt2kit.Pt2Warning, match="changed after it was saved"):
        module = s.load(data).module()
    assert torch.equal(module(s.inputs()), s.Small()(s.inputs()) * 2)
    report = pt2kit.verify(io.BytesIO(data))
    assert report.ok and len(report.warnings) == 1


def test_an_edit_is_an_error_where_the_manifest_is_critical():
    data = s.in_our_form(s.archive("raw"))
    assert s.is_right(s.load(_edited(s.unzipped(data), _notepad)).module())
    with pytest.raises(CorruptArchiveError, match="changed after it was saved"):
        s.load(_with_program_edited(data, b'"refuse"', b'"edited"'))


def test_a_lost_manifest_is_an_error_only_where_it_is_critical():
    def without_manifest(data):
        return ours({k: v for k, v in s.unzipped(data).items() if k != s.MANIFEST})

    assert s.is_right(s.load(without_manifest(s.archive("raw"))).module())
    with pytest.raises(CorruptArchiveError, match="needs pt2kit/manifest.json"):
        s.load(without_manifest(s.in_our_form(s.archive("raw"))))
