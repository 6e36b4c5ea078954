"""What a graph cannot do as its script does is refused, at conversion or in the call."""

import pytest
import torch
from cpp.building import needs_cpp
from torch import Tensor, nn

import pt2kit

pytestmark = pytest.mark.filterwarnings("ignore:.*share state")
LARGE = torch.tensor([[20.0, 20.0], [1.0, 1.0]])
ONE_MATCH = torch.tensor([[1.0, 5.0], [-1.0, 0.0], [-1.0, 0.0]])


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(make, sizes=(4, 6)):
    torch.jit.script(make()).save("a.pt")
    inputs = {"forward": [(torch.ones(size, 2),) for size in sizes]}
    if hasattr(make, "reset"):
        inputs["reset"] = [()]
    pt2kit.convert("a.pt", "a.pt2", inputs=inputs)
    return pt2kit.load_modules("a.pt2")["forward" if "reset" in inputs else "model"]


class TwoAttributes(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = torch.zeros(2)
        self.b = torch.zeros(2)


class JoinsInABranch(TwoAttributes):
    def forward(self, x):
        if x.max() > 10:
            zeros = torch.zeros(2)
            self.a = zeros
            self.b = zeros
        self.a += x.mean(0)
        return self.a + self.b


class JoinsForTheNextCall(TwoAttributes):
    def forward(self, x):
        self.a += x.mean(0)
        change = self.a - self.b
        self.b = self.a
        return change


class JoinsInAMethod(TwoAttributes):
    @torch.jit.export
    def reset(self):
        self.a = self.b

    def forward(self, x):
        self.a += x.sum(0)
        return self.a * 1


class JoinsInALoop(nn.Module):
    def forward(self, x):
        total = torch.zeros(2)
        best = torch.zeros(2)
        for row in x:
            total += row
            if row.max() > 10:
                best = total
        return best


class JoinsThroughTwoBranches(nn.Module):
    def forward(self, x):
        a = x + 1
        b = a if x.max() > 10 else -a
        c = b if x.min() > 0 else -b
        c += 1
        return a


class AppendsWhatItWrites(nn.Module):
    def forward(self, x):
        h = torch.zeros(2)
        rows = []
        for row in x:
            if row.max() > 10:
                h += row
            else:
                h = h + row
            rows.append(h)
        return torch.stack(rows)


class KeepsAViewFromALoop(nn.Module):
    def forward(self, x):
        first = x[0]
        y = x.clone()
        while y.max() > 10:
            y = y / 2
            first = y[0]
        y += 1
        return first * 1


class WritesToTheStartOfALoop(nn.Module):
    def forward(self, x):
        start = x + 1
        y = start
        while y.max() > 10:
            y -= 1
            y = y / 2
        return y + start


class WritesToAChosenItem(nn.Module):
    def forward(self, x):
        items = [x + 1, x + 2]
        items[int(x.max() > 10)].add_(1)
        return items[1]


class CopiesByItsStrides(nn.Module):
    def forward(self, x):
        y = (x + 1).t()
        if x.max() > 10:
            y = y * 2
        y.contiguous().clamp_(max=10)
        return y


class CopiesByItsInputsStrides(nn.Module):
    def forward(self, x):
        y = x.contiguous()
        y += 1
        return x.sum(0)


class JoinsLists(nn.Module):
    def forward(self, x):
        first = [x]
        chosen = first if x.max() > 10 else [-x]
        chosen[0] = x * 2
        return first[0]


@pytest.mark.parametrize(
    "make",
    [
        *(JoinsInABranch, JoinsForTheNextCall, JoinsInAMethod, JoinsInALoop),
        *(JoinsThroughTwoBranches, AppendsWhatItWrites, KeepsAViewFromALoop),
        *(WritesToTheStartOfALoop, WritesToAChosenItem, CopiesByItsStrides, JoinsLists),
        CopiesByItsInputsStrides,
    ],
)
def test_a_write_that_would_miss_an_alias_is_refused(make):
    with pytest.raises(pt2kit.Pt2Error, match=r"also another.*line \d+"):
        converted(make)


class CountsCalls(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        assert x.size(0) < 100
        return x * self.calls


class CountsErrors(TwoAttributes):
    def forward(self, x):
        if x.max() > 10:
            self.a += 1
            raise ValueError("clipped")
        return self.a * 1


class RaisesInALaterRound(TwoAttributes):
    def forward(self, x):
        for row in x:
            assert row.max() < 10
            self.a += row
        return self.a * 1


class KeepsItForAMethod(TwoAttributes):
    def forward(self, x):
        self.a = x.sum(0)
        assert x.max() < 100
        return x

    @torch.jit.export
    def reset(self):
        return self.a * 1


@pytest.mark.parametrize(
    "make", [CountsCalls, CountsErrors, RaisesInALaterRound, KeepsItForAMethod]
)
def test_a_write_to_the_state_before_an_error_is_refused(make):
    with pytest.raises(pt2kit.Pt2Error, match=r"attribute '\w+' before it raises.*line \d+"):
        converted(make)


class WritesOrRaises(TwoAttributes):
    def forward(self, x):
        if x.max() < 100:
            self.a += x.sum(0)
        else:
            raise ValueError("clipped")
        return self.a * 1


class StartsAfresh(TwoAttributes):
    def forward(self, x):
        self.a = x.sum(0)
        assert x.max() < 100
        return self.a * 2


class Swaps(TwoAttributes):
    def forward(self, x):
        if x.max() > 10:
            self.a, self.b = self.b, self.a
        self.a += x.mean(0)
        return self.a * 2 + self.b


class StartsShared(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = self.start = torch.ones(2)

    def forward(self, x):
        self.h = self.h + x.sum(0)
        return self.h - self.start


class CountsInADict(nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = {"ok": 0, "bad": 0}

    def forward(self, x):
        if x.max() > 10:
            self.counts["bad"] += 1
        else:
            self.counts["ok"] += 1
        return x * self.counts["bad"] + self.counts["ok"]


class ReturnsSqueezed(nn.Module):
    def forward(self, x):
        return x[x[:, 0] > 0].squeeze().sigmoid()


class Averages(nn.Module):
    def forward(self, x):
        return x.sum(0) / max(x.size(0), 1)


class ReadsNumbersInALoop(nn.Module):
    def forward(self, x):
        ids = x.argmax(1)
        changes = 0
        total = 0.0
        last = -1
        for step in range(x.size(0)):
            changes += int(int(ids[step]) != last)
            last = int(ids[step])
            total += float(x[step, 0].item())
        return x * changes + total


class Strides(nn.Module):
    def forward(self, x):
        return x[::4] * 2


@pytest.mark.filterwarnings("error::pt2kit.Pt2Warning")
@pytest.mark.parametrize(
    "make",
    [
        *(WritesOrRaises, StartsAfresh, Swaps, StartsShared, CountsInADict),
        *(ReturnsSqueezed, Averages, Strides, ReadsNumbersInALoop),
    ],
)
def test_what_is_sound_converts_and_agrees(make):
    module = converted(make)
    script = torch.jit.load("a.pt")
    empty = [torch.ones(0, 2)] * (make is Averages)
    for x in [LARGE, ONE_MATCH, LARGE, torch.ones(1, 2), torch.ones(9, 2), *empty]:
        torch.testing.assert_close(module(x), script(x))


class ReadsTheRank(nn.Module):
    def forward(self, x):
        found = (x[:, 0] > 0).nonzero().squeeze()
        if found.dim() == 0:
            found = found.unsqueeze(0)
        return x[found].sum(0)


class SqueezesInABranch(nn.Module):
    def forward(self, x):
        if x.max() > 0:
            x = x / x[x[:, 0] > 0].squeeze(0).size(0)
        return x


class Broadcasts(nn.Module):
    def forward(self, x):
        return x[x[:, 0] > 0] + x[x[:, 1] > -5]


@pytest.mark.filterwarnings("ignore::pt2kit.Pt2Warning")
@pytest.mark.parametrize("make", [ReadsTheRank, SqueezesInABranch, Broadcasts])
def test_a_size_of_one_that_changes_the_meaning_fails_only_that_call(make):
    module = converted(make)
    torch.testing.assert_close(module(LARGE), make()(LARGE))
    with pytest.raises(RuntimeError, match=r"line \d+ of 'test_soundness.py'.*\[:, 0\] > 0"):
        module(ONE_MATCH)


class CountsItsHead(nn.Module):
    def forward(self, x):
        return x / len(x[:2]) if x.max() > 10 else x


class CountsItsSteps(nn.Module):
    def forward(self, x):
        return x.sum(0) + len(x.diff(dim=0))


@pytest.mark.filterwarnings("ignore::pt2kit.Pt2Warning")
@pytest.mark.parametrize(("make", "rows"), [(CountsItsHead, 1), (CountsItsSteps, 0)])
def test_a_call_that_is_too_short_for_a_traced_size_fails(make, rows):
    module = converted(make)
    x = LARGE[: rows + 1]
    torch.testing.assert_close(module(x), make()(x))
    with pytest.raises(RuntimeError, match=r"size of 0 or 1.*line \d+"):
        module(LARGE[:rows])


class ChoosesByDtype(nn.Module):
    def forward(self, x):
        return x + (1e-2 if x.dtype == torch.float16 else 1e-6)


@pytest.mark.parametrize("runtime", ["python", pytest.param("fast", marks=needs_cpp)])
def test_a_dtype_that_the_script_has_read_is_fixed(runtime):
    converted(ChoosesByDtype)
    module = pt2kit.load_module("a.pt2", runtime)
    torch.testing.assert_close(module(LARGE), LARGE + 1e-6)
    with pytest.raises(pt2kit.errors.InputError, match="float16"):
        module(LARGE.half())


class Chunks(nn.Module):
    def __init__(self, most=16):
        super().__init__()
        self.most = most

    def forward(self, x):
        if x.size(0) <= self.most:
            return x.softmax(0)
        parts: list[Tensor] = []
        for i in range(0, x.size(0), self.most):
            parts.append(x[i : i + self.most].softmax(0))
        return torch.cat(parts)


@pytest.mark.parametrize("most", [16, 50_000])
def test_conversion_tells_of_a_bound_above_the_given_sizes(most):
    told = rf"x.shape\[0\]={most + 1}.*needs x.shape\[0\] <= {most}.*line \d+.*if x.size"
    with pytest.warns(pt2kit.Pt2Warning, match=told):
        converted(lambda: Chunks(most))


class Pools(nn.Module):
    def forward(self, x):
        return x.unfold(0, 4, 2).sum(-1) * 2


def test_conversion_tells_of_a_bound_below_them():
    with pytest.warns(pt2kit.Pt2Warning, match=r"x.shape\[0\]=5.*line \d+"):
        converted(Pools, (32, 48))


class MeanOfLateRows(nn.Module):
    def forward(self, x):
        return x[x.cumsum(0)[:, 0] > 2].mean(0)


@pytest.mark.filterwarnings("error::pt2kit.Pt2Warning")
def test_a_nan_in_a_call_that_was_not_given_is_no_warning():
    assert converted(MeanOfLateRows)(LARGE).tolist() == [10.5, 10.5]
