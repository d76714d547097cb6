"""Mixed precision: matmuls read narrow operands and add up in float32."""

import functools
import pathlib

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float


@functools.cache
def fastest_dtype() -> str:
    """bfloat16 where the hardware multiplies it natively. Emulated, it is slower than float32."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        cpuinfo = pathlib.Path("/proc/cpuinfo")
        native = cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()
    else:
        native = device.platform == "tpu" or float(getattr(device, "compute_capability", "0")) >= 8
    return "bfloat16" if native else "float32"


def contract(subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    """An einsum in the precision of `a`, with a float32 result."""
    # Accelerators round float32 operands unless told not to.
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b.astype(a.dtype), precision=precision, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(
    x: Float[Array, "*rows inputs"], weight: Float[Array, "outputs inputs"], dtype: DTypeLike | None = None
) -> Float[Array, "*rows outputs"]:
    """`x @ weight.T` in the precision of `x`. The result has `dtype`, by default that of `x`."""
    return contract("...i,oi->...o", x, weight).astype(dtype or x.dtype)


def _matmul_forward(x: Array, weight: Array, dtype: DTypeLike | None) -> tuple[Array, tuple[Array, Array]]:
    return matmul(x, weight, dtype), (x, weight)


def _matmul_backward(_: DTypeLike | None, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    # Autodiff would run both products in float32, and then round the weight's gradient to the narrow type.
    x, weight = saved
    dy = dy.astype(x.dtype)
    dx = contract("...o,oi->...i", dy, weight)
    dweight = _sum_of_outer_products(dy.reshape(-1, dy.shape[-1]), x.reshape(-1, x.shape[-1]))
    return dx.astype(x.dtype), dweight.astype(weight.dtype)


def _sum_of_outer_products(a: Float[Array, "rows m"], b: Float[Array, "rows n"]) -> Float[Array, "m n"]:
    """`a.T @ b`. XLA's fastest CPU kernels take no transposed left operand, so they get a transposed copy."""
    (rows, m), n = a.shape, b.shape[1]
    is_worth_it = a.dtype != jnp.float32 or rows * max(m, n) >= 2**21
    if jax.default_backend() != "cpu" or not is_worth_it:
        return contract("rm,rn->mn", a, b)
    if rows * n + m * n < rows * m:
        return jax.lax.optimization_barrier(_sum_of_outer_products(b, a)).T
    return contract("mr,rn->mn", jax.lax.optimization_barrier(a.T), b)


matmul.defvjp(_matmul_forward, _matmul_backward)
