"""Which grouped matmul and which attention a model runs."""

from collections.abc import Callable

from jaxtyping import Array

from moe_lm.attention.plain import causal_attention
from moe_lm.config import TransformerConfig
from moe_lm.experts import cpu
from moe_lm.experts.swiglu import Kernel


def expert_kernel(config: TransformerConfig) -> Kernel:
    return cpu.grouped_swiglu


def attention_kernel(config: TransformerConfig) -> Callable[..., Array]:
    return causal_attention


def check_kernels(config: TransformerConfig, seq_len: int) -> None:
    """The CPU's kernels are covered by the tests, and need no check at start-up."""
