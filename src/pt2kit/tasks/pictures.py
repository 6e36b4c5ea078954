"""Pictures as tensors, with Pillow alone."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pt2kit.errors import InputError
from pt2kit.tasks.card import ImageSteps
from pt2kit.tasks.optional import optional_module


def open_picture(given: Any) -> Any:
    """Make an upright RGB picture of a path, a binary file or one of Pillow's images."""
    image = optional_module("PIL.Image", "pillow")
    try:
        if isinstance(given, image.Image):
            return _upright_rgb(given)
        with image.open(given) as picture:
            return _upright_rgb(picture)
    except (OSError, image.DecompressionBombError) as error:
        raise InputError(f"The picture cannot be read: {str(error).rstrip('.')}.") from error


def _upright_rgb(picture: Any) -> Any:
    from PIL import Image, ImageOps

    upright = ImageOps.exif_transpose(picture)
    # Pillow would clip wider numbers at 255, which makes nearly every pixel white.
    if upright.mode.startswith("I;16"):
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    elif upright.mode in ("I", "F"):
        raise InputError(
            "The picture has 32-bit numbers, whose range is not known.",
            "Save it with 8 or 16 bits.",
        )
    return upright.convert("RGB")


def pixels_of(picture: Any, steps: ImageSteps) -> torch.Tensor:
    """Make a tensor of channels, height and width."""
    if isinstance(steps.resize, int):
        width, height = (int(steps.resize * edge / min(picture.size)) for edge in picture.size)
    else:
        height, width = steps.resize
    most = optional_module("PIL.Image", "pillow").MAX_IMAGE_PIXELS
    if most is not None and width * height > most:
        raise InputError(
            f"The picture would be resized to {width:,} by {height:,} pixels.", "Crop it first."
        )
    rounded: Any = round if steps.rounds_margin else int
    top = rounded((height - steps.crop[0]) / 2)
    left = rounded((width - steps.crop[1]) / 2)
    resized = picture.resize((width, height), steps.resample)
    cropped = resized.crop((left, top, left + steps.crop[1], top + steps.crop[0]))
    values = np.asarray(cropped) * steps.scale + steps.shift
    return torch.from_numpy(values).float().permute(2, 0, 1).contiguous()
