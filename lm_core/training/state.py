"""Making the training state, and placing it on the mesh."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Int

from lm_core.backend import halves
from lm_core.backend.caches import until_code_changes
from lm_core.backend.compiler import batch_jit
from lm_core.config import Config
from lm_core.model import Variables
from lm_core.optimizer import TrainState
from lm_core.placement import abstract_variables, arrange, largest_splits, placed, shardings


def fresh_variables(config: Config, seed: Int[ArrayLike, ""]) -> Variables:
    return nn.unbox(config.model.init(jax.random.fold_in(jax.random.key(seed), 0)))


def new_state(config: Config, variables: Variables) -> TrainState:
    optimizer = config.optimizer.build(config.steps, config.model.declared.roles)
    return TrainState(jnp.zeros((), jnp.int32), variables, optimizer.init(variables["params"]))


@until_code_changes(8)
def abstract_state(config: Config, mesh: Mesh | AbstractMesh) -> TrainState:
    """The state's shapes and shardings. A moment of its parameter's shape is split alike, and others are copied."""
    variables = abstract_variables(config.model, mesh)
    params = dict(jax.tree.leaves_with_path(variables["params"]))

    def place(path: tuple[object, ...], array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        owner = next((params[path[start:]] for start in range(len(path)) if path[start:] in params), None)
        return placed(array, mesh, owner.sharding.spec if owner is not None and owner.shape == array.shape else P())

    state = jax.eval_shape(lambda variables: new_state(config, variables), variables)
    return jax.tree.map_with_path(place, state)._replace(variables=variables)


def initial_state(config: Config, mesh: Mesh) -> TrainState:
    """A fresh state, of which each device makes only its own part."""

    def make(seed: Int[Array, ""]) -> TrainState:
        return new_state(config, fresh_variables(config, seed))

    return batch_jit(make, out_shardings=shardings(abstract_state(config, mesh)))(np.uint32(config.seed))


def training_mesh(config: Config) -> Mesh:
    """The config's mesh, unless that is one CPU and the backend would rather split it."""
    model, rows, seq_len = config.model, config.batch_size // config.microbatches, config.data.seq_len
    sizes = not config.mesh.given and halves.mesh_sizes(
        rows, seq_len, model.total_parameters, model.flops_per_token(seq_len), largest_splits(model).get("fsdp", 1)
    )
    return arrange(jax.devices(), sizes) if sizes else config.mesh.build(model)
