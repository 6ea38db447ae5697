"""A bar chart of each device's peak memory. Pillow draws it, as matplotlib takes a second to import."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont
from tensorboard.compat.proto.summary_pb2 import Summary

from balanced.memory.meters import imbalance
from balanced.training.throughput import MIB

_WIDTH, _MARGIN, _TOP, _ROW = 600, 16, 92, 40
_BAR_START, _BAR_LENGTH = 130, 290
_OVERFULL = 1.5  # times the mean
_ORANGE, _BLUE = "#d55e00", "#0072b2"


def memory_picture(peaks: Sequence[int]) -> Summary.Image:
    """Bars that start at zero, under the figures by which runs are compared."""
    image = Image.new("RGB", (_WIDTH, _TOP + _ROW * len(peaks)), "white")
    draw, font, largest = ImageDraw.Draw(image), ImageFont.load_default(22), max(peaks)
    draw.text((_MARGIN, 8), f"Largest peak: {largest / MIB:,.2f} MiB", "black", ImageFont.load_default(32))
    draw.text((_MARGIN, 50), f"Imbalance {imbalance(peaks):.2f}" if len(peaks) > 1 else "One device", "black", font)
    mean = sum(peaks) / len(peaks)
    full = max(largest, 3 * mean, 1)  # or an even run would fill every bar, and look fuller than an uneven one
    for i, peak in enumerate(peaks):
        top, end = _TOP + _ROW * i, _BAR_START + round(_BAR_LENGTH * peak / full)
        draw.text((_MARGIN, top), f"device {i}", "black", font)
        draw.rectangle((_BAR_START, top, end, top + 28), _ORANGE if peak > _OVERFULL * mean else _BLUE)
        draw.text((end + 8, top), f"{peak / MIB:,.2f} MiB", "black", font)
    image.save(png := io.BytesIO(), "PNG")
    return Summary.Image(height=image.height, width=image.width, colorspace=3, encoded_image_string=png.getvalue())
