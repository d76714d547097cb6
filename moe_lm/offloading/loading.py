"""Loading a model without its experts."""

from collections.abc import Callable

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from lm_core.errors import require
from lm_core.mesh import AXES
from lm_core.model import ModelConfig, Variables
from lm_core.statistics import layer_number
from moe_lm.huggingface.tensors import Tensor
from moe_lm.offloading.cache import ExpertCache
from moe_lm.offloading.stepper import Stacks, Stepper
from moe_lm.offloading.store import ExpertStore


def one_device(config: ModelConfig, size: int) -> Mesh:
    require(size > 0, f"expert_cache must be at least 1, not {size}.")
    require(config.declared.paths("expert"), "This model has no experts to leave on disk. Leave out expert_cache.")
    return Mesh(np.array(jax.local_devices()[:1]).reshape(1, 1, 1), AXES)


def offload(
    config: ModelConfig,
    mesh: Mesh,
    size: int,
    like: Variables,
    read: Callable[[Variables], Variables],
    tensors: dict[str, list[Tensor]] | None = None,
) -> tuple[Variables, Stepper]:
    """The variables that stay on the device, and what computes with them.

    `read` gives any part of `like`. Experts are mapped from `tensors`, or else copied to disk a layer at a time.
    """
    sharding, params = NamedSharding(mesh, P()), flatten_dict(like["params"])
    stacks: Stacks = {}
    for path in sorted(config.declared.paths("expert"), key=lambda path: layer_number("/".join(path))):
        stacks.setdefault(path[:-1], {})[path[-1]] = params.pop(path)

    def read_layer(path: tuple[str, ...]) -> list[jax.Array]:
        part = {(*path, name): stack for name, stack in stacks[path].items()}
        return list(map(flatten_dict(read({"params": unflatten_dict(part)})["params"]).__getitem__, part))

    if tensors:
        layers = [[tensors["/".join((*path, name))] for name in names] for path, names in stacks.items()]
        store = ExpertStore([list(zip(*layer, strict=True)) for layer in layers], sharding)
    else:
        store = ExpertStore.spill(map(read_layer, stacks), sharding)
    variables = read({**like, "params": unflatten_dict(params)})
    experts = ExpertCache(store, min(size, max(map(len, store.layers))))
    return variables, Stepper(variables, mesh, stacks, experts)
