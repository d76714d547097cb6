import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from lm_core.optimizer import OptimizerConfig
from tests.helpers import TINY, assert_close


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"boundaries": (0.5, 0.8), "decay": 0.1}, {0: 1, 49: 1, 50: 0.1, 79: 0.1, 80: 0.01, 99: 0.01}),
        ({"boundaries": (0.5, 0.501), "decay": 0.1}, {49: 1, 50: 0.01}),
        ({"boundaries": (0.5,), "decay": 0.1, "max_rate": 0.3}, {0: 0.3, 49: 0.3, 50: 0.1}),
        ({"warmup": 0.1}, {0: 0.1, 4: 0.5, 9: 1, 10: 1}),
        ({"schedule": "cosine", "warmup": 0.2, "final_scale": 0.2}, {9: 0.5, 20: 1, 60: 0.6, 100: 0.2}),
        ({"schedule": "wsd", "cooldown": 0.2}, {0: 1, 80: 1, 90: 0.5, 99: 0.05}),
    ],
)
def test_schedules_give_worked_values(settings, rates):
    schedule = OptimizerConfig(learning_rate=1, **settings).rate_schedule(100)
    assert {step: float(schedule(step)) for step in rates} == pytest.approx(rates, rel=1e-5)


def first_update(params, gradients, roles=None, **settings):
    optimizer = OptimizerConfig(**settings).build(100, roles or jax.tree.map(lambda _: "other", params))
    return jax.jit(lambda: optimizer.update(gradients, optimizer.init(params), params)[0])()


def test_sgd_clips_the_global_norm_and_decays_only_matrices():
    params = {"bias": jnp.ones(1), "weight": jnp.ones((1, 1))}
    gradients = {"bias": jnp.array([3.0]), "weight": jnp.array([[4.0]])}
    update = first_update(params, gradients, name="sgd", learning_rate=0.1, clip_norm=1, weight_decay=0.5)
    assert_close(update, {"bias": np.array([-0.06]), "weight": np.array([[-0.08 - 0.05]])})


def test_adamw_first_moves_each_weight_by_the_rate():
    update = first_update(
        {"w": jnp.ones((1, 2))}, {"w": jnp.array([[0.3, -0.01]])}, learning_rate=0.1, weight_decay=0.5
    )
    assert_close(update["w"], np.array([[-0.15, 0.05]]))


@pytest.mark.parametrize("iterations", [3, 5])
def test_muon_orthogonalises_each_expert_and_leaves_tables_to_adam(iterations):
    rng = np.random.default_rng(0)
    table = jnp.asarray(rng.normal(size=(8, 32)), jnp.float32)
    stack = jnp.asarray(rng.normal(size=(3, 8, 32)) * np.array([1, 0.1, 10])[:, None, None], jnp.float32)
    gradients = {"embedding": table, "head": table, "layer": {"gate": stack, "router": {"weight": table}}}
    roles = {"embedding": "embedding", "head": "head", "layer": {"gate": "expert", "router": {"weight": "router"}}}
    update = first_update(
        gradients, gradients, roles, name="muon", learning_rate=1, clip_norm=None, muon_iterations=iterations
    )
    for moved, gradient in zip(update["layer"]["gate"], stack, strict=True):
        left, _, right = np.linalg.svd(gradient, full_matrices=False)
        assert np.sum(-moved * (left @ right)) / np.linalg.norm(moved) / 8**0.5 > 0.97
        assert np.std(moved) == pytest.approx(0.2, rel=0.25)
    for moved in (update["embedding"], update["head"], update["layer"]["router"]["weight"]):
        assert_close(moved / np.abs(moved).mean(), -np.sign(table), 1e-3)


def test_muon_leaves_tables_to_adamw_with_nesterov_momentum_as_its_help_says():
    config = OptimizerConfig(name="muon", learning_rate=0.1, weight_decay=0.5, clip_norm=None)
    optimizer, params = config.build(100, {"head": "head"}), {"head": jnp.ones((2, 3))}
    state, mean, square = optimizer.init(params), 0, 0
    for step, gradient in enumerate(np.random.default_rng(0).normal(size=(3, 2, 3)).astype(np.float32), 1):
        update, state = optimizer.update({"head": gradient}, state, params)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.95 * square + 0.05 * gradient**2
        ahead = 0.9 * mean / (1 - 0.9 ** (step + 1)) + 0.1 * gradient / (1 - 0.9**step)  # Dozat, 2016.
        assert_close(update["head"], -0.1 * (ahead / np.sqrt(square / (1 - 0.95**step)) + 0.5))


def test_scales_multiply_the_rate_of_their_own_weights():
    scales = {"embedding_scale": 4, "head_scale": 3, "query_key_scale": 2}
    ones = jax.tree.map(jnp.ones_like, TINY.declared.shapes["params"])
    update = first_update(ones, ones, TINY.declared.roles, name="sgd", learning_rate=0.1, clip_norm=None, **scales)
    for name, moved in flatten_dict(update, sep="/").items():
        scale = 2 if name.endswith(("query/weight", "key/weight")) else {"embedding": 4, "head": 3}.get(name, 1)
        assert_close(moved, -0.1 * scale)
