"""The device mesh, and operations on arrays that are split over it. A single device is a mesh of one.

Rows of a batch are split over all three axes. Weights are replicated along `data`, and sharded along `fsdp` and
`expert` as each parameter declares.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree, Shaped

from lm_core.backend.precision import matmul

AXES = ("data", "fsdp", "expert")
ROWS = P(AXES)


def axis_size(axis: str) -> int:
    return jax.sharding.get_abstract_mesh().shape.get(axis, 1)


def device_count() -> int:
    """Devices in the mesh that is set; 1 if none is."""
    return math.prod(map(axis_size, AXES))


def split_rows(x: Shaped[Array, "batch *rest"]) -> Shaped[Array, "batch *rest"]:
    """Keeps activations split by rows, so that the compiler gathers weights and not the batch."""
    return jax.lax.with_sharding_constraint(x, ROWS) if device_count() > 1 else x


def share_among_copies(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """If a stack of experts is replicated on every device, each device computes only its share of `x`."""
    replicas = axis_size("data")
    divides = x.ndim == 3 and 1 < replicas == device_count() and len(x) % replicas == 0
    return jax.lax.with_sharding_constraint(x, P("data")) if divides else x


def on_each_device(function: Callable[..., Any], *in_specs: PyTree[P]) -> Callable[..., Any]:
    """Runs `function` on each device's own part of its arguments. Its result is split by rows."""
    if device_count() == 1:
        return function
    # Pallas kernels do not declare which axes their results vary over.
    return jax.shard_map(function, in_specs=in_specs, out_specs=ROWS, check_vma=False)


def top_k(scores: Float[Array, "batch *rest n"], k: int) -> tuple[Array, Array]:
    """`jax.lax.top_k` on each device's own rows. Otherwise the compiler would gather the whole batch."""
    return on_each_device(lambda scores: tuple(jax.lax.top_k(scores, k)), ROWS)(scores)


def look_up(table: Float[Array, "vocab dim"], ids: Int[Array, "batch length"]) -> Float[Array, "batch length dim"]:
    """`table[ids]`, for a table whose columns are split along `fsdp`. Only the requested rows are exchanged."""

    def local(columns: Array, ids: Array) -> Array:
        if axis_size("fsdp") == 1:
            return columns[ids]
        return jax.lax.all_to_all(columns[jax.lax.all_gather(ids, "fsdp", tiled=True)], "fsdp", 0, 2, tiled=True)

    return on_each_device(local, P(None, "fsdp"), ROWS)(table, ids)


def linear(x: Float[Array, "*rows inputs"], weight: Float[Array, "outputs inputs"]) -> Float[Array, "*rows outputs"]:
    """`matmul`, for a weight whose columns are split along `fsdp`.

    The compiler would gather the weight even to decode one token. So if the tokens are smaller, they are sent.
    """
    shards, tokens = axis_size("fsdp"), math.prod(x.shape[:-1]) // device_count()
    if shards == 1 or x.ndim == 1 or len(x) % device_count() or shards * tokens >= x.shape[-1]:
        return matmul(x, weight)

    def local(x: Array, columns: Array) -> Array:
        x = jax.lax.all_to_all(x, "fsdp", x.ndim - 1, 0, tiled=True)
        return jax.lax.psum_scatter(matmul(x, columns, np.float32), "fsdp", tiled=True).astype(x.dtype)

    return on_each_device(local, ROWS, P(None, "fsdp"))(x, weight)


def load_rows(read: Callable[[np.ndarray], PyTree[np.ndarray]], rows: int, mesh: Mesh, axis: int = 0) -> PyTree[Array]:
    """Arrays split by rows along `axis`. `read` gets row numbers, and each host asks only for its own."""
    owned = NamedSharding(mesh, ROWS).addressable_devices_indices_map((rows,)).values()
    mine = np.sort(np.concatenate([np.arange(rows)[index] for index in owned]))
    sharding = NamedSharding(mesh, P(*[None] * axis, AXES))
    return jax.tree.map(lambda local: jax.make_array_from_process_local_data(sharding, local), read(mine))


def fetch(tree: PyTree[Array]) -> PyTree[np.ndarray]:
    """Copies whole arrays to every host."""
    return jax.device_get(tree if jax.process_count() == 1 else _replicate(tree))


@jax.jit
def _replicate(tree: PyTree[Array]) -> PyTree[Array]:
    return jax.lax.with_sharding_constraint(tree, P())
