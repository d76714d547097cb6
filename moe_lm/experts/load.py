"""What is logged of the experts' load."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from lm_core.statistics import Statistics, StepTotal, in_order

NO_EXPERT = -1
"""Pads the rows of layers that have fewer experts than others."""


def summarize_load(layers: dict[str, Any]) -> Statistics:
    """The load `[sparse layers, experts]`, and its extremes as multiples of an even share."""
    if not layers:
        return {}
    numbers, loads = zip(*in_order(layers), strict=True)
    relative, most = jnp.concatenate([load * len(load) for load in loads]), max(map(len, loads))
    summary = {
        "experts/layers": jnp.array(numbers, jnp.float32),
        "experts/load": jnp.stack([jnp.pad(load, (0, most - len(load)), constant_values=NO_EXPERT) for load in loads]),
        "experts/max_load": relative.max(),
        "experts/min_load": relative.min(),
        "experts/dead": jnp.sum(relative == 0, dtype=jnp.float32),
    }
    return {StepTotal(name): value for name, value in summary.items()}


def dead_expert_warnings(statistics: dict[str, np.ndarray]) -> list[str]:
    return [
        f"Dead experts in layer {layer:.0f}: {np.flatnonzero(load == 0).tolist()} got no tokens. "
        "If that lasts, raise the router's balance_coefficient or lower the learning rate."
        for layer, load in zip(statistics.get("experts/layers", ()), statistics.get("experts/load", ()), strict=False)
        if not load.all()
    ]
