"""The transformer's sizes, which every part can read."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from lm_core.errors import require
from lm_core.model import ModelConfig

LIMITS = {"dim": 2**20, "head_dim": 2**16, "num_layers": 1024, "num_experts": 2**16}
"""Past these, even tracing a model to find its size would take minutes."""


@dataclass(frozen=True, kw_only=True)
class Sizes(ModelConfig):
    dim: int = 128
    """Width of the residual stream."""
    num_layers: int = 4
    """Blocks of attention and experts."""
    num_heads: int = 4
    """Query heads."""
    num_kv_heads: int = 2
    """Key and value heads, each shared by a group of query heads."""
    head_dim: int | None = None
    """Size of a head; by default `dim / num_heads`."""
    expert_dim: int = 448
    """Hidden width of each expert."""
    num_experts: int = 8
    """Experts per layer. With 1 there is no router, `top_k` is ignored, and the model is dense Mistral."""
    top_k: int = 2
    """Experts that each token visits."""
    shared_expert_dim: int = 0
    """Hidden width of an expert that every token visits besides its `top_k` (Dai et al., 2024). 0 is none."""
    sliding_window: int | None = None
    """Tokens that a position attends to, itself included. A run that leaves it unset records `data.seq_len`, so
    that long samples never meet a distance that training did not. With `init_from` it keeps the parent's, if longer."""
    rope_base: float = 1e6
    """Base of the rotary embedding's wavelengths."""
    norm_epsilon: float = 1e-5
    """Added to the mean square in RMSNorm."""
    tie_embeddings: bool = False
    """Whether the head is the embedding table."""
    init_std: float = 0.02
    """Standard deviation of the initial weights."""
    dropout: float = 0.0
    """Share of each block's outputs dropped in training."""
    remat: bool = False
    """Whether the backward pass computes each block again, to save memory."""
    kernel: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """Whose grouped matmul and attention to use; by default the platform's. "cpu" runs anywhere."""

    def validate(self) -> None:
        self.require_positive("dim", "num_layers", "num_heads", "num_kv_heads", "head_dim", "expert_dim")
        self.require_positive("num_experts", "top_k", "sliding_window", "rope_base", "norm_epsilon", "init_std")
        for name, limit in LIMITS.items():
            require((getattr(self, name) or 0) <= limit, f"model.{name} can be at most {limit:,}.")
        self.require_nonnegative("shared_expert_dim")
        require(
            self.num_experts > 1 or not self.shared_expert_dim,
            "A dense model has no shared expert. Set model.shared_expert_dim=0, and widen model.expert_dim.",
        )
        require(0 <= self.dropout < 1, f"model.dropout must be at least 0 and below 1, not {self.dropout}.")
        require(
            self.head_dim or self.dim % self.num_heads == 0,
            f"model.dim={self.dim} must be a multiple of model.num_heads={self.num_heads}, or set model.head_dim.",
        )
        require(self.head_size % 2 == 0, f"RoPE needs an even head size, not {self.head_size}. Change model.dim.")
        require(
            self.num_heads % self.num_kv_heads == 0,
            f"model.num_heads={self.num_heads} must be a multiple of model.num_kv_heads={self.num_kv_heads}.",
        )
        require(
            self.num_experts == 1 or self.top_k <= self.num_experts,
            f"model.top_k={self.top_k} cannot exceed model.num_experts={self.num_experts}.",
        )

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.num_heads

    @property
    def attention_window(self) -> int | None:
        return self.sliding_window

    def resolve(self, vocab_size: int, seq_len: int) -> Self:
        return replace(super().resolve(vocab_size, seq_len), sliding_window=self.sliding_window or seq_len)
