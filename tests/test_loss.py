import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from lm_core import loss
from lm_core.backend.precision import matmul
from lm_core.model import Head, Output
from tests.helpers import assert_close


@pytest.mark.parametrize("max_logits", [10**6, 50])
def test_loss_and_gradients_match_optax_whole_or_in_chunks(max_logits, monkeypatch):
    monkeypatch.setattr(loss, "MAX_LOGITS", max_logits)
    rng = np.random.default_rng(0)
    arrays = [jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in ((3, 7, 4), (11, 4), (11,))]
    targets = jnp.asarray(rng.integers(-1, 11, (3, 7)))

    def ours(features, weight, bias):
        output = Output(features, Head(weight, bias))
        return 0.3 * loss.total_loss(output, targets)[0], loss.token_losses(output, targets)

    def expected(features, weight, bias):
        losses = optax.softmax_cross_entropy_with_integer_labels(features @ weight.T + bias[None, None], targets)
        losses = jnp.where(targets >= 0, losses, 0)
        return 0.3 * losses.sum(), losses

    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1, 2), has_aux=True))(*arrays) for f in (ours, expected)))


@pytest.mark.parametrize(("outputs", "inputs"), [(1024, 3), (3, 1024)])
def test_gradients_of_a_matmul_with_many_rows(outputs, inputs):
    rng = np.random.default_rng(0)
    x, weight, dy = (
        rng.normal(size=s).astype(np.float32) for s in ((2048, inputs), (outputs, inputs), (2048, outputs))
    )
    assert_close(
        jax.vjp(matmul, jnp.asarray(x), jnp.asarray(weight))[1](jnp.asarray(dy)), (dy @ weight, dy.T @ x), 1e-3
    )
