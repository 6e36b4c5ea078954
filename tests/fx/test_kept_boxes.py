"""A program with torchvision's ``nms`` answers for one box or none, or its save is refused."""

import io
import re

import pytest
import torch
from support import TORCH, saved, stock_load, stock_saved
from torch import nn

import pt2kit
from pt2kit.errors import UnsupportedError

try:
    import torchvision  # noqa: F401
except (ImportError, RuntimeError):  # It claims what torchvision's does, and suppresses nothing.
    LIBRARY = torch.library.Library("torchvision", "FRAGMENT")
    LIBRARY.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    LIBRARY.impl("nms", lambda dets, scores, _: scores.argsort(descending=True), "CPU")

    @torch.library.register_fake("torchvision::nms", lib=LIBRARY)
    def _(dets, scores, iou_threshold):
        return dets.new_empty(torch.library.get_ctx().new_dynamic_size(min=2), dtype=torch.long)


pytestmark = pytest.mark.filterwarnings("ignore:`create_unbacked_symint` is deprecated")
BOXES = torch.arange(4.0)[:, None] * 10 + torch.tensor([0, 0, 5, 5])
SCORES = [torch.tensor([0.9, 0.8, 0.7, 0.6]) * (torch.arange(4) < n) for n in (4, 1, 0)]


def kept(boxes, scores):
    sure = scores > 0.5
    return boxes[sure][torch.ops.torchvision.nms(boxes[sure], scores[sure], 0.5)]


def is_empty(boxes):
    return boxes.numel() == 0


def or_else(boxes, fallback):
    return boxes if boxes.shape[0] else fallback


class Plain(nn.Module):
    def forward(self, boxes, scores):
        return kept(boxes, scores)


class WithHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(4, 3), nn.ReLU())

    def refine(self, found):
        count = found.shape[0]
        return self.head(found).view(count, 3, 1).squeeze(2) + torch.ones(count, 1)

    def forward(self, boxes, scores):
        if boxes.shape[0] > 100:  # It comes before nms.
            boxes = boxes / 2
        with torch.no_grad():
            found = kept(boxes, scores)
        best = found[:3] if TORCH >= (2, 10) else found  # Before, that does not export.
        return self.refine(best), torch.relu(found.sum(0)).neg(), found.shape[0]


class Branch(nn.Module):
    def forward(self, boxes, scores):
        found = kept(boxes, scores)
        count = found.size(0) - 1
        if count:
            found = found * 2
        return found


class InHelper(nn.Module):
    def forward(self, boxes, scores):
        found = kept(boxes, scores)
        return boxes if is_empty(found) else found


class WithoutNodes(nn.Module):
    def forward(self, boxes, scores):
        return or_else(kept(boxes, scores), boxes)


class Mean(nn.Module):
    def forward(self, found):
        divisor = max(found.shape[0], 1)
        return found.sum(0) / divisor


class InSubmodule(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = Mean()

    def forward(self, boxes, scores):
        return self.mean(kept(boxes, scores))


class Hidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.finish = or_else

    def forward(self, boxes, scores):
        return self.finish(kept(boxes, scores), boxes)


class First(nn.Module):
    def forward(self, boxes, scores):
        return kept(boxes, scores)[:1]


class Rest(nn.Module):
    def forward(self, boxes, scores):
        return kept(boxes, scores)[1:]


class Squeezed(nn.Module):
    def forward(self, boxes, scores):
        return kept(boxes, scores).squeeze()


def exported(model, **options):
    return torch.export.export(model, (BOXES, SCORES[0]), **options)


@pytest.mark.parametrize(("kind", "strict"), [(Plain, False), (Plain, True), (WithHead, False)])
def test_it_answers_for_many_boxes_one_and_none(kind, strict):
    program = exported(model := kind(), strict=strict)
    data = saved(program, examples=True)
    again = saved(loaded := pt2kit.load(io.BytesIO(data)))
    modules = loaded.module(), pt2kit.load_module(io.BytesIO(again)), stock_load(data).module()
    for scores in SCORES:
        for module in modules:
            torch.testing.assert_close(module(BOXES, scores), model(BOXES, scores))
    assert pt2kit.fingerprint(program) == pt2kit.fingerprint(io.BytesIO(data))


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Branch, r"test_kept_boxes.py:\d+ may decide on the size count"),
        (InHelper, r"the size boxes.numel\(\)"),
        (WithoutNodes, r"the size boxes.shape\[0\]"),
        (InSubmodule, r"the size found.shape\[0\]"),
        (Hidden, "calls self.finish, of unknown code"),
        (First, "node 'slice.*other sizes"),
        (Rest, "node 'slice.*other sizes"),
        (Squeezed, "node 'squeeze.*other sizes"),
    ],
)
def test_what_may_have_relied_on_two_boxes_is_refused(kind, reason, tmp_path):
    with pytest.raises(UnsupportedError, match=f"at least two boxes.*{reason}.*register_fake"):
        pt2kit.save(exported(kind()), tmp_path / "a.pt2")
    assert not list(tmp_path.iterdir())


def test_the_remedy_of_a_refusal_works():
    with pytest.raises(UnsupportedError, match="decomposed") as refusal:
        saved(exported(Plain()).run_decompositions({}))
    call = re.search(r"torch\.library\.register_fake.*=True", refusal.value.args[0])[0]
    with torch.library._scoped_library("torchvision", "FRAGMENT") as library:
        eval(f"{call}, lib=library)", {"torch": torch, "library": library})
        program = exported(Plain()).run_decompositions({})
    module = pt2kit.load_module(io.BytesIO(saved(program)))
    assert [len(module(BOXES, scores)) for scores in SCORES] == [4, 1, 0]


def test_a_loaded_program_keeps_the_assertion_that_it_came_with():
    loaded = pt2kit.load(io.BytesIO(stock_saved(exported(WithoutNodes()))))
    with pytest.raises(RuntimeError, match=">= 2"):
        pt2kit.load_module(io.BytesIO(saved(loaded)))(BOXES, SCORES[2])
