"""Which mesh a model gets on these devices, and where its variables live on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from lm_core.backend.devices import cpu_is_halved, whole_devices
from lm_core.errors import require
from lm_core.mesh import AXES
from lm_core.model import ModelConfig, Variables
from lm_core.parameters import READ_BY_MATMULS, Role
from lm_core.settings import Settings

MAX_DEFAULT_EXPERT = 8
"""The token exchange's traffic and buffers grow with this axis, and 8 devices often share a host's fastest links."""
_AUTO = (AxisType.Auto,) * len(AXES)


@dataclass(frozen=True, kw_only=True)
class MeshConfig(Settings):
    """Unset axes share the devices: `expert` takes up to 8 that divide the experts, then `fsdp`, then `data`."""

    data: int | None = None
    """Replicas of the whole model, each with its own rows of the batch."""
    fsdp: int | None = None
    """Shards per weight matrix. They are gathered each time that it is used."""
    expert: int | None = None
    """Groups of experts. Tokens travel to the experts' devices."""

    def validate(self) -> None:
        self.require_positive(*AXES)

    @property
    def given(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES if getattr(self, axis)}

    def sizes(self, model: ModelConfig, devices: int) -> tuple[int, ...]:
        """The size of each of `AXES` for this model on this many devices."""
        limits, sizes = largest_splits(model), self.given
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
        return arrange(whole_devices(), self.sizes(model, len(whole_devices())))

    def abstract(self, model: ModelConfig, devices: int) -> AbstractMesh:
        """A mesh without devices, to trace and lower for hardware that is not here."""
        return AbstractMesh(self.sizes(model, devices), AXES, axis_types=_AUTO)


def inference_mesh(model: ModelConfig) -> Mesh:
    """The mesh that splits the weights furthest, so that the largest models fit.

    Three devices cannot share a width of 4,096. Each would hold a whole copy, so one stays idle and two hold halves.
    """
    hosts = [whole_devices()] if cpu_is_halved() else [jax.local_devices(host) for host in range(jax.process_count())]
    counts = range(1, min(map(len, hosts)) + 1)
    sizes = {count: MeshConfig().sizes(model, count * len(hosts)) for count in counts}
    best = max(counts, key=lambda count: (math.prod(sizes[count][1:]), count))
    return arrange([device for host in hosts for device in host[:best]], sizes[best])


def arrange(devices: Sequence[Any], sizes: tuple[int, ...]) -> Mesh:
    """A mesh whose last axes have the fastest links. `jax.make_mesh` would refuse several GPU hosts or TPU slices."""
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


def largest_splits(model: ModelConfig) -> dict[str, int]:
    """For each axis that the model names, the largest size that divides everything split along it."""
    shapes, specs, _ = model.declared
    limits: dict[str, int] = {}
    for array, spec in zip(jax.tree.leaves(shapes), jax.tree.leaves(specs), strict=True):
        for size, axis in zip(array.shape, spec, strict=False):
            if axis:
                limits[axis] = math.gcd(size, limits.get(axis, 0))
    return limits


def abstract_variables(model: ModelConfig, mesh: Mesh | AbstractMesh) -> Variables:
    """The shape, dtype and sharding of every variable, without making any."""
    return jax.tree.map(lambda array, spec: placed(array, mesh, spec), model.declared.shapes, model.declared.specs)


def placed(array: jax.ShapeDtypeStruct, mesh: Mesh | AbstractMesh, spec: P) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))


def shardings(tree: PyTree) -> PyTree[NamedSharding]:
    return jax.tree.map(lambda array: array.sharding, tree)


def in_compute_dtype(model: ModelConfig, variables: Variables) -> Variables:
    """Casts the matrices that only matmuls read to the compute dtype. That saves memory and changes no result."""

    def cast(array: Any, role: Role) -> Any:
        if array.ndim < 2 or role not in READ_BY_MATMULS:
            return array
        is_abstract = isinstance(array, jax.ShapeDtypeStruct)
        return array.update(dtype=model.compute_dtype) if is_abstract else array.astype(model.compute_dtype)

    return {**variables, "params": jax.tree.map(cast, variables["params"], model.declared.roles)}
