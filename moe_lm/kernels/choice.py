"""Which grouped matmul and which attention a model runs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_lm.kernels import cpu, flash, gpu
from moe_lm.kernels.attention import causal_attention
from moe_lm.kernels.dispatch import Kernel
from moe_lm.kernels.exchange import run_experts
from moe_lm.kernels.experts import Experts
from moe_lm.kernels.few import has_few_choices, run_one_by_one
from moe_lm.sizes import Sizes


def platform(config: Sizes) -> str:
    chosen = jax.default_backend() if config.kernel == "auto" else config.kernel
    return chosen if chosen in ("gpu", "tpu") else "cpu"


def expert_kernel(config: Sizes) -> Kernel:
    if platform(config) == "tpu" and config.compute_dtype != jnp.float16:  # Megablox has no float16.
        from moe_lm.kernels import tpu  # Pallas is slow to import.

        return tpu.grouped_experts
    return cpu.grouped_experts if platform(config) == "cpu" else gpu.grouped_experts


def attention_kernel(config: Sizes) -> Callable[..., Array]:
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


def mix_experts(
    config: Sizes,
    x: Float[Array, "batch length dim"],
    choices: Int[Array, "batch length k"],
    weights: Float[Array, "batch length k"],
    experts: Experts,
) -> Float[Array, "batch length dim"]:
    """The weighted sum of each token's experts. Negative choices are padding."""
    if has_few_choices(choices, config.num_experts):
        return run_one_by_one(x, choices, weights, experts)
    return run_experts(x, choices, weights, experts, expert_kernel(config))
