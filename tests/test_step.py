import functools
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from lm_core.data.batches import PADDING, Batch
from lm_core.mesh import top_k
from lm_core.model import Inputs
from lm_core.statistics import StepTotal
from lm_core.training.state import new_state
from lm_core.training.step import compute_gradients, train_step
from moe_lm.layers import Linear
from moe_lm.routers import LossFree, Router, Routing, TopK
from moe_lm.routers.interface import expert_load
from octavo import Config, DataConfig, MLPConfig
from tests.helpers import TINY, assert_close, assert_identical, init, random_batch, tiny

NO_BALANCE = tiny(router=TopK(balance_coefficient=0))


def config_of(model, **settings):
    return Config(model=model, data=DataConfig(path="unused"), **settings)


def gradients_and_metrics(model, variables, batch, **settings):
    compute = jax.jit(compute_gradients, static_argnums=0)
    gradients, _, metrics = compute(config_of(model, **settings), variables, batch, jax.random.key(0))
    return gradients, metrics


def test_microbatches_are_weighted_by_their_tokens():
    model = MLPConfig(vocab_size=2, context=1, hidden_dim=1, embed_dim=1, dtype="float32")
    params = jax.tree.map(jnp.zeros_like, init(model)["params"])
    # After token 0 the loss of target 0 is 4; after token 1 it is 0.
    params["embedding"] = jnp.array([[0.0], [50.0]])
    params["hidden_0"]["weight"] += 1
    params["head"] = {"weight": jnp.array([[50.0], [0.0]]), "bias": jnp.array([0, np.log(np.e**4 - 1)])}
    batch = Batch(Inputs.of(jnp.array([[0, 0, 0], [1, 1, 1]])), jnp.array([[0, PADDING, PADDING], [0, 0, 0]]))
    assert gradients_and_metrics(model, {"params": params}, batch, microbatches=2)[1]["train/loss"] == pytest.approx(
        1.0
    )


def test_microbatches_and_remat_give_the_gradient_of_one_plain_batch():
    batch, variables = random_batch(4, 8), init(TINY)
    expected, expected_metrics = gradients_and_metrics(NO_BALANCE, variables, batch)
    gradients, metrics = gradients_and_metrics(
        tiny(router=NO_BALANCE.router, remat=True), variables, batch, microbatches=4
    )
    assert_close(gradients, expected)
    for name in ("train/loss", "router/z_loss", "experts/load"):
        assert_close(metrics[name], expected_metrics[name])


@dataclass(frozen=True, kw_only=True)
class Mine(Router):
    """Knows nothing of microbatches, and logs the load that it sees."""

    def route(self, layer, x, inputs, mode):
        probabilities = jax.nn.softmax(Linear(layer.num_experts, layer.init_std, name="logits")(x))
        weights, experts = top_k(probabilities, layer.top_k)
        load = expert_load(experts, layer.num_experts, inputs)
        return Routing(experts, weights, loss=jnp.zeros(()), statistics={StepTotal("mine/load"): load})


@pytest.mark.parametrize(
    ("router", "own"), [(LossFree(balance_coefficient=1), "router/balance_loss"), (Mine(), "mine/load")]
)
def test_1_and_64_microbatches_log_the_same_balance_and_move_a_bias_alike(router, own):
    model, batch = tiny(router=router, num_layers=1), random_batch(128, 2)
    compute = jax.jit(compute_gradients, static_argnums=0)
    (_, variables, metrics), (_, in_parts, metrics_in_parts) = (
        compute(config_of(model, batch_size=128, microbatches=count), init(model), batch, jax.random.key(0))
        for count in (1, 64)
    )
    for name in (own, "experts/load", "experts/max_load", "experts/min_load", "experts/dead", "train/loss"):
        assert_close(metrics_in_parts[name], metrics[name])
    assert_identical(in_parts, variables)


def test_each_microbatch_is_balanced_against_the_counts_so_far():
    model, batch = tiny(router=TopK(balance_coefficient=3, z_coefficient=0), num_layers=1), random_batch(8, 8)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(params, rows, earlier):
        """Of one microbatch's mean loss, with a balance written out from the router's logits."""
        kept = []

        def keep_logits(call, arguments, options, context):
            result = call(*arguments, **options)
            kept.extend([result] if context.module.name == "logits" and context.method_name == "__call__" else [])
            return result

        with nn.intercept_methods(keep_logits):
            output = model.apply({"params": params}, rows.inputs)
        [logits] = kept
        counts = earlier + (logits >= jnp.sort(logits)[..., -2:-1]).sum(axis=(0, 1))
        balance = 8 * jnp.sum(counts / counts.sum() * jax.nn.softmax(logits).mean(axis=(0, 1)))
        losses = optax.softmax_cross_entropy_with_integer_labels(output.head(output.features), rows.targets)
        return losses.mean() + 3 * balance, counts

    counts, parts = np.zeros(8, np.int32), []
    for first in range(4):
        part, counts = gradient(init(model)["params"], jax.tree.map(lambda x, i=first: x[i::4], batch), counts)
        parts.append(part)
    expected = jax.tree.map(lambda *four: sum(four) / 4, *parts)
    assert_close(gradients_and_metrics(model, init(model), batch, microbatches=4)[0], expected)


def test_the_reported_loss_leaves_out_the_auxiliary_loss_that_trains_the_router():
    params = {**init(TINY)["params"], "head": jnp.zeros((27, 16))}
    model = tiny(router=TopK(balance_coefficient=5, z_coefficient=5))
    gradients, metrics = gradients_and_metrics(model, {"params": params}, random_batch(4, 8))
    assert metrics["train/loss"] == pytest.approx(3.2958, abs=1e-4)
    assert np.abs(gradients["layer_0"]["experts"]["router"]["logits"]["weight"]).max() > 0.01


def test_the_step_is_pure_and_dropout_differs_between_steps():
    model = MLPConfig(vocab_size=27, context=1, dropout=0.5, dtype="float32")
    config, batch = config_of(model), random_batch(4, 8)
    step, state = jax.jit(train_step, static_argnums=0), new_state(config, init(model))
    assert_identical(step(config, state, batch), step(config, state, batch))
    later = state._replace(step=state.step + 1)
    assert step(config, later, batch)[1]["train/loss"] != step(config, state, batch)[1]["train/loss"]
