import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lm_core.model import Inputs, Mode
from moe_lm.experts.layer import MixtureOfExperts
from moe_lm.routers import RouterLayer, TopK
from tests.helpers import assert_close, forward, init, random_batch, tiny


@jax.jit(static_argnums=(1, 2))
def route(logits, top_k=2, router=TopK()):  # noqa: B008
    """Routes tokens whose router logits are given: the router's matrix is the identity."""
    variables = {"params": {"logits": {"weight": jnp.eye(logits.shape[1])}}}
    inputs = Inputs.of(jnp.zeros((1, len(logits)), jnp.int32))
    return RouterLayer(router, logits.shape[1], top_k, 0.02).apply(variables, logits[None], inputs, Mode())


def test_weights_are_a_softmax_over_the_top_two_logits():
    routing = route(jnp.log(jnp.array([[1.0, 6, 1, 2]])))
    assert routing.experts.tolist() == [[[1, 3]]]
    assert_close(routing.weights, np.array([[[0.75, 0.25]]]))
    assert routing.statistics["router/z_loss"] == pytest.approx(np.log(10) ** 2)
    assert routing.statistics["router/balance_loss"] == pytest.approx(4 * (0.5 * 0.6 + 0.5 * 0.2))
    assert routing.loss == pytest.approx(0.01 * 1.6 + 0.001 * np.log(10) ** 2)


def test_balance_loss_is_one_when_even_and_has_a_gradient_when_skewed():
    even = 2 * jnp.eye(8) + jnp.roll(jnp.eye(8), 1, axis=1)
    assert route(even).statistics["router/balance_loss"] == pytest.approx(1.0)
    gradient = jax.grad(lambda logits: route(logits).statistics["router/balance_loss"])(jnp.tile(even[:1], (8, 1)))
    assert (gradient[:, 0] > 1e-3).all()
    assert (gradient[:, 2:] < 0).all()


def test_a_lone_expert_has_weight_one_and_still_trains_the_router():
    logits = jnp.array([[0.0, 1.0, 0.5]])
    assert route(logits, 1).weights.tolist() == [[[1.0]]]
    gradient = jax.grad(lambda logits: route(logits, 1).weights.sum())(logits)
    assert_close(gradient, jnp.array([[0, 1, 0]]) - jax.nn.softmax(logits))


def test_layers_that_collapse_onto_different_pairs_are_not_balanced():
    model = tiny(num_layers=4, router=TopK(balance_coefficient=1, z_coefficient=0))
    params = jax.tree.map(jnp.zeros_like, init(model)["params"])
    params["embedding"] += 1
    for layer in range(4):
        block = params[f"layer_{layer}"]
        block["experts_norm"]["weight"] += 1
        block["experts"]["router"]["logits"]["weight"] = jnp.zeros((8, 16)).at[2 * layer : 2 * layer + 2].set(2)
    output = forward(model, {"params": params}, random_batch(2, 6).inputs)
    assert output.auxiliary_loss == pytest.approx(4.0)
    assert output.statistics["experts/dead"] == 24
    assert "layer 0: [2, 3, 4, 5, 6, 7]" in model.diagnose(jax.device_get(output.statistics))[0]


def test_the_router_stays_float32_under_bfloat16():
    model = tiny(dtype="bfloat16")
    params = jax.tree.map(jnp.asarray, init(tiny())["params"]["layer_0"]["experts"])
    params["router"]["logits"]["weight"] = jnp.eye(8, 16)
    x = jnp.zeros((1, 1, 16)).at[0, 0, :3].set(jnp.array([2, 1, 1.002]))
    apply = jax.jit(lambda: MixtureOfExperts(model).apply({"params": params}, x, random_batch(1, 1).inputs, Mode()))
    assert np.flatnonzero(apply()[2]["experts/load"]).tolist() == [0, 2]
