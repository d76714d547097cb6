"""Which grouped matmul and which attention a model runs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_lm.config import TransformerConfig
from moe_lm.kernels import cpu, flash, gpu
from moe_lm.kernels.attention import causal_attention
from moe_lm.kernels.dispatch import Kernel


def platform(config: TransformerConfig) -> str:
    chosen = jax.default_backend() if config.kernel == "auto" else config.kernel
    return chosen if chosen in ("gpu", "tpu") else "cpu"


def expert_kernel(config: TransformerConfig) -> Kernel:
    if platform(config) == "tpu" and config.compute_dtype != jnp.float16:  # Megablox has no float16.
        from moe_lm.experts import tpu  # Pallas is slow to import.

        return tpu.grouped_swiglu
    return cpu.grouped_swiglu if platform(config) == "cpu" else gpu.grouped_swiglu


def attention_kernel(config: TransformerConfig) -> Callable[..., Array]:
    """Flash attention works in half precision, so a float32 model keeps the plain path and its exact results."""
    if platform(config) == "tpu" and config.compute_dtype == jnp.bfloat16:
        return functools.partial(flash.flash_attention, kernel=flash.splash)
    if platform(config) == "gpu" and config.compute_dtype != jnp.float32 and config.head_size <= _largest_cudnn_head():
        return functools.partial(flash.flash_attention, kernel=flash.cudnn)
    return causal_attention


def _largest_cudnn_head() -> int:
    """cuDNN's attention needs an NVIDIA card from Ampere on."""
    device = jax.local_devices()[0]
    return 128 if device.device_kind.startswith("NVIDIA") and float(device.compute_capability) >= 8 else 0


def check_kernels(config: TransformerConfig, seq_len: int) -> None:
    """The CPU's kernels are covered by the tests, and need no check at start-up."""
    if platform(config) != "cpu":
        from moe_lm.kernels.check import check

        check(config, seq_len)
