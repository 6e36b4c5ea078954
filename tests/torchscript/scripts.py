"""TorchScript modules of every kind that converts, each with the shapes of its calls."""

# ruff: noqa: UP045

from typing import NamedTuple, Optional

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CASES = {}


class Case(NamedTuple):
    make: object
    form: str
    #: Maps a length to the arguments of a call.
    call: object
    #: The lengths that the converter is given, and those at which it is then tried.
    given: tuple
    tried: tuple


def rows(n):
    return (torch.randn(n, 4),)


def sequence(n):
    return (torch.randn(n % 3 + 1, n, 4),)


def image(n):
    return (torch.randn(n, 3, 8, 8),)


def tokens(n):
    return (torch.randint(10, (n % 3 + 1, n)),)


def padded(n):
    (x,) = sequence(n)
    mask = torch.zeros(x.shape[:2], dtype=torch.bool)
    mask[0, n // 2 + 1 :] = True
    return x, mask


def case(call=rows, forms="scripted", given=(4, 5), tried=(1, 2, 3, 7, 12)):
    def add(make):
        for form in forms.split():
            CASES[f"{make.__name__}-{form}"] = Case(make, form, call, given, tried)
        return make

    return add


def stateful(call=rows):
    return case(call, given=(2,), tried=(2,) * 9)


def save(case, path, **options):
    torch.manual_seed(0)
    model = case.make().eval()
    if case.form == "traced":
        script = torch.jit.trace(model, case.call(case.given[0]), check_trace=False)
    else:
        script = torch.jit.script(model)
    torch.jit.save(torch.jit.freeze(script) if case.form == "frozen" else script, path, **options)


@case(image, "scripted traced frozen")
class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)
        )
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(16, 3))

    def forward(self, image):
        x = F.interpolate(self.features(image), scale_factor=2.0, mode="bilinear")
        x = F.adaptive_avg_pool2d(x, (2, 2))
        return self.head(x.view(x.size(0), -1))


@case(sequence, "scripted traced frozen")
class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, x):
        y, (h, c) = self.lstm(x)
        return y.contiguous().view(-1, 10), h + c


@case(tokens, "scripted traced")
class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.gru = nn.GRU(4, 4)
        self.out = nn.Linear(4, 10)
        self.out.weight = self.embed.weight

    def forward(self, ids):
        return self.out(self.gru(self.embed(ids).transpose(0, 1))[0][-1])


@case(lambda n: (torch.randn(3, n, 4), torch.tensor([1, n, (n + 1) // 2])))
class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        y, (h, _) = self.lstm(packed)
        return nn.utils.rnn.pad_packed_sequence(y, batch_first=True)[0], h


@case(padded, "scripted traced frozen")
class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)


@case(sequence)
class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerDecoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        mask = torch.full((x.size(1), x.size(1)), float("-inf")).triu(1)
        return self.layer(x, x.flip(1), tgt_mask=mask)


@case(sequence, "scripted traced")
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(4, 12)
        self.register_buffer("positions", torch.randn(64, 4))

    def forward(self, x):
        b, t, c = x.shape
        q, k, v = self.qkv(x + self.positions[:t]).chunk(3, -1)
        q, k, v = [one.view(b, t, 2, c // 2).transpose(1, 2) for one in (q, k, v)]
        weights = (q @ k.transpose(-1, -2) / t**0.5).softmax(-1)
        return (weights @ v).transpose(1, 2).reshape(b * t, c)


class Scores(NamedTuple):
    best: Tensor
    count: int


@case(lambda n: ({"a": torch.randn(n, 4)}, [torch.randn(n), torch.randn(4)], "mean"))
class Containers(nn.Module):
    def forward(self, table: dict[str, Tensor], more: list[Tensor], mode: str, scale: float = 2.0):
        x = table["a"] + more[0][:, None] + more[1]
        if x.dim() == 1 or "b" in table:
            x = x[None]
        x = x.mean(0) if mode.upper() == "MEAN" else x.sum(0)
        return {"scaled": x * scale, "cast": x.to(torch.int32)}, Scores(x.max(), len(more[0]))


@case()
class TestsOfData(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)

    def forward(self, x):
        if bool(torch.isnan(x).any()):
            raise ValueError("x has a NaN")
        if x.sum() > 1:
            return self.a(x)
        elif x[0, 0].item() < 0 and x[0, 1] < 0:
            x = x + torch.tensor([1.0, 2.0, 3.0, 4.0])
        return x * int(x.argmax())


@case()
class TestsOfSizes(nn.Module):
    def forward(self, x):
        assert x.size(0) > 0 and x.size(1) == 4
        if x.size(0) == 1:
            return -x
        if x.size(0) > 6:
            x = x[:6]
        return x.cumsum(0)


@case(sequence)
class CellLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 3)

    def forward(self, x):
        h: Optional[Tensor] = None
        outputs = []
        for t in range(x.size(1)):
            new = self.cell(x[:, t], h)
            h = new
            outputs.append(new)
        return torch.stack(outputs, 1), torch.cat(outputs, -1)


@case()
class UnboundLoop(nn.Module):
    def forward(self, x):
        steps = x.unbind(0)
        outputs = [steps[0]]
        for i in range(1, len(steps)):
            outputs += [steps[i] - outputs[-1]]
        return torch.stack(outputs)


@case()
class WritingLoop(nn.Module):
    def forward(self, x):
        out = torch.zeros_like(x)
        total = torch.zeros(4)
        positive = 0
        for i in range(x.size(0)):
            total += x[i]
            out[i] = total
            if x[i, 0] > 0:
                positive += 1
        return out, total * positive


@case()
class WhileLoop(nn.Module):
    def forward(self, x):
        rounds = 0
        sums = []
        while x.abs().max() > 0.01:
            x = x / 2
            rounds += 1
            sums.append(x.sum())
        return x * rounds, torch.stack(sums)


@case()
class Greedy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4, 4)

    def forward(self, x):
        h = x.mean(0)
        found = []
        for _ in range(9):
            token = h.argmax()
            found.append(token)
            if token == 0:
                break
            h = h.roll(1) + self.embed(token)
        return torch.stack(found)


@case(tried=(0, 1, 2, 7))
class NestedLoops(nn.Module):
    def forward(self, x):
        if x.size(0) == 0:
            return torch.ones(4)
        total = torch.zeros(4)
        for i in range(x.size(0) - 1, -1, -1):
            for j in range(i):
                if x[j, 0] > 1:
                    return x[j]
                total = total / 2 + x[i] * x[j]
        return total


@case(lambda n: (torch.randn(4), n), tried=(0, 1, 2, 9))
class Repeats(nn.Module):
    def forward(self, x, times: int):
        for i in range(times):
            x = x.sin() + i
        return x


@case()
class Selects(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            kept = x[x[:, 0] > 0]
        if kept.size(0) == 0:
            return torch.zeros(4)
        return kept.mean(0)


@stateful()
class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0
        self.scale = 1.0

    def forward(self, x):
        self.count += 1
        if self.count % 4 == 0:
            self.scale *= 0.5
        return x * self.count * self.scale


@stateful()
class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ring", torch.zeros(3, 4))
        self.register_buffer("mean", torch.zeros(4))
        self.position = 0

    def forward(self, x):
        self.ring[self.position] = x.sum(0)
        self.position = (self.position + 1) % 3
        old = self.mean
        self.mean = 0.9 * old + 0.1 * x.mean(0)
        return self.ring.sum(0), old


@stateful()
class Streaming(nn.Module):
    state: Optional[tuple[Tensor, Tensor]]

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3)
        self.state = None
        self.context = torch.zeros(0)
        self.steps = 0

    def forward(self, x):
        if self.steps == 0:
            self.context = torch.zeros(1, 4)
        y, self.state = self.lstm(torch.cat([self.context, x]), self.state)
        self.context = x[-1:]
        self.steps += 1
        return y


@stateful()
class Window(nn.Module):
    seen: list[Tensor]

    def __init__(self):
        super().__init__()
        self.seen = []
        self.is_first = True

    def forward(self, x):
        self.seen.append(x * 2 if self.is_first else x)
        self.is_first = False
        if len(self.seen) > 2:
            self.seen.pop(0)
        return torch.stack(self.seen).mean(0)


@stateful()
class Forgets(nn.Module):
    memory: Optional[Tensor]

    def __init__(self):
        super().__init__()
        self.memory = None
        self.age = 0

    def forward(self, x):
        memory = self.memory
        y = x if memory is None else memory + x
        self.memory = y
        self.age += 1
        if self.age == 4:
            self.memory = None
            self.age = 0
        return y


@stateful()
class Peak(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("records", torch.tensor(0))
        self.peak = 0.0

    def forward(self, x):
        if float(x.max()) > self.peak:
            self.peak = float(x.max())
            self.records += 1
        return x / (self.peak + 1) + self.records
