"""Routers decide which experts each token visits. `moe_lm.experts` takes it there."""

from moe_lm.routers.all_experts import AllExperts
from moe_lm.routers.by_domain import ByDomain
from moe_lm.routers.document_pool import DocumentPool
from moe_lm.routers.interface import (
    Router,
    RouterLayer,
    Routing,
    balance_loss,
    expert_load,
    mean_over_tokens,
    sum_so_far,
)
from moe_lm.routers.loss_free import LossFree
from moe_lm.routers.top_k import TopK
from moe_lm.routers.tree import Tree

__all__ = [
    "AllExperts",
    "ByDomain",
    "DocumentPool",
    "LossFree",
    "Router",
    "RouterLayer",
    "Routing",
    "TopK",
    "Tree",
    "balance_loss",
    "expert_load",
    "mean_over_tokens",
    "sum_so_far",
]
