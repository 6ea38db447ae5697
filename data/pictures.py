"""One image file as a square of colour pixels. Importing this needs Pillow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "PPM", "WEBP")  # for some others, Pillow starts a program


def check_header(file: str) -> None:
    """Refuse a file that does not open as an image, without decoding it."""
    with _opened(file):
        pass


def read_square(file: str, size: int, augment: bool) -> Tensor:
    """An image as bytes [3, size, size]."""
    with _opened(file) as image:
        image.draft(None, (2 * size, 2 * size))  # a large JPEG decodes much faster at a smaller scale
        square = _square(_in_colour(ImageOps.exif_transpose(image)), size, augment)
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)


@contextmanager
def _opened(file: str) -> Iterator[Any]:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file} cannot be read as an image ({error}): replace it, or move it away") from None


def _in_colour(image: Any) -> Any:
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if "A" in image.getbands() or "transparency" in image.info:  # as a viewer shows it
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _square(image: Any, size: int, augment: bool) -> Any:
    """The largest central square. With `augment`, 70% to 100% of its side from anywhere, mirrored half the time."""
    zoom, across, down, mirror = torch.rand(4).tolist() if augment else (0.0, 0.5, 0.5, 0.0)
    side = min(image.size) * (1 - 0.3 * zoom)
    left, top = across * (image.width - side), down * (image.height - side)
    box = left, top, min(left + side, image.width), min(top + side, image.height)
    square = image.resize((size, size), Image.Resampling.BILINEAR, box)
    return ImageOps.mirror(square) if mirror > 0.5 else square
