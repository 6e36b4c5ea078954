"""Saves a detector with torchvision's operators, and its eager answers. It runs as a program."""

import sys
from pathlib import Path

import torch
from torch import nn
from torchvision.ops import nms, roi_align

import pt2kit


class Detector(nn.Module):
    """It proposes a box around each bright cell, and classifies those that nms keeps."""

    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(3, 4, 3, padding=1)
        self.head = nn.Linear(16, 3)
        corners = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0)).flip(1) * 4
        self.register_buffer("anchors", torch.cat([corners - 4, corners + 8], 1))

    def forward(self, picture):
        scores = nn.functional.avg_pool2d(picture.mean(1), 4).flatten()
        sure = scores > 0.5
        boxes = self.anchors[sure][nms(self.anchors[sure], scores[sure], 0.3)]
        regions = roi_align(self.features(picture), [boxes], 2)
        return torch.cat([boxes, self.head(regions.flatten(1))], 1)


def picture_with(*corners):
    picture = torch.rand(1, 3, 32, 32) / 4
    for row, column in corners:
        picture[..., row : row + 8, column : column + 4] += 0.7
    return picture


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    model = Detector().eval().requires_grad_(False)
    pictures = [picture_with(), picture_with((8, 8)), picture_with((0, 0), (12, 16), (24, 4))]
    program = torch.export.export(model, (pictures[2],))
    pt2kit.save(program, folder / "packed.pt2", cpp=True, libraries=True, examples=True)
    pt2kit.save(program, folder / "bare.pt2", cpp=True)
    torch.save([(picture, model(picture)) for picture in pictures], folder / "answers.pt")
