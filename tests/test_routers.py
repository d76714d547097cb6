import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lm_core.model import NO_DOMAIN, Inputs, Mode
from lm_core.statistics import RECORDED, by_layer, track_modules
from moe_lm.experts.layer import MixtureOfExperts
from moe_lm.routers import AllExperts, ByDomain, DocumentPool, LossFree, RouterLayer, TopK, Tree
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
    layer, inputs = MixtureOfExperts(model, model.router, model.expert), random_batch(1, 1).inputs
    with nn.intercept_methods(track_modules):
        _, sown = jax.jit(lambda: layer.apply({"params": params}, x, inputs, Mode(), mutable=RECORDED))()
    assert np.flatnonzero(by_layer(sown["intermediates"])["load"]["model"]).tolist() == [0, 2]


def call(router, x, matrices, *, experts, top_k, training=False, domain=NO_DOMAIN, **variables):
    """Routes one document with the given matrices. Returns the routing and the router's new state."""
    inputs = Inputs.of(jnp.zeros((1, len(x)), jnp.int32))._replace(domains=jnp.array([domain]))
    variables["params"] = {name: {"weight": matrix} for name, matrix in matrices.items()}
    layer = RouterLayer(router, experts, top_k, 0.02)
    return layer.apply(variables, jnp.array([x]), inputs, Mode(training), mutable=["state"])


def test_the_loss_free_bias_picks_experts_leaves_weights_alone_and_moves_against_the_load():
    x, state = np.log([[4.0, 3, 2, 1]]), {"bias": jnp.array([0, 0, 0.15, 0])}
    settings = {"experts": 4, "top_k": 2, "state": state}
    routing, updated = call(LossFree(bias_rate=0.01), x, {"logits": jnp.eye(4)}, training=True, **settings)
    assert routing.experts.tolist() == [[[0, 2]]]
    assert_close(routing.weights, np.array([[[4 / 6, 2 / 6]]]))
    assert_close(updated["state"]["bias"], np.array([-0.01, 0.01, 0.14, 0.01]))
    assert_close(call(LossFree(), x, {"logits": jnp.eye(4)}, **settings)[1]["state"], state)


def test_all_experts_train_and_the_top_two_infer():
    x, matrices = np.log([[1.0, 6, 0.5, 2.5]]), {"logits": jnp.eye(4)}
    training, inference = (call(AllExperts(), x, matrices, experts=4, top_k=2, training=t)[0] for t in (True, False))
    assert (training.experts.tolist(), inference.experts.tolist()) == ([[[1, 3, 0, 2]]], [[[1, 3]]])
    assert_close(training.weights, np.array([[[0.6, 0.25, 0.1, 0.05]]]))


def test_the_tree_mixes_paths_in_training_and_descends_greedily_at_inference():
    right = np.array([0.6, 0.1, 0.45])
    x, matrices = [np.log(right / (1 - right))], {"nodes": jnp.eye(3)}
    soft, hard = (call(Tree(), x, matrices, experts=4, top_k=2, training=t)[0] for t in (True, False))
    assert soft.experts.tolist() == [[[0, 2, 3, 1]]]
    assert_close(soft.weights, np.array([[[0.4 * 0.9, 0.6 * 0.55, 0.6 * 0.45, 0.4 * 0.1]]]))
    assert soft.statistics["router/entropy"] == pytest.approx(
        np.mean(-right * np.log(right) - (1 - right) * np.log(1 - right))
    )
    assert (hard.experts.tolist(), hard.weights.tolist()) == ([[[2]]], [[[1.0]]])


def test_a_document_keeps_to_the_pool_that_its_prefix_favoured():
    x = np.log([[5.0, 4, 0.5, 0.5], [5, 4, 0.5, 0.5], [1, 2, 6, 1], [1, 2, 6, 1]])
    routing, _ = call(DocumentPool(pool_size=2), x, {"logits": jnp.eye(4)}, experts=4, top_k=1)
    assert routing.experts.ravel().tolist() == [0, 0, 1, 2]


def test_a_domain_has_its_own_experts_and_is_guessed_from_the_prefix_without_a_label():
    x = [[3.0, 0, 1, 2], [0, 1, 3, 2], [0, 9, 3, 2]]
    settings = {"matrices": {"logits": jnp.eye(4), "domain": jnp.eye(2, 4)}, "experts": 4, "top_k": 1}
    chosen = {
        d: call(ByDomain(groups=2), x, domain=d, **settings)[0].experts.ravel().tolist() for d in (0, 1, NO_DOMAIN)
    }
    assert chosen == {0: [0, 2, 2], 1: [3, 3, 1], NO_DOMAIN: [0, 2, 1]}
