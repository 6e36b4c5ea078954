import gc
import os
import threading
import zipfile

import pytest
from container.zips import MIB, filled, flipped, noise, opened, ours, theirs

from pt2kit.container import bulk, mapping, open_container, threads
from pt2kit.container.bulk import read_into
from pt2kit.container.mapping import map_file
from pt2kit.errors import CorruptArchiveError

FILES = {"big": noise(17 * MIB + 3), "empty": b"", "inner": ours({"x": noise(100)})}
FILES |= {f"small{i}": noise(1000 * i, i) for i in range(1, 30)}
DATA = ours(FILES)
TOTAL = sum(map(len, FILES.values()))


@pytest.fixture(autouse=True)
def several_cores(monkeypatch):
    for module in (bulk, mapping):
        monkeypatch.setattr(module, "usable_cores", lambda: 4)
    monkeypatch.setattr(mapping, "_PART", 4 * MIB)


@pytest.fixture
def on_disk(tmp_path):
    def open_data(data=DATA, **options):
        (tmp_path / "a").write_bytes(data)
        return open_container(tmp_path / "a", **options)

    return open_data


class Reports(list):
    def __call__(self, count):
        assert threading.current_thread() is threading.main_thread()
        self.append(count)


@pytest.mark.parametrize("verify", [True, False])
def test_read_into_fills_buffers_given_in_any_order(on_disk, verify):
    members, reports = list(on_disk(verify=verify).members.values())[::-1], Reports()
    assert filled([*members, members[0]]) == [FILES[m.name] for m in [*members, members[0]]]
    filled(members, reports)
    assert sum(reports) == TOTAL and len(reports) > 2


@pytest.mark.parametrize("offset", [100, 9 * MIB, 17 * MIB, len(DATA) - 10_000])
def test_damage_in_any_part_is_found(on_disk, offset):
    container, before = on_disk(flipped(DATA, offset)), threading.active_count()
    members = list(container.members.values())
    for read in (filled, map_file(container).check):
        with pytest.raises(CorruptArchiveError, match="'(big|small29)'.*CRC"):
            read(members)
    assert threading.active_count() <= before


def test_read_into_takes_typed_buffers_of_the_right_size():
    member, buffer = opened(ours({"a": b"12345678"})).members["a"], bytearray(8)
    read_into([(member, memoryview(buffer).cast("i", (1, 2)))])
    assert buffer == b"12345678"
    for wrong in (bytearray(7), bytes(8)):
        with pytest.raises(ValueError, match="writable buffer of 8"):
            read_into([(member, memoryview(wrong))])


@pytest.mark.skipif(not hasattr(os, "preadv"), reason="Windows reads a file on one thread")
def test_small_reads_start_no_thread_and_big_ones_survive_having_none(on_disk, monkeypatch):
    attempts = []

    def refuse(thread):
        attempts.append(thread)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    big, *small = on_disk().members.values()
    filled(small)
    assert not attempts
    assert filled([big]) == [FILES["big"]] and attempts


def test_an_error_on_another_thread_reaches_the_caller():
    both_running = threading.Barrier(2, timeout=30)

    def task():
        both_running.wait()
        if threading.current_thread() is not threading.main_thread():
            raise KeyError("elsewhere")
        return 1

    with pytest.raises(KeyError, match="elsewhere"):
        threads.run_tasks([task, task], 2)


def test_views_are_private_and_outlive_the_container(on_disk):
    with on_disk() as container:
        member = container.members["small1"]
        first, second = map_file(container).view(member), map_file(container).view(member)
        first[:3] = b"new"
        assert member.read() == FILES["small1"]
        inner = map_file(container).view(container.members["inner"].nested()["x"])
    del container, member
    gc.collect()
    assert first[:3] == b"new" and second == FILES["small1"] and inner == noise(100)


def test_a_callers_real_file_can_be_mapped(on_disk):
    with open(on_disk().label, "rb") as file:
        container = open_container(file)
        if (file_map := map_file(container)) is not None:
            assert file_map.view(container.members["small1"]) == FILES["small1"]
    assert map_file(opened(DATA)) is None


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_what_cannot_be_viewed_is_still_checked(on_disk, method):
    container = on_disk(flipped(theirs({"a": noise(999)}, method), 500))
    file_map, member = map_file(container), container.members["a"]
    assert file_map.view(member) is None
    with pytest.raises(CorruptArchiveError, match="CRC"):
        file_map.check([member])


def test_a_check_through_the_mapping_is_reported_and_remembered(on_disk):
    with on_disk() as container:
        members, reports = list(container.members.values()), Reports()
        members[3].check()
        map_file(container).check(members, reports)
    assert sum(reports) == TOTAL
    for member in members:
        member.check()  # It would fail if it touched the closed file.


def test_no_check_without_verify(on_disk):
    container = on_disk(flipped(DATA, 100), verify=False)
    map_file(container).check(container.members.values(), pytest.fail)


def test_prefetch_reads_just_those_members(on_disk, monkeypatch):
    container, sizes = on_disk(), []
    wanted = [container.members[name] for name in ("big", "empty", "small2")]
    monkeypatch.setattr(wanted[0].source, "read_into", lambda _, view: sizes.append(len(view)))
    map_file(container).prefetch(wanted)
    assert sum(sizes) == sum(member.size for member in wanted)
