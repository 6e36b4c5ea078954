"""Random graphs near each pattern, with extra users, writes, broadcasts, odd sizes and strides.

A graph is a function of its seed, and makes the same choices each time that it runs.
"""

import io
import math
import os
import random

import pytest
import torch
from cpp.building import needs_cpp
from passes.running import assert_like_eager, assert_near, fast, steps_of
from passes.test_patterns import ACTIVATIONS
from support import saved
from torch.export import Dim
from torch.nn import functional as F

import pt2kit
from pt2kit.runtime import fast as fast_runtime

pytestmark = needs_cpp
GRAPHS = int(os.environ.get("PT2KIT_RANDOM_GRAPHS", "32"))


class RandomGraph(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.weights = torch.nn.ParameterList()

    def forward(self, x):
        return Builder(self).build(x)


class Builder:
    def __init__(self, module):
        self.random = random.Random(module.seed)
        self.pick = self.random.choice
        self.weights = module.weights
        self.taken = 0
        self.results = []
        self.earlier = []

    def build(self, x):
        kinds = [self.convolve, self.pool] * 2 if x.dim() == 4 else [self.attend, self.convolve]
        kinds += [self.norm_groups, self.enlarge] * (x.dim() == 4)
        for _ in range(self.random.randint(2, 4)):
            x = self.disturb(self.pick([self.linear, self.norm, *kinds])(x))
        # Whatever was noted on the way is read only now, after any writes.
        return x, *(self.pick([torch.sin, lambda one: one])(one) for one in self.results)

    def maybe(self, chance=0.5):
        return self.random.random() < chance

    def weight(self, *sizes, positive=False):
        is_turned = self.maybe(0.2)
        if self.taken == len(self.weights):
            value = torch.rand(sizes) + 0.5 if positive else torch.randn(sizes)
            value /= math.prod(sizes[1:]) ** 0.5
            if is_turned and len(sizes) > 1:
                is_image = len(sizes) == 4
                value = (
                    value.to(memory_format=torch.channels_last)
                    if is_image
                    else value.mT.contiguous().mT
                )
            self.weights.append(value)
        self.taken += 1
        return self.weights[self.taken - 1]

    def disturb(self, x):
        """Mostly the same tensor. Else it gets another user, another layout or a write."""
        match self.random.randrange(30):
            case 0:
                self.results.append(x)
            case 1:
                self.results.append(x.mT[..., :1])
            case 2:
                x[..., :1] *= 0.5
            case 3:
                self.results.append(x.clone())
                x.mul_(0.9)
            case 4:
                return x.mT.contiguous().mT
            case 5:
                return x.clone().to(torch.float32).detach() * 1
            case 6:
                x = x.contiguous()
                x.view(-1)[0] = 0.25
            case 7:
                self.results.append(x.contiguous().as_strided((2,), (0,), 0) + 1)
            case 8:
                self.results.append(x.reshape(x.shape[0], -1).amax(1))
            case 9:
                return x.double().float()
        return x

    def finish(self, y, channel_dim):
        """What may follow a layer, in any order."""
        for _ in range(self.random.randint(0, 4)):
            y = self.disturb(y)
            channels = y.shape[channel_dim]
            vector = self.weight(channels).view(-1, *[1] * (y.dim() - channel_dim % y.dim() - 1))
            alike = [one for one in self.earlier if one.shape[1:] == y.shape[1:]]
            other = self.pick(
                [vector, vector, 0.7, y.cos(), y.mean(0), y[:, :1].sin(), *alike[-1:] * 3]
            )
            match self.random.randrange(8):
                case 0:
                    y = self.pick([lambda a, b: a + b, lambda a, b: b + a, torch.sub])(y, other)
                case 1:
                    y = y.add_(other, alpha=self.pick([1, 1, 2]))
                case 2:
                    y = self.pick([lambda a, b: a * b, lambda a, b: b * a])(y, other)
                case 3 | 4 if channel_dim == 1:
                    vectors = [self.weight(channels, positive=True) for _ in range(4)]
                    y = F.batch_norm(y, *(v.detach() for v in vectors[: self.pick([2, 4])]))
                case _:
                    quick = [lambda t: t * torch.sigmoid(1.702 * t), torch.tanh]
                    y = self.pick([*ACTIVATIONS.values(), *quick])(y)
        self.earlier.append(y)
        return y

    def linear(self, x):
        inputs = x.shape[-1]
        outputs = self.pick([inputs, inputs, 1, 7, 24, 50])
        bias = self.weight(outputs) if self.maybe() else None
        self.earlier.append(x)
        match self.random.randrange(4):
            case 0:
                y = x @ self.weight(outputs, inputs).T
            case 1 if bias is not None:
                y = torch.addmm(bias, x.reshape(-1, inputs), self.weight(outputs, inputs).t())
                y = self.disturb(y).reshape(*x.shape[:-1], outputs)
            case _:
                y = F.linear(x, self.weight(outputs, inputs), bias)
        return self.finish(y, -1)

    def convolve(self, x):
        is_sequence = x.dim() == 3
        x = x.mT if is_sequence else x
        inputs = x.shape[1]
        groups = self.pick([1, 1, 1, inputs, 2 - inputs % 2])
        outputs = self.pick([inputs, inputs, 9 * groups if groups < 3 else 2 * inputs, 18 * groups])
        taps = [self.pick([1, 2, 3, 3, 3]) for _ in range(x.dim() - 2)]
        dilation = self.pick([1, 1, 1, 2])
        options = {"padding": "same"}
        if not is_sequence and self.maybe():
            options = {
                "padding": [dilation * (count // 2) for count in taps],
                "stride": self.pick([1, 2, (1, 2)]),
            }
        self.earlier.append(x)
        if not is_sequence and self.maybe(0.2):
            x = F.pad(x, self.pick([(1, 2), (0, 1, 2, 0)]), value=self.pick([0, 0, 1]))
        weight = self.weight(outputs, inputs // groups, *taps)
        bias = self.weight(outputs) if self.maybe() else None
        convolve = F.conv1d if is_sequence else F.conv2d
        y = self.finish(convolve(x, weight, bias, dilation=dilation, groups=groups, **options), 1)
        return y.mT if is_sequence else y

    def pool(self, x):
        taps = self.pick([2, 3, (3, 2)])
        return F.max_pool2d(x, taps, self.pick([1, 2]), 1, ceil_mode=self.maybe(0.2))

    def norm_groups(self, x):
        x = self.disturb(self.convolve(x))
        channels = x.shape[1]
        vectors = {name: self.weight(channels) for name in ("weight", "bias") if self.maybe()}
        if self.maybe(0.2):
            return self.finish(F.instance_norm(x, eps=0.5, **vectors), 1)
        groups = self.pick([1, 2 - channels % 2, channels])
        return self.finish(F.group_norm(x, groups, eps=0.5, **vectors), 1)

    def enlarge(self, x):
        x = self.disturb(F.linear(x.movedim(1, -1), self.weight(9, x.shape[1]))).movedim(-1, 1)
        mode = self.pick(["nearest", "bilinear"])
        return self.convolve(self.disturb(F.interpolate(x, scale_factor=(1, 1.5), mode=mode)))

    def norm(self, x):
        width = x.shape[-1]
        if width < 4:  # It would only magnify the rounding of its input.
            return x
        dim = self.pick([-1, -1, -1, -1, 1])
        match self.random.randrange(4):
            case 0:
                y = F.layer_norm(
                    x, (width,), self.weight(width) if self.maybe() else None, eps=0.01
                )
            case 1:
                y = F.rms_norm(x, (width,), eps=0.01)
            case _:
                y = self.disturb(x - x.mean(dim, keepdim=True)) if self.maybe() else x
                spread = self.pick([y * y, y**2, y**4, x**2]).mean(dim, keepdim=True)
                spread = self.disturb(spread).abs() if self.maybe(0.1) else spread
                y = y * torch.rsqrt(spread + 0.01) if self.maybe() else y / (spread + 0.01).sqrt()
        return self.finish(y, -1)

    def attend(self, x):
        batch, length, width = x.shape
        features = self.pick([2, 6, 16, 20])
        heads, key_heads = self.pick([(1, 1), (3, 3), (4, 2), (3, 1)])

        def project(count):
            y = self.disturb(F.linear(x, self.weight(count * features, width)))
            return self.disturb(y.reshape(batch, length, count, features).transpose(1, 2))

        q, k, v = self.rotate(project(heads)), self.rotate(project(key_heads)), project(key_heads)
        k, v = (self.repeat(one, heads // key_heads) for one in (k, v))
        places = torch.arange(length)
        allowed = self.pick(
            [
                places[:, None] >= places,
                (places != 1)[None],
                (x[:, None, None, :, 0] < 9) & (places < 3),
            ]
        )
        bias = torch.where(
            allowed, self.weight(heads, 1, 1) * places / length, self.pick([-math.inf, -1e9])
        )
        if self.maybe():
            options = self.pick(
                [{}, {"is_causal": True}, {"attn_mask": allowed}, {"attn_mask": bias}]
            )
            y = F.scaled_dot_product_attention(q, k, v, scale=self.pick([None, 0.2]), **options)
        else:
            scores = self.disturb(q @ (self.disturb(k.mT) if heads == key_heads else k.mT) * 0.2)
            scores = self.pick([scores, scores + bias, scores.masked_fill(~allowed, -30)])
            y = self.disturb(scores.softmax(self.pick([-1, -1, -1, 1]))) @ v
        return self.linear(self.disturb(y.transpose(1, 2)).flatten(2))

    def rotate(self, x):
        if self.maybe():
            return x
        half = x.shape[-1] // 2
        angles = torch.arange(x.shape[2])[:, None] * self.weight(self.pick([1, 2 * half]))
        split = self.pick([half, half, half, 1])
        first, second = x.chunk(2, -1) if self.maybe() else (x[..., :split], x[..., split:])
        parts = self.pick([(-second, first), (-second, first), (second, -first), (-first, second)])
        return x * angles.cos() + self.disturb(torch.cat(parts, -1)) * angles.sin()

    def repeat(self, x, times):
        return self.pick(
            [
                x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2),
                x[:, None].expand(-1, times, -1, -1, -1).flatten(1, 2),
                x.repeat_interleave(times, 1),
            ]
        )


def check_graph(seed, monkeypatch):
    """Returns the steps that the graph became."""
    choices = random.Random(-seed)
    torch.manual_seed(seed)
    is_image = seed % 3 == 0
    fixed = (
        (choices.choice([1, 3, 16, 18]), 11, choices.choice([5, 12]))
        if is_image
        else (choices.choice([1, 5, 33]),)
    )

    def sample(batch, length):
        return torch.randn(batch, *([] if is_image else [length]), *fixed)

    eager = RandomGraph(seed)
    free = dict.fromkeys(range(1 if is_image else 2), Dim.AUTO)
    with torch.no_grad():
        eager(sample(3, 13))
        shapes = (free,) if seed % 5 == 0 else None  # These take much longer to export.
        program = torch.export.export(eager, (sample(3, 13),), dynamic_shapes=shapes)
    if seed % 4 == 1:
        program = program.run_decompositions()
    with monkeypatch.context() as patch:
        patch.setattr(fast_runtime, "_has_library", lambda: False)
        without_kernels = fast(program)
    module = fast(program)
    plain = pt2kit.load_module(io.BytesIO(saved(program)))
    is_eagers = seed % 4 != 1
    for sizes in ((3, 13), (2, 4), (4, 41), (1, 1), (3, 13)):
        x = sample(*sizes)
        try:
            with torch.no_grad():
                want = plain(x.clone())
        except RuntimeError:  # Export has fixed a size, or has misjudged strides.
            is_eagers &= sizes != (3, 13)
            continue
        for given in (x.clone(), x.mT.clone(memory_format=torch.contiguous_format).mT):
            assert_near(module(given), want, tolerance=1e-4)
    if is_eagers:
        assert_like_eager(without_kernels, eager, sample(3, 13), tolerance=1e-4)
        assert_like_eager(module, eager, sample(3, 13), tolerance=1e-4)
    return steps_of(module)


@pytest.mark.parametrize("part", range(4))
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_random_graphs_give_eagers_results(part, monkeypatch):
    steps = set()
    for seed in range(part * GRAPHS // 4, (part + 1) * GRAPHS // 4):
        try:
            steps.update(check_graph(seed, monkeypatch))
        except Exception as error:
            raise AssertionError(f"the graph of the seed {seed}") from error
    assert sum(name.startswith("fused.") for name in steps) >= 4
