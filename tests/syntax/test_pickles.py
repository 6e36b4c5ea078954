"""Our pickle reader and writer, against Python's and torch's own."""

import collections
import io
import pickle

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import export, saved

import pt2kit
from pt2kit.archive.layouts.torch_save import read_in_memory, write_saved
from pt2kit.container import read_all
from pt2kit.errors import CorruptArchiveError, LimitError
from pt2kit.limits import DEFAULT_LIMITS
from pt2kit.schema.values import Global, Object
from pt2kit.syntax.pickle_reader import read_pickle
from pt2kit.syntax.pickle_writer import write_pickle

ATOMS = st.one_of(st.none(), st.booleans(), st.integers(), st.text(), st.binary())
PLAIN = st.recursive(
    ATOMS | st.floats() | st.sampled_from([2**31, -(2**63), 2**63, 2**3000, "\ud800"]),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(ATOMS, inner),
    max_leaves=12,
)


class Scaled(torch.nn.Parameter):
    pass


class Tagged(torch.Tensor):
    pass


def read(stream):
    return read_pickle(stream, {}.__getitem__, DEFAULT_LIMITS, "here")


@settings(derandomize=True, deadline=None, database=None)
@given(PLAIN, st.integers(2, 5))
@example(b"", 2)
def test_plain_data_agrees_with_python(value, protocol):
    written, _ = write_pickle(value, protocol)
    for found in (pickle.loads(written), read(written), read(pickle.dumps(value, protocol))):
        assert repr(found) == repr(value)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    "value",
    [collections.OrderedDict(a=1), collections.deque([1], 3), {1}, frozenset([2]), bytearray(b"a")],
)
def test_objects_are_recorded_and_written_again(value, protocol):
    record = read(pickle.dumps(value, protocol))
    assert isinstance(record, Object) and record.factory.name == type(value).__name__
    assert pickle.loads(write_pickle(record)[0]) == value


def test_a_name_is_recorded_without_being_looked_up():
    record = read(b"\x80\x02cno_such_module\nThing\n)R.")
    assert record.factory == Global("no_such_module", "Thing")


def test_one_object_stays_one():
    shared = Object(Global("collections", "OrderedDict"))
    first, second = pickle.loads(write_pickle([shared, shared])[0])
    assert first is second


@pytest.mark.parametrize("name", [Global("a b", "c"), Global("a", "b\nc"), Global("é", "B.c")])
def test_any_name_reads_back_as_that_name(name):
    assert read(write_pickle(name)[0]) == name


@pytest.mark.parametrize(
    "stream",
    [
        b"",
        b"\x80\x02N",
        b"\x80\x02NN.",
        b"\x80\x02h\x00.",
        b"\x80\x02N)R.",
        b"\x80\x02NNb.",
        b"\x80\x02NQ.",
        b"\x80\x02}]Ns.",
        b"\x80\x02\x82\x01.",
        b"\x80\x02(imine\nThing\n.",
        b"\x80\x02X\xff\xff\xff\x7fa.",
        b"\x80\x04\x8e" + b"\xff" * 8,
    ],
)
def test_a_malformed_stream_is_refused(stream):
    with pytest.raises(CorruptArchiveError, match="here: cannot read the pickle"):
        read(stream)


def test_a_cycle_is_refused():
    with pytest.raises(LimitError, match="nesting"):
        read(b"\x80\x02]q\x00h\x00a.")


def _through_us(value):
    torch.save(value, out := io.BytesIO())
    record = read_in_memory(out.getvalue(), DEFAULT_LIMITS, "here")
    return torch.load(io.BytesIO(read_all(write_saved(record, 2)[0])), weights_only=True)


@pytest.mark.filterwarnings("ignore:Validating sparse")
def test_torch_reads_back_its_own_tensors():
    base = torch.arange(12.0).reshape(3, 4)
    tensors = [base, base[1:, ::2], base.bfloat16(), base.to(torch.uint16), (base * 1j).conj()]
    tensors += [torch.nn.Parameter(base + 1), torch.empty(2, 0), base.to_sparse()]
    found = _through_us(tensors)
    for got, want in zip(found, tensors, strict=True):
        assert (type(got), got.requires_grad) == (type(want), want.requires_grad)
        torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True)
    assert found[0].untyped_storage().data_ptr() == found[1].untyped_storage().data_ptr()


@pytest.mark.parametrize("requires_grad", [True, False])
@pytest.mark.parametrize("cls", [Scaled, Tagged])
def test_a_parameter_of_a_subclass_is_a_leaf_for_stock_torch(cls, requires_grad):
    data = torch.arange(3.0)
    weight = (
        Scaled(data, requires_grad)
        if cls is Scaled
        else torch.nn.Parameter(data.as_subclass(Tagged), requires_grad)
    )
    weight.note = "kept"
    program = export(lambda m, x: x * m.weight, data, weight=torch.nn.Parameter(data))
    program.state_dict["weight"] = weight
    for load in (torch.export.load, pt2kit.load):
        loaded = load(io.BytesIO(saved(program)))
        found = loaded.state_dict["weight"]
        assert (type(found), found.note, found.requires_grad) == (cls, "kept", requires_grad)
        assert found.is_leaf and isinstance(found, torch.nn.Parameter)
        assert loaded.module()(data).tolist() == [0, 1, 4]
