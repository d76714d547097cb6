"""The device mesh, and where arrays live on it. One device is the smallest mesh.

Rows of a batch are split over all three axes. Weights are copied along `data`, and split along `fsdp` and `expert`
as the model declares with `nn.with_partitioning`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree, Shaped

from lm_core.errors import require
from lm_core.model import ModelConfig, Variables
from lm_core.precision import matmul
from lm_core.settings import Settings

AXES = ("data", "fsdp", "expert")
ROWS = P(AXES)
MAX_DEFAULT_EXPERT = 8
"""The exchange's traffic and buffers grow with this axis, and 8 devices often share a host's fastest links."""
_AUTO = (AxisType.Auto,) * len(AXES)


@dataclass(frozen=True, kw_only=True)
class MeshConfig(Settings):
    """Unset axes share the devices: `expert` takes up to 8 that divide the experts, then `fsdp`, then `data`."""

    data: int | None = None
    """Copies of the whole model, each with its own rows."""
    fsdp: int | None = None
    """Parts that every weight matrix is stored in. They are gathered for each use."""
    expert: int | None = None
    """Groups of experts. Tokens travel to the experts' devices."""

    def validate(self) -> None:
        self.require_positive(*AXES)

    @property
    def given(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES if getattr(self, axis)}

    def sizes(self, model: ModelConfig, devices: int) -> tuple[int, ...]:
        """The size of each of `AXES` for this model on this many devices."""
        limits, sizes = _largest_splits(model), self.given
        for axis in sizes.keys() & limits.keys():
            require(
                limits[axis] % sizes[axis] == 0,
                f"mesh.{axis}={sizes[axis]} does not divide this model's weights. Use one of {divisors(limits[axis])}.",
            )
        for axis in ("expert", "fsdp", "data"):
            if axis not in sizes:
                free = max(1, devices // math.prod(sizes.values()))
                is_last = len(sizes) == len(AXES) - 1 or axis == "data"
                fitting = divisors(math.gcd(free, limits.get(axis, free if is_last else 1)))
                sizes[axis] = max(size for size in fitting if axis != "expert" or is_last or size <= MAX_DEFAULT_EXPERT)
        require(
            math.prod(sizes.values()) == devices,
            f"The mesh {sizes} does not fit the {devices} device(s) here. "
            f"The three sizes must multiply to {devices}, so each is one of {divisors(devices)}.",
        )
        return tuple(sizes[axis] for axis in AXES)

    def build(self, model: ModelConfig) -> Mesh:
        return _arrange(jax.devices(), self.sizes(model, jax.device_count()))

    def abstract(self, model: ModelConfig, devices: int) -> AbstractMesh:
        """A mesh without devices, to trace and lower for hardware that is not here."""
        return AbstractMesh(self.sizes(model, devices), AXES, axis_types=_AUTO)


def inference_mesh(model: ModelConfig) -> Mesh:
    """The mesh that splits the weights furthest, so that the largest models fit.

    Three devices cannot share a width of 4,096. Each would hold a whole copy, so one stays idle and two hold halves.
    """
    hosts = [jax.local_devices(host) for host in range(jax.process_count())]
    counts = range(1, min(map(len, hosts)) + 1)
    sizes = {count: MeshConfig().sizes(model, count * len(hosts)) for count in counts}
    best = max(counts, key=lambda count: (math.prod(sizes[count][1:]), count))
    return _arrange([device for host in hosts for device in host[:best]], sizes[best])


def _arrange(devices: Sequence[Any], sizes: tuple[int, ...]) -> Mesh:
    """Gives the last axes the fastest links. `jax.make_mesh` would refuse several GPU hosts or TPU slices."""
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1
    if slices == 1:
        grid = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    else:
        across = next((axis for axis, size in enumerate(sizes) if size % slices == 0), -1)
        require(across >= 0, f"One mesh axis must span the {slices} TPU slices. Set mesh.data={slices}.")
        between = [slices if axis == across else 1 for axis in range(len(AXES))]
        within = [size // parts for size, parts in zip(sizes, between, strict=True)]
        grid = mesh_utils.create_hybrid_device_mesh(within, between, devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=_AUTO)


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


@functools.cache
def _declared_variables(model: ModelConfig) -> tuple[Variables, PyTree[P]]:
    with jax.set_mesh(None):
        boxed = jax.eval_shape(lambda: model.init(jax.random.key(0)))
        return nn.unbox(boxed), nn.get_partition_spec(boxed)


def _largest_splits(model: ModelConfig) -> dict[str, int]:
    """For each axis that the model names, the largest size that divides everything split along it."""
    shapes, specs = _declared_variables(model)
    limits: dict[str, int] = {}
    for array, spec in zip(jax.tree.leaves(shapes), jax.tree.leaves(specs), strict=True):
        for size, axis in zip(array.shape, spec, strict=False):
            if axis:
                limits[axis] = math.gcd(size, limits.get(axis, 0))
    return limits


def abstract_variables(model: ModelConfig, mesh: Mesh | AbstractMesh) -> Variables:
    """The shape, dtype and sharding of every variable, without making any."""
    return jax.tree.map(lambda array, spec: placed(array, mesh, spec), *_declared_variables(model))


def placed(array: jax.ShapeDtypeStruct, mesh: Mesh | AbstractMesh, spec: P) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))


def shardings(tree: PyTree) -> PyTree[NamedSharding]:
    return jax.tree.map(lambda array: array.sharding, tree)


def axis_size(axis: str) -> int:
    return jax.sharding.get_abstract_mesh().shape.get(axis, 1)


def device_count() -> int:
    """Devices in the mesh that is set; 1 if none is."""
    return math.prod(map(axis_size, AXES))


def split_rows(x: Shaped[Array, "batch *rest"]) -> Shaped[Array, "batch *rest"]:
    """Keeps activations split by rows, so that the compiler gathers weights and not the batch."""
    return jax.lax.with_sharding_constraint(x, ROWS) if device_count() > 1 else x


def on_each_device(function: Callable[..., Any], *in_specs: PyTree[P]) -> Callable[..., Any]:
    """Runs `function` on each device's own part of its arguments. Its result is split by rows."""
    if device_count() == 1:
        return function
    # Pallas kernels do not declare which axes their results vary over.
    return jax.shard_map(function, in_specs=in_specs, out_specs=ROWS, check_vma=False)


def top_k(scores: Float[Array, "batch *rest n"], k: int) -> tuple[Array, Array]:
    """`jax.lax.top_k`, for which the compiler would gather the whole batch on every device."""
    return on_each_device(lambda scores: tuple(jax.lax.top_k(scores, k)), ROWS)(scores)


def look_up(table: Float[Array, "vocab dim"], ids: Int[Array, "batch length"]) -> Float[Array, "batch length dim"]:
    """`table[ids]`, for a table whose columns are split along `fsdp`. Only the rows that are asked for travel."""

    def local(columns: Array, ids: Array) -> Array:
        if axis_size("fsdp") == 1:
            return columns[ids]
        return jax.lax.all_to_all(columns[jax.lax.all_gather(ids, "fsdp", tiled=True)], "fsdp", 0, 2, tiled=True)

    return on_each_device(local, P(None, "fsdp"), ROWS)(table, ids)


def linear(x: Float[Array, "*rows inputs"], weight: Float[Array, "outputs inputs"]) -> Float[Array, "*rows outputs"]:
    """`matmul`, for a weight whose columns are split along `fsdp`.

    The compiler would gather the weight even to decode one token. So where the tokens are smaller, they travel.
    """
    parts, tokens = axis_size("fsdp"), math.prod(x.shape[:-1]) // device_count()
    if parts == 1 or x.ndim == 1 or len(x) % device_count() or parts * tokens >= x.shape[-1]:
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
    """Whole arrays, on every host."""
    return jax.device_get(tree if jax.process_count() == 1 else _replicate(tree))


@jax.jit
def _replicate(tree: PyTree[Array]) -> PyTree[Array]:
    return jax.lax.with_sharding_constraint(tree, P())
