import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lm_core.data.batches import Layout, Windows
from octavo import MLPConfig, load_config
from tests.helpers import assert_close, init, logits


def test_logits_match_the_articles_formula_across_names():
    model = MLPConfig(vocab_size=9, context=3, embed_dim=2, hidden_dim=5, initialisation="normal", dtype="float32")
    params = jax.device_get(init(model)["params"])
    batch = Layout(6, model.lookback, 0, 0).batch(Windows(jnp.array([[7, 8, 0, 1, 2, 3, 4, 0, 5]]), jnp.array([0])))
    contexts = [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 0, 0]]
    assert batch.targets.tolist() == [[1, 2, 3, 4, 0, 5]]

    embedded = params["embedding"][np.array(contexts)].reshape(6, -1)
    hidden = np.tanh(embedded @ params["hidden_0"]["weight"].T + params["hidden_0"]["bias"])
    assert_close(
        logits(model, init(model), batch.inputs)[0], hidden @ params["head"]["weight"].T + params["head"]["bias"]
    )


def test_makemore_has_the_articles_sizes_and_initialisation():
    params = init(load_config("makemore").model.resolve(vocab_size=27, seq_len=1))["params"]
    values = np.concatenate([param.ravel() for param in jax.tree.leaves(params)])
    assert len(values) == 27 * 10 + 50 * 10 + 10 + 10 * 27 + 27
    assert values.std() == pytest.approx(1, abs=0.1)


def test_depth_and_activation_are_config():
    model = MLPConfig(
        vocab_size=9, context=1, embed_dim=3, hidden_dim=5, num_layers=2, activation="relu", dtype="float32"
    )
    params = jax.device_get(init(model)["params"])
    x = params["embedding"][4]
    for layer in ("hidden_0", "hidden_1"):
        x = np.maximum(0, params[layer]["weight"] @ x)
    batch = Layout(1, 0, 0, 0).batch(Windows(jnp.array([[4, 1]]), jnp.array([0])))
    assert_close(logits(model, init(model), batch.inputs)[0, 0], params["head"]["weight"] @ x)
