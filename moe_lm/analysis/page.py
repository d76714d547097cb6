"""Draws the report. Charts are HTML and SVG, so the browser's fonts set every name and autoescape covers them all."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lm_core.runs.load_picture import load_colours, load_key

GENERATOR = "Written by octavo routing"

# Okabe and Ito's colours with grey for black, and Paul Tol's bright ones. Both were designed for the colour-blind.
EXPERT_COLOURS = ["#e69f00", "#56b4e9", "#009e73", "#f0e442", "#0072b2", "#d55e00", "#cc79a7", "#dddddd"]
DOMAIN_COLOURS = ["#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#bbbbbb"]
MOST_BARS = 112
"""Past this many bars in a chart, or past the domains' colours, shares are drawn as a heat map."""
MOST_BUTTONS = 16
"""A choice among more layers or experts than this is a menu."""


def render_page(title: str, figures: dict[str, Any], shown: list[int], excerpts: dict[str, Any]) -> str:
    """`shown` has the model's own numbers for the layers to show in detail, in the order that `excerpts` has them."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("moe_lm.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.filters.update(percent=percent, bits=bits, heat=heat, thousands="{:,}".format)
    environment.globals.update(ticks=ticks, spaced=spaced, most_buttons=MOST_BUTTONS)
    domains, by_number = figures["domains"], {layer["layer"]: layer for layer in figures["layers"]}
    colours = dict(zip(domains, DOMAIN_COLOURS, strict=False)) if len(domains) <= len(DOMAIN_COLOURS) else {}
    return environment.get_template("page.html").render(
        figures,
        title=title,
        generator=GENERATOR,
        shown=[by_number[layer] for layer in shown],
        excerpts=excerpts,
        expert_colours=EXPERT_COLOURS,
        domain_colours=colours,
        heat_key=load_key(figures["num_experts"]),
        draw_bars=colours and figures["num_experts"] * max(3.5, len(domains)) <= MOST_BARS,
    )


def percent(share: float | None, digits: int = 1) -> str:
    return "n/a" if share is None else f"{share:.{digits}%}"


def bits(value: float, digits: int = 3) -> str:
    return f"{value:z.{digits}f}"


def ticks(largest: float) -> list[float]:
    """At most six round numbers, from 0 to `largest` or just past it."""
    largest = max(largest, 0.01)
    power = 10 ** math.floor(math.log10(largest / 5))
    step = next(size * power for size in (1, 2, 5, 10) if 5 * size * power >= largest)
    return [round(step * count, 10) for count in range(math.ceil(largest / step - 1e-9) + 1)]


def spaced(numbers: Sequence[int], gap: float) -> list[int]:
    """Those of the rising `numbers` that an axis can label, if labels must be `gap` apart."""
    kept = [numbers[0]]
    for number in numbers:
        if number - kept[-1] >= gap:
            kept.append(number)
    return kept


def heat(shares: Sequence[float], even: float, num_experts: int) -> list[str]:
    return [f"#{colour.tobytes().hex()}" for colour in load_colours(np.array(shares) / even, num_experts)]
