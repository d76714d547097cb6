"""Routers decide which experts each token visits. `moe_lm.experts` takes it there."""

from moe_lm.routers.interface import Router, RouterLayer, Routing, expert_load, mean_over_tokens
from moe_lm.routers.top_k import TopK

__all__ = ["Router", "RouterLayer", "Routing", "TopK", "expert_load", "mean_over_tokens"]
