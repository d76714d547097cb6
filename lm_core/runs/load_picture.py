"""The experts' load as a heat map, with its axes and its key drawn in. The routing page uses the same colours."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageDraw, ImageFont

T = TypeVar("T")

RAMP = {
    -3: (67, 147, 195),
    0: (247, 247, 247),
    1: (254, 217, 118),
    2: (253, 141, 60),
    3: (227, 26, 28),
    4: (158, 0, 72),
    5: (96, 0, 110),
    7: (10, 0, 40),
}
"""A colour for each doubling of an even share. Blue is less, and more runs from yellow through red to black."""
UNUSED = (150, 150, 150)

# TensorBoard shrinks a picture to the width of its card, about 330 pixels, so everything is drawn at twice that size.
WIDTH, HEIGHT, FONT_SIZE = 660, 400, 20
LEFT, TOP, RIGHT, BOTTOM = 64, 58, 640, 300
"""The edges of the grid of cells."""


def load_colours(times_even: Float[np.ndarray, "*shape"], num_experts: int) -> UInt8[np.ndarray, "*shape 3"]:
    """Colours for shares given as multiples of an even share. The scale ends only where one expert takes everything."""
    doublings = np.log2(np.maximum(times_even, 1e-9))
    doublings = np.where(doublings > 0, doublings * min(1, max(RAMP) / math.log2(max(num_experts, 2))), doublings)
    channels = [np.interp(doublings, list(RAMP), channel) for channel in zip(*RAMP.values(), strict=True)]
    return np.where((times_even > 0)[..., None], np.stack(channels, axis=-1).round(), UNUSED).astype(np.uint8)


def load_key(num_experts: int) -> dict[str, float]:
    """The multiples of an even share that a key shows, by their labels."""
    stride = max(1, math.ceil(math.log2(num_experts) / 7))
    above = {f"{2**power}x": 2.0**power for power in range(stride, num_experts.bit_length(), stride)}
    return {"none": 0, "1/8": 1 / 8, "1/2": 1 / 2, "even": 1, **above}


def load_picture(loads: dict[int, Float[np.ndarray, " experts"]]) -> Image.Image:
    """One row per layer, under the layer's own number, and one column per expert."""
    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(FONT_SIZE)

    def write(x: float, y: float, text: str, anchor: str = "mm", fill: str = "black") -> None:
        for shift in (0, 1):  # Bold, since the browser drops pixels as it shrinks the picture.
            draw.text((x + shift, y), text, fill, font, anchor)

    num_experts = max(map(len, loads.values()))
    width, height = (RIGHT - LEFT) / num_experts, (BOTTOM - TOP) / len(loads)
    for row, load in enumerate(loads.values()):
        colours = load_colours(load * len(load), num_experts)
        left, top, right, bottom = map(
            round, (LEFT, TOP + row * height, LEFT + len(load) * width, TOP + (row + 1) * height)
        )
        cells = Image.fromarray(colours[None]).resize((right - left, max(1, bottom - top)), Image.Resampling.NEAREST)
        image.paste(cells, (left, top))
        if width >= 2.5 * FONT_SIZE and height >= FONT_SIZE:
            for expert, share in enumerate(load):
                ink = "white" if share * len(load) > 6 else "black"
                write(LEFT + (expert + 0.5) * width, TOP + (row + 0.5) * height, f"{share:.0%}", fill=ink)

    write((LEFT + RIGHT) / 2, 14, "expert")
    for expert in _labelled(range(num_experts), width, 2.5 * FONT_SIZE):
        write(LEFT + (expert + 0.5) * width, TOP - 16, str(expert))
    write(LEFT - 12, TOP - 30, "layer", "rm")
    for row, layer in _labelled(list(enumerate(loads)), height, FONT_SIZE):
        write(LEFT - 12, TOP + (row + 0.5) * height, str(layer), "rm")

    key = load_key(num_experts)
    width = (RIGHT - LEFT) / len(key)
    write((LEFT + RIGHT) / 2, BOTTOM + 22, "load, as a multiple of an even share")
    for place, (text, colour) in enumerate(zip(key, load_colours(np.array([*key.values()]), num_experts), strict=True)):
        draw.rectangle(
            (LEFT + place * width, BOTTOM + 40, LEFT + (place + 1) * width, BOTTOM + 64), tuple(colour), "grey"
        )
        write(LEFT + (place + 0.5) * width, BOTTOM + 80, text)
    return image


def _labelled(items: Sequence[T], size: float, room: float) -> Sequence[T]:
    """Every first, second or fourth item, and so on, so that labels of `room` pixels do not touch."""
    return items[:: 2 ** max(0, math.ceil(math.log2(room / size)))]
