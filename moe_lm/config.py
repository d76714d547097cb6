"""The transformer's config: its sizes, its parts, and the layers that differ from the others."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, Self

import flax.linen as nn
import numpy as np

from lm_core.errors import require
from lm_core.model import Declared, ModelConfig, Variables
from lm_core.settings import Settings
from lm_core.statistics import Statistics
from moe_lm.attention.interface import Attention
from moe_lm.block import Block, Parts
from moe_lm.experts.interface import Expert, SwiGLU
from moe_lm.experts.load import dead_expert_warnings, summarize_load
from moe_lm.kernels.check import check_kernels
from moe_lm.model import Transformer
from moe_lm.routers.interface import Router
from moe_lm.routers.top_k import TopK
from moe_lm.sizes import Sizes
from moe_lm.upcycling import require_same_architecture, upcycle


@dataclass(frozen=True, kw_only=True)
class Override(Settings):
    """What some layers have in place of the model's own parts and sizes. Later overrides win."""

    layers: tuple[int, ...]
    """Numbers from 0. Negative ones count from the end."""
    block: Block | None = None
    attention: Attention | None = None
    router: Router | None = None
    expert: Expert | None = None
    num_heads: int | None = None
    num_kv_heads: int | None = None
    sliding_window: int | None = None
    rope_base: float | None = None
    num_experts: int | None = None
    top_k: int | None = None
    expert_dim: int | None = None
    shared_expert_dim: int | None = None

    @property
    def changes(self) -> dict[str, Any]:
        """A dense layer has no shared expert to inherit."""
        given = {name: value for name, value in vars(self).items() if value is not None and name != "layers"}
        return {"shared_expert_dim": 0, **given} if self.num_experts == 1 else given


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(Sizes):
    block: Block = field(default_factory=Block)
    attention: Attention = field(default_factory=Attention)
    router: Router = field(default_factory=TopK)
    expert: Expert = field(default_factory=SwiGLU)
    overrides: tuple[Override, ...] = ()
    """Layers that differ from the others."""

    def validate(self) -> None:
        super().validate()
        for layer in (layer for override in self.overrides for layer in override.layers):
            require(
                -self.num_layers <= layer < self.num_layers,
                f"model.overrides names layer {layer}, but model.num_layers is {self.num_layers}.",
            )
        if self.overrides:
            _layers(self)  # Each validates itself.

    @property
    def layers(self) -> tuple[Self, ...]:
        """Each layer's own config."""
        return _layers(self) if self.overrides else (self,) * self.num_layers

    @property
    def declared(self) -> Declared:
        """Variables do not depend on the kernel, and an accelerator's is not traced before it has been checked."""
        return super().declared if self.kernel == "cpu" else replace(self, kernel="cpu").declared

    def build(self) -> nn.Module:
        parts = (Parts(layer, layer.block, layer.attention, layer.router, layer.expert) for layer in self.layers)
        return Transformer(self, tuple(parts))

    def shrunk(self, max_layers: int) -> Self:
        """Every kind of layer stays, and so do the numbers of heads and experts, which parts often depend on."""

        def smaller(layer: Self) -> dict[str, Any]:
            window = layer.sliding_window and min(layer.sliding_window, 12)
            return {"expert_dim": 16, "shared_expert_dim": min(layer.shared_expert_dim, 16), "sliding_window": window}

        def as_override(number: int, layer: Self) -> Override:
            names = Override.__dataclass_fields__.keys() - {"layers"}
            return Override(layers=(number,), **{name: getattr(layer, name) for name in names} | smaller(layer))

        firsts = {self.layers.index(layer) for layer in self.layers}
        layers = [layer for number, layer in enumerate(self.layers) if number < max_layers or number in firsts]
        overrides = tuple(as_override(*numbered) for numbered in enumerate(layers)) if self.overrides else ()
        sizes = {"dim": 32, "head_dim": 8, "num_layers": len(layers), **smaller(self)}
        return replace(self, overrides=overrides, kernel="cpu", **sizes)

    def flops_per_token(self, seq_len: int) -> int:
        attention = sum(layer.attention.flops_per_token(layer, seq_len) for layer in self.layers)
        return super().flops_per_token(seq_len) + round(attention)

    def inherit(self, parent: ModelConfig, weights: Variables, fresh: Variables) -> Variables:
        if isinstance(parent, Sizes):
            require_same_architecture(self, parent)
            weights = upcycle(self, weights, fresh)
        return super().inherit(parent, weights, fresh)

    def check_kernels(self, seq_len: int) -> None:
        for layer in dict.fromkeys(self.layers):
            if type(layer.expert) is not SwiGLU:
                layer.expert.require_elementwise()
            check_kernels(layer, layer.expert, seq_len)

    def summarize(self, intermediates: dict[str, dict[str, Any]]) -> Statistics:
        return summarize_load(intermediates.get("load", {}))

    def diagnose(self, statistics: dict[str, np.ndarray]) -> list[str]:
        return dead_expert_warnings(statistics)


@functools.cache
def _layers(config: TransformerConfig) -> Any:
    changes: list[dict[str, Any]] = [{} for _ in range(config.num_layers)]
    for override in config.overrides:
        for layer in override.layers:
            changes[layer] |= override.changes
    return tuple(replace(config, overrides=(), **layer) for layer in changes)
