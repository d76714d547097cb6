"""The training step: a pure function from a state and a batch to the next state."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from lm_core.config import Config
from lm_core.data.batches import Batch
from lm_core.errors import require
from lm_core.loss import total_loss
from lm_core.mesh import split_rows
from lm_core.model import Mode, Variables
from lm_core.optimizer import TrainState
from lm_core.statistics import Maximum, Statistics, StepTotal, sowing_into


def train_step(config: Config, state: TrainState, batch: Batch) -> tuple[TrainState, Statistics]:
    key = jax.random.fold_in(jax.random.key(jnp.uint32(config.seed)), state.step + 1)
    gradients, variables, metrics = compute_gradients(config, state.variables, batch, key)
    optimizer = config.optimizer.build(config.steps, config.model.declared.roles)
    with sowing_into("an optimizer"):
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, variables["params"])
    variables = {**variables, "params": optax.apply_updates(variables["params"], updates)}
    metrics["train/gradient_norm"] = optax.tree.norm(gradients)
    return TrainState(state.step + 1, variables, optimizer_state), metrics


def compute_gradients(
    config: Config, variables: Variables, batch: Batch, key: PRNGKeyArray
) -> tuple[PyTree[Array], Variables, Statistics]:
    """The gradient of the mean loss per token, the variables with their "state" updated, and metrics."""
    tokens = jnp.maximum(1, (batch.targets >= 0).sum())

    def objective(
        params: PyTree[Array], batch: Batch, key: PRNGKeyArray, counts: Variables | None
    ) -> tuple[Float[Array, ""], tuple[Variables, Statistics]]:
        given = {**variables, "params": params, "earlier": counts or {}}
        mutable = [*config.model.STATE, *(() if counts is None else ["counts"])]
        output, updated = config.model.forward(given, batch.inputs, Mode(training=True), key, mutable)
        with sowing_into("a head or a loss term, whose logits come in chunks"):
            total, parts = total_loss(output, batch.targets, config.losses)
        # A microbatch counts by its share of the tokens, so the parts add up to the batch's mean.
        share = (batch.targets >= 0).sum() / tokens
        metrics = {name: value * share if type(name) is str else value for name, value in output.statistics.items()}
        require(not {"step", "time", "tokens", "train/loss"} & metrics.keys(), _RESERVED)
        names = ["train/loss", *(f"losses/{type(term).__name__}" for term in config.losses)]
        for name, part in zip(names, parts, strict=True):
            metrics[name] = metrics.get(name, 0) + part / tokens
        return total / tokens + share * output.auxiliary_loss, (updated, metrics)

    params, gradient = variables["params"], jax.grad(objective, has_aux=True)
    if config.microbatches == 1:
        gradients, (updated, metrics) = gradient(params, batch, key, None)
        return gradients, variables | updated, metrics

    def accumulate(carry: PyTree[Array], part: tuple[Batch, PRNGKeyArray]) -> tuple[PyTree[Array], Statistics]:
        """Each microbatch starts from the step's "state". The last has seen the whole step's counts, and its stays."""
        total, updated = carry
        rows = jax.tree.map(split_rows, part[0])
        gradients, (updated, metrics) = gradient(params, rows, part[1], updated.get("counts", {}))
        return (optax.tree.add(total, gradients), updated), metrics

    # Microbatch i takes every n-th row from row i, so that no row changes device.
    parts = jax.tree.map(lambda x: x.reshape(-1, config.microbatches, *x.shape[1:]).swapaxes(0, 1), batch)
    keys = jax.random.split(key, config.microbatches)
    _, (like, _) = jax.eval_shape(objective, params, jax.tree.map(lambda x: x[0], parts), key, {})
    (gradients, updated), metrics = jax.lax.scan(accumulate, optax.tree.zeros_like((params, like)), (parts, keys))
    updated.pop("counts", None)
    return gradients, variables | updated, {name: _over_microbatches(name, metrics[name]) for name in metrics}


_RESERVED = "The names step, time, tokens and train/loss are Octavo's own. Give your statistic another."


def _over_microbatches(name: str, values: Float[Array, "microbatches *shape"]) -> Float[Array, "*shape"]:
    if isinstance(name, StepTotal):
        return values[-1]
    return values.max(axis=0) if isinstance(name, Maximum) else values.sum(axis=0)
