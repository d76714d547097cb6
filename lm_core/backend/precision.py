"""Mixed precision: matmuls read narrow operands and add up in float32."""

import functools
import os
import pathlib

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from lm_core.backend import cpu
from lm_core.errors import require


@functools.cache
def fastest_dtype() -> str:
    """bfloat16 where the hardware multiplies it natively. Emulated, it is slower than float32."""
    if chosen := os.environ.get("OCTAVO_DTYPE"):
        require(chosen in ("bfloat16", "float32"), f"OCTAVO_DTYPE must be bfloat16 or float32, not {chosen!r}.")
        return chosen
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        cpuinfo = pathlib.Path("/proc/cpuinfo")
        native = cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()
    elif device.device_kind.startswith(("NVIDIA", "Tesla", "Quadro")):
        native = float(device.compute_capability) >= 8
    else:
        native = device.platform == "tpu" or getattr(device, "compute_capability", "").startswith("gfx")
    return "bfloat16" if native else "float32"


def contract(
    subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."], dtype: DTypeLike = jnp.float32
) -> Float[Array, "..."]:
    """An einsum in the precision of `a`. It adds up in float32, whatever the result's `dtype`."""
    # Accelerators round float32 operands unless told not to.
    precision = "highest" if a.dtype == jnp.float32 else None
    # They can also narrow a result as they write it. A CPU is faster without.
    written = jnp.float32 if jax.default_backend() == "cpu" else dtype
    return jnp.einsum(subscripts, a, b.astype(a.dtype), precision=precision, preferred_element_type=written).astype(
        dtype
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(
    x: Float[Array, "*rows inputs"], weight: Float[Array, "outputs inputs"], dtype: DTypeLike | None = None
) -> Float[Array, "*rows outputs"]:
    """`x @ weight.T` in the precision of `x`. The result has `dtype`, by default that of `x`."""
    if cpu.decodes_few_rows(x):
        return cpu.multiply_and_sum(x, weight).astype(dtype or x.dtype)
    return contract("...i,oi->...o", x, weight, dtype or x.dtype)


def _matmul_forward(x: Array, weight: Array, dtype: DTypeLike | None) -> tuple[Array, tuple[Array, Array]]:
    return matmul(x, weight, dtype), (x, weight)


def _matmul_backward(_: DTypeLike | None, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    # Autodiff would run both products in float32, and then round the weight's gradient to the narrow type.
    x, weight = saved
    dy = dy.astype(x.dtype)
    dx = contract("...o,oi->...i", dy, weight, x.dtype)
    dweight = sum_of_outer_products(dy.reshape(-1, dy.shape[-1]), x.reshape(-1, x.shape[-1]))
    return dx, dweight.astype(weight.dtype)


def sum_of_outer_products(a: Float[Array, "rows m"], b: Float[Array, "rows n"]) -> Float[Array, "m n"]:
    """`a.T @ b` in the precision of `a`.

    XLA's fastest CPU kernels take no transposed left operand, so they get a transposed copy. Only for float32 matrices
    of middling size does that cost more than it saves.
    """
    (rows, m), n, b = a.shape, b.shape[1], b.astype(a.dtype)
    is_worth_it = a.dtype != jnp.float32 or not 2**13 < rows * max(m, n) < 2**18
    if jax.default_backend() != "cpu" or not is_worth_it:
        return contract("rm,rn->mn", a, b)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size > 1 and not mesh.manual_axes and rows % mesh.size == 0:
        # Each device transposes its own rows. The compiler would gather them all.
        split = jax.P(mesh.axis_names)
        parts = jax.shard_map(lambda a, b: sum_of_outer_products(a, b)[None], in_specs=split, out_specs=split)
        return parts(a, b).sum(axis=0)
    if rows * n + m * n < rows * m:
        return _transposed_copy(jax.lax.optimization_barrier(sum_of_outer_products(b, a)))
    return contract("mr,rn->mn", _transposed_copy(a), b)


def _transposed_copy(x: Float[Array, "m n"]) -> Float[Array, "n m"]:
    # Unless it is flattened, XLA sees a change of layout, and multiplies a narrow matrix in float32.
    return jax.lax.optimization_barrier(x.T.ravel()).reshape(x.T.shape)


matmul.defvjp(_matmul_forward, _matmul_backward)
