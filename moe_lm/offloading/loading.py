"""Loading a model without its experts."""

from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from lm_core.errors import require
from lm_core.mesh import AXES
from lm_core.model import ModelConfig, Variables
from moe_lm.config import TransformerConfig
from moe_lm.experts.swiglu import Experts
from moe_lm.huggingface.tensors import Tensor
from moe_lm.offloading.cache import ExpertCache
from moe_lm.offloading.stepper import Stepper
from moe_lm.offloading.store import ExpertStore


def one_device(config: ModelConfig, size: int) -> Mesh:
    require(size > 0, f"expert_cache must be at least 1, not {size}.")
    is_sparse = isinstance(config, TransformerConfig) and config.num_experts > 1
    require(is_sparse, "This model has no experts to leave on disk. Leave out expert_cache.")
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
    config, sharding = cast(TransformerConfig, config), NamedSharding(mesh, P())
    layers = [[f"layer_{layer}/experts/{name}" for name in Experts._fields] for layer in range(config.num_layers)]
    params = flatten_dict(like["params"], sep="/")

    def read_layer(names: list[str]) -> Experts:
        part = read({"params": unflatten_dict({name: params[name] for name in names}, sep="/")})
        return Experts._make(map(flatten_dict(part["params"], sep="/").get, names))

    if tensors:
        store = ExpertStore([list(zip(*(tensors[name] for name in names), strict=True)) for names in layers], sharding)
    else:
        store = ExpertStore.spill(map(read_layer, layers), sharding)
    rest = {name: param for name, param in params.items() if not any(name in names for names in layers)}
    variables = read({**like, "params": unflatten_dict(rest, sep="/")})
    return variables, Stepper(config, variables, mesh, ExpertCache(store, min(size, config.num_experts)))
