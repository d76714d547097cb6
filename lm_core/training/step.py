"""The training step: a pure function from a state and a batch to the next state."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from lm_core.backend.compiler import batch_jit
from lm_core.config import Config
from lm_core.data.batches import Batch
from lm_core.loss import total_loss
from lm_core.mesh import split_rows
from lm_core.model import Mode, Statistics, Variables
from lm_core.optimizer import Rates, make_optimizer
from lm_core.placement import abstract_variables, placed, shardings


class TrainState(NamedTuple):
    step: Int[Array, ""]
    variables: Variables
    optimizer: optax.OptState


class Dials(NamedTuple):
    """Settings that can reach a compiled step as data, so that runs which differ only in them share it."""

    seed: Int[ArrayLike, ""]
    rates: Rates

    @classmethod
    def of(cls, config: Config) -> "Dials":
        rates = Rates(np.float32(config.optimizer.learning_rate), np.float32(config.optimizer.weight_decay))
        return cls(np.uint32(config.seed), rates)


def train_step(
    config: Config, state: TrainState, batch: Batch, dials: Dials | None = None
) -> tuple[TrainState, Statistics]:
    seed, rates = dials or Dials.of(config)
    key = jax.random.fold_in(jax.random.key(seed), state.step + 1)
    gradients, variables, metrics = compute_gradients(config, state.variables, batch, key)
    params = variables["params"]
    optimizer = make_optimizer(config.optimizer, config.steps, rates)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, params)
    variables = {**variables, "params": optax.apply_updates(params, updates)}
    metrics["train/gradient_norm"] = optax.tree.norm(gradients)
    return TrainState(state.step + 1, variables, optimizer_state), metrics


def compute_gradients(
    config: Config, variables: Variables, batch: Batch, key: PRNGKeyArray
) -> tuple[PyTree[Array], Variables, Statistics]:
    """The gradient of the mean loss a token, the variables with their "state" updated, and metrics."""
    model, params = config.model.build(), variables["params"]
    tokens = jnp.maximum(1, (batch.targets >= 0).sum())

    def objective(
        params: PyTree[Array], state: Variables, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], tuple[Variables, Statistics]]:
        mode = Mode(training=True)
        output, updated = model.apply({"params": params, **state}, batch.inputs, mode, rngs=key, mutable=["state"])
        loss = total_loss(output, batch.targets) / tokens
        # A microbatch counts by its share of the tokens, so the parts add up to the batch's mean.
        share = (batch.targets >= 0).sum() / tokens
        metrics = {"train/loss": loss, **{name: share * value for name, value in output.statistics.items()}}
        return loss + share * output.auxiliary_loss, (dict(updated), metrics)

    gradient = jax.grad(objective, has_aux=True)
    state = {name: collection for name, collection in variables.items() if name != "params"}
    if config.microbatches == 1:
        gradients, (state, metrics) = gradient(params, state, batch, key)
        return gradients, {"params": params, **state}, metrics

    def accumulate(carry: PyTree[Array], part: tuple[Batch, PRNGKeyArray]) -> tuple[PyTree[Array], Statistics]:
        total, state = carry
        gradients, (state, metrics) = gradient(params, state, jax.tree.map(split_rows, part[0]), part[1])
        return (optax.tree.add(total, gradients), state), metrics

    # Microbatch i takes every n-th row from row i, so that no row changes device.
    parts = jax.tree.map(lambda x: x.reshape(-1, config.microbatches, *x.shape[1:]).swapaxes(0, 1), batch)
    keys = jax.random.split(key, config.microbatches)
    (gradients, state), metrics = jax.lax.scan(accumulate, (optax.tree.zeros_like(params), state), (parts, keys))
    return gradients, {"params": params, **state}, {name: value.sum(axis=0) for name, value in metrics.items()}


def fresh_variables(config: Config, seed: Int[ArrayLike, ""]) -> Variables:
    return nn.unbox(config.model.init(jax.random.fold_in(jax.random.key(seed), 0)))


def new_state(config: Config, variables: Variables) -> TrainState:
    optimizer = make_optimizer(config.optimizer, config.steps).init(variables["params"])
    return TrainState(jnp.zeros((), jnp.int32), variables, optimizer)


def abstract_state(config: Config, mesh: Mesh | AbstractMesh) -> TrainState:
    """The state's shapes and shardings. An optimizer moment lives where its parameter does."""
    variables = abstract_variables(config.model, mesh)
    params = dict(jax.tree.leaves_with_path(variables["params"]))

    def place(path: tuple[object, ...], array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        owners = [params[path[start:]] for start in range(len(path)) if path[start:] in params]
        return placed(array, mesh, owners[0].sharding.spec if owners else P())

    state = jax.eval_shape(lambda variables: new_state(config, variables), variables)
    return jax.tree.map_with_path(place, state)._replace(variables=variables)


def initial_state(config: Config, mesh: Mesh) -> TrainState:
    """A fresh state, of which each device makes only its own part."""

    def make(seed: Int[Array, ""]) -> TrainState:
        return new_state(config, fresh_variables(config, seed))

    return batch_jit(make, out_shardings=shardings(abstract_state(config, mesh)))(np.uint32(config.seed))
