"""Each limit lets an archive at the limit through, and refuses one past it cheaply."""

import contextlib
import io
import json
import pickle
import struct
import zipfile

import plain_programs as p
import pytest
from container.zips import MIB, ours, patched, theirs
from safety import specimens as s
from safety.editing import Edit
from safety.isolation import in_child

import pt2kit
from pt2kit.container import zip_format
from pt2kit.errors import LimitError
from pt2kit.limits import DEFAULT_LIMITS, Limits


@pytest.fixture(scope="module", autouse=True)
def _imports():
    """The caps are on a refusal's own work, not on importing torch's modules."""
    for loader in (*s.LOADERS.values(), pt2kit.verify):
        loader(io.BytesIO(s.saved(s.varied())))
    s.load(s.saved(s.varied())).module()


def _refusals(data, limits):
    messages = []
    for loader in s.LOADERS.values():
        with pytest.raises(LimitError) as caught:
            loader(io.BytesIO(data), limits=limits)
        messages.append(str(caught.value))
    (finding,) = pt2kit.verify(io.BytesIO(data), limits=limits).findings
    assert finding.kind == "limit"
    return [*messages, finding.message]


def assert_refused(data, words, limits=DEFAULT_LIMITS):
    """All five entry points together get one second of CPU time and 64 MiB."""
    for message in in_child(_refusals, data, limits, seconds=1, megabytes=64):
        assert words in message


def assert_accepted(data, limits=DEFAULT_LIMITS):
    def use():
        for loader in s.LOADERS.values():
            loader(io.BytesIO(data), limits=limits)
        str(s.load(data, limits=limits))  # Makes the example values and the code.
        return pt2kit.verify(io.BytesIO(data), limits=limits).ok

    assert in_child(use, seconds=30, megabytes=512)


def _nest(wrap, depth, core):
    for _ in range(depth):
        core = wrap(core)
    return core


def _subgraphs(depth):
    def wrap(inner):
        return p.body(p.node("higher_order.wrap", inner, p.tensor("x")))

    return Edit().add("higher_order.wrap", _nest(wrap, depth - 2, p.body()), p.tensor("x")).data()


def _arguments(depth):
    argument = _nest(lambda inner: {"as_list": [inner]}, depth - 1, {"as_int": 1})
    return Edit().add("_operator.not_", argument).data()


def _tree(depth):
    tree = _nest(lambda inner: p.branch("builtins.list", inner), depth - 3, p.LEAF)
    return Edit().input_tree(tree).data()


def _tagged(depth):
    return Edit().inline(_nest(lambda inner: [inner], depth, 1)).data()


def _with_constant(stream):
    edit = Edit()
    entry = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True}
    edit.members[s.CONSTANTS]["config"]["spare"] = {**entry, "tensor_meta": None}
    edit.members["archive/data/constants/opaque_obj_0"] = stream
    return edit.data()


def _pickled(depth):
    return _with_constant(b"\x80\x02N" + b"\x85" * depth + b".")


def _guarded(text):
    edit = Edit()
    edit.program["guards_code"] = [text]
    return edit.data()


def _deep_module(depth):
    edit = Edit()
    edit.module["module_call_graph"].append({"fqn": "a." * depth + "a", "signature": None})
    return edit.data()


NESTED = {
    "modules": _deep_module,
    "subgraphs": _subgraphs,
    "arguments": _arguments,
    "tree specs": _tree,
    "inline values": _tagged,
    "pickles": _pickled,
    "sizes": lambda depth: Edit().size("(" * depth + "6" + ")" * depth).data(),
    "guards": lambda depth: _guarded("not " * depth + "True"),
}


@pytest.mark.filterwarnings("ignore::pt2kit.Pt2Warning")
@pytest.mark.parametrize("limit", [12, DEFAULT_LIMITS.nesting])
@pytest.mark.parametrize("kind", NESTED)
def test_nesting(kind, limit):
    assert_accepted(NESTED[kind](limit), Limits(nesting=limit))
    assert_refused(NESTED[kind](limit + 1), f"nesting={limit}", Limits(nesting=limit))


def test_the_parts_of_a_dotted_name_count_as_nesting():
    assert_refused(_with_constant(b"\x80\x02cmine\n" + b"A." * 300 + b"A\n."), "nesting=100")


@pytest.mark.parametrize("kind", ["pickles", "sizes", "guards"])
def test_nesting_far_past_the_limit(kind):
    assert_refused(NESTED[kind](20_000), "nesting=")
    assert_refused(NESTED[kind](20_000), "nesting", Limits(nesting=1_000_000))


def test_a_weight_too_deep_for_torch_to_walk():
    edit = Edit()
    spec = edit.module["signature"]["input_specs"][0]["parameter"]
    name, spec["parameter_name"] = spec["parameter_name"], "a." * 1200 + "w"
    edit.weights[spec["parameter_name"]] = edit.weights.pop(name)
    assert_refused(edit.data(), "nesting=100")


@pytest.mark.parametrize("chain", [" + {}", " - {} + {}", " * ({} // {})"])
def test_a_long_chain_in_a_guard_is_checked_everywhere(chain):
    size = "L['x'].size()[0]"
    args, _ = s.small().example_inputs
    text = size + chain.format(size, size) * 400
    value = len(args[0]) * (401 if chain == " + {}" else 1)
    pt2kit.convert(io.BytesIO(_guarded(f"{text} == {value}")), old := io.BytesIO(), target="2.8")
    for module in (pt2kit.load_module(old), s.load(_guarded(f"{text} == {value}")).module()):
        module(*args)
    with pytest.raises(AssertionError, match="Guard failed"):
        s.load(_guarded(f"{text} != {value}")).module()(*args)


def test_a_long_chain_that_takes_no_brackets():
    assert_refused(_guarded("7" + " // 1" * 1000), "nesting=100")


def test_deep_metadata_ends_in_no_raw_recursion_error():
    edit, source = Edit(), {"name": "a", "target": "b", "graph_id": 1, "from_node": []}
    history = _nest(lambda inner: source | {"from_node": [inner]}, 200, source)
    custom = _nest(lambda inner: {"a": inner}, 400, 1)
    edit.graph["nodes"][0]["metadata"] |= {
        "from_node": json.dumps([history]),
        "custom": json.dumps(custom),
    }
    program = edit.load()
    with pytest.warns(UserWarning, match="from_node is damaged or too deep"):
        program.module().print_readable(print_output=False)
    with contextlib.suppress(LimitError):  # Newer Pythons have the stack for it.
        pt2kit.save(program, io.BytesIO())


@pytest.mark.parametrize("member", [s.PROGRAM, s.WEIGHTS, s.MANIFEST])
def test_json_that_is_nothing_but_nesting(member):
    assert_refused(ours({**s.unzipped(s.archive("raw")), member: b"[" * MIB}), "nesting")


@pytest.mark.parametrize("layout", s.LAYOUTS)
def test_members(layout):
    files = s.unzipped(s.archive(layout)) | {f"spare/{n}": b"" for n in range(20)}
    assert_accepted(ours(files), Limits(members=len(files)))
    assert_refused(ours(files), "members=", Limits(members=len(files) - 1))


def test_members_of_a_folder(tmp_path):
    with zipfile.ZipFile(io.BytesIO(s.archive("raw"))) as archive:
        archive.extractall(tmp_path)
        count = len(archive.namelist())
    assert s.is_right(pt2kit.load_module(tmp_path, limits=Limits(members=count)))
    with pytest.raises(LimitError, match="members="):
        pt2kit.load(tmp_path, limits=Limits(members=count - 1))


def test_members_are_counted_before_the_index_is_read():
    data = s.archive("raw")
    end, count = len(data) - zip_format.END.size, DEFAULT_LIMITS.members + 1
    *_, size, offset, _ = zip_format.END.unpack_from(data, end)
    wide = zip_format.END64.pack(
        zip_format.END64_SIGNATURE, 44, 45, 45, 0, 0, count, count, size, offset
    )
    locator = zip_format.LOCATOR.pack(zip_format.LOCATOR_SIGNATURE, 0, end, 1)
    assert_refused(data[:end] + wide + locator + data[end:], "members=1,000,000")


@pytest.mark.parametrize("layout", s.LAYOUTS)
def test_json_bytes(layout):
    files = s.unzipped(s.archive(layout))
    size = max(len(data) for name, data in files.items() if name.endswith(".json"))
    assert_accepted(s.archive(layout), Limits(json_bytes=size))
    assert_refused(s.archive(layout), "json_bytes=", Limits(json_bytes=size - 1))


@pytest.mark.filterwarnings("ignore::pt2kit.Pt2Warning")
def test_json_bytes_of_a_pickle():
    stream = pickle.dumps("a" * 50_000, 2)
    assert_accepted(_with_constant(stream), Limits(json_bytes=len(stream)))
    assert_refused(_with_constant(stream), "json_bytes=", Limits(json_bytes=len(stream) - 1))


def test_json_bytes_of_an_extra_file():
    data = s.saved(s.small(), extra_files={"config": "a" * 50_000, "table": ["a" * 49_996]})
    assert s.load(data, extra_files={}, limits=Limits(json_bytes=50_000))
    with pytest.raises(LimitError, match="table.*json_bytes="):
        s.load(data, extra_files={}, limits=Limits(json_bytes=49_999))


def _declaring(size, stored):
    """An archive whose index says that its program inflates from `stored` bytes to `size`."""
    files = {**s.unzipped(s.archive("raw")), s.PROGRAM: bytes(stored)}
    data = ours(files)
    entry = data.rindex(s.PROGRAM.encode()) - 46
    data = patched(data, entry + 10, struct.pack("<H", zipfile.ZIP_DEFLATED))
    return patched(data, entry + 24, struct.pack("<I", size))


def test_json_bytes_is_checked_before_anything_is_inflated():
    data = _declaring(DEFAULT_LIMITS.json_bytes + 1, 8 * MIB)

    def refusal():
        with pytest.raises(LimitError, match="json_bytes=1,073,741,824"):
            s.load(data)

    in_child(refusal, seconds=1, megabytes=64)


def test_inflation_ratio():
    files = {**s.unzipped(s.archive("raw")), "spare": bytes(65 * MIB)}
    data = theirs(files, zipfile.ZIP_DEFLATED)
    ratio = -(-sum(map(len, files.values())) // len(data))
    assert_accepted(data, Limits(inflation_ratio=ratio))
    assert_refused(data, "inflation_ratio=", Limits(inflation_ratio=ratio - 1))
    assert_refused(_declaring(1000 * MIB, MIB), "inflation_ratio=200")


@pytest.mark.parametrize("limit", [100, DEFAULT_LIMITS.expression_chars])
@pytest.mark.parametrize("place", [_guarded, lambda text: Edit().size(text).data()])
def test_expression_chars(place, limit):
    limits = Limits(expression_chars=limit)
    assert_accepted(place("6".ljust(limit)), limits)
    assert_refused(place("6".ljust(limit + 1)), "expression_chars=", limits)


def _product(sums):
    return "*".join(["s0"] * 70 + [f"(s{n} + 1)" for n in range(1, sums + 1)])


@pytest.mark.parametrize(
    ("fits", "too_big"),
    [("2**8192", "2**8193"), ("2**2**2", "9**9**9**9"), (_product(3), _product(14))],
    ids=["bits", "towers", "terms"],
)
def test_what_a_short_expression_may_work_out_to(fits, too_big):
    def archive(text):
        edit = Edit()
        edit.program["range_constraints"] = {text: {"min_val": 0, "max_val": None}}
        return edit.data()

    in_child(s.LOADERS["convert"], io.BytesIO(archive(fits)), seconds=5)
    assert_refused(archive(too_big), "limit on expression size")


def _expanded(count):
    """One stored number, viewed as `count` of them."""
    edit = Edit()
    meta = p.meta(count, strides=[0])
    edit.weights["spare"] = {**edit.weights["shift"], "tensor_meta": meta}
    return edit.data()


@pytest.mark.parametrize("limit", [1000, DEFAULT_LIMITS.tensor_bytes])
def test_tensor_bytes(limit):
    assert_accepted(_expanded(limit // 4), Limits(tensor_bytes=limit))
    assert_refused(_expanded(limit // 4 + 1), "tensor_bytes=", Limits(tensor_bytes=limit))


@pytest.mark.parametrize("core", [[], "a" * 100_000], ids=["lists", "text"])
def test_a_pickle_cannot_repeat_itself_without_end(core):
    repeats = _nest(lambda inner: [inner] * 10, 30 if core == [] else 4, core)
    data = _with_constant(pickle.dumps(repeats, 2))

    def refusal():
        with pytest.raises(pt2kit.Pt2Error, match="repeats its values"):
            s.LOADERS["convert"](io.BytesIO(data))

    in_child(refusal, seconds=1, megabytes=64)


@pytest.mark.parametrize("value", [-1, float("nan"), "10", None, True])
def test_a_limit_is_a_number(value):
    with pytest.raises(ValueError, match="members"):
        Limits(members=value)
