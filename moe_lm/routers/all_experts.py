"""Every expert on every token while training, and the top k at inference."""

from dataclasses import dataclass

from jaxtyping import Array, Float

from lm_core.model import Inputs, Mode
from moe_lm.routers.interface import RouterLayer, Routing
from moe_lm.routers.top_k import TopK


@dataclass(frozen=True, kw_only=True)
class AllExperts(TopK):
    def experts_per_token(self, num_experts: int, top_k: int, mode: Mode) -> int:
        return num_experts if mode.training else top_k

    def route(self, layer: RouterLayer, x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode) -> Routing:
        logits = self.logits(layer, x)
        k = self.experts_per_token(layer.num_experts, layer.top_k, mode)
        everyone = self.choose(logits, k, inputs, ranking=logits)
        # Training's load is even by construction. What needs balancing is the load at inference.
        sparse = self.choose(logits, layer.top_k, inputs, ranking=logits)
        return sparse._replace(experts=everyone.experts, weights=everyone.weights)
