import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lm_core.data.batches import PADDING, Batch
from lm_core.model import Inputs
from lm_core.training.state import new_state
from lm_core.training.step import compute_gradients, train_step
from moe_lm.routers import TopK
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
