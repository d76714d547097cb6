import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lm_core.data.batches import PADDING, Layout, Windows
from lm_core.loss import token_losses
from lm_core.model import Inputs
from moe_lm.attention.rope import rotate
from moe_lm.kernels.attention import causal_attention
from tests.helpers import TINY, assert_close, assert_identical, forward, init, logits, random_batch, tiny


def packed(rows):
    """A batch from rows of ids, where 0 ends a document."""
    tokens = jnp.array(rows)
    return Layout(tokens.shape[1] - 1, 0, 0, 0).batch(Windows(tokens, jnp.zeros(len(rows), jnp.int32)))


@pytest.mark.parametrize(("length", "window"), [(5, 5), (150, 150), (150, 20)])
def test_attention_matches_a_loop_over_queries(length, window):
    rng = np.random.default_rng(0)
    queries, keys, values = (rng.normal(size=(1, length, heads, 4)).astype(np.float32) for heads in (6, 2, 2))
    positions = np.concatenate([np.arange(length // 3), np.arange(length - length // 3)])
    expected = np.zeros_like(queries)
    for index, head in np.ndindex(length, 6):
        seen = slice(index - min(positions[index], window - 1), index + 1)
        weights = np.exp(keys[0, seen, head // 3] @ queries[0, index, head] / 2)
        expected[0, index, head] = weights @ values[0, seen, head // 3] / weights.sum()
    assert_close(causal_attention(queries, keys, values, positions[None], window), expected)


def test_rope_is_right_far_out_under_bfloat16():
    x = jax.random.normal(jax.random.key(0), (1, 1, 1, 64), jnp.bfloat16)
    first, second = np.split(np.asarray(x, np.float64).ravel(), 2)
    turned = (first + 1j * second) * np.exp(1j * 4095 * 1e4 ** -(np.arange(32) / 32))
    actual = np.asarray(rotate(x, jnp.array([[4095]]), 1e4), np.float64).ravel()
    np.testing.assert_allclose(actual, np.concatenate([turned.real, turned.imag]), rtol=2**-8, atol=1e-3)


def test_nothing_leaks_from_later_tokens_other_rows_or_earlier_documents():
    before = logits(TINY, init(TINY), packed([[3, 4, 5, 0, 6, 7, 8, 9, 1], [1, 2, 3, 4, 5, 6, 7, 8, 9]]).inputs)
    after = logits(TINY, init(TINY), packed([[9, 1, 2, 0, 6, 7, 8, 2, 1], [5, 5, 5, 0, 5, 5, 5, 5, 5]]).inputs)
    assert_close(after[0, 3:7], before[0, 3:7], 1e-6)
    assert np.abs(after[0, 7] - before[0, 7]).max() > 0.1


def test_a_packed_document_scores_as_it_does_alone():
    together = logits(TINY, init(TINY), packed([[3, 4, 5, 0, 6, 7, 8, 9, 1]] * 2).inputs)
    assert_close(together[0, 3:], logits(TINY, init(TINY), Inputs.of(jnp.array([[0, 6, 7, 8, 9]])))[0])


def test_padding_changes_neither_losses_nor_expert_counts():
    def measure(batch):
        output = forward(TINY, init(TINY), batch.inputs)
        return token_losses(output, batch.targets).sum(), output.auxiliary_loss, output.statistics

    rows = [[3, 4, 5, 0, 6, 7, 8, 9, 1]] * 2
    assert_close(measure(packed([row + [PADDING] * 100 for row in rows])), measure(packed(rows)))


def test_a_shared_expert_adds_a_dense_block_to_the_routed_result():
    config, dense = tiny(num_layers=1, shared_expert_dim=24), tiny(num_layers=1, num_experts=1)
    params, inputs = jax.tree.map(np.array, init(config)["params"]), random_batch(2, 8).inputs
    experts = params["layer_0"]["experts"]
    experts["down"][:] = 0
    block = {**params["layer_0"], "experts": {name: experts[f"shared_{name}"] for name in ("gate", "up", "down")}}
    expected = logits(dense, {"params": {**params, "layer_0": block}}, inputs)
    assert_close(logits(config, {"params": params}, inputs), expected)
    assert config.flops_per_token(8) - tiny(num_layers=1).flops_per_token(8) == 6 * 3 * 16 * 24


def test_stacked_experts_start_at_the_stated_scale():
    experts = init(TINY)["params"]["layer_0"]["experts"]
    assert np.std(experts["gate"]) == pytest.approx(TINY.init_std, rel=0.05)
    assert not np.allclose(experts["gate"][0], experts["gate"][1])


def test_bfloat16_is_close_to_float32_and_keeps_float32_logits():
    inputs, dense = random_batch(2, 8).inputs, tiny(num_experts=1)
    narrow = logits(tiny(num_experts=1, dtype="bfloat16"), init(dense), inputs)
    assert narrow.dtype == jnp.float32
    assert 0 < np.abs(narrow - logits(dense, init(dense), inputs)).mean() < 0.05


def test_scoring_has_no_dropout():
    inputs = random_batch(2, 8).inputs
    assert_identical(logits(tiny(dropout=0.5), init(TINY), inputs), logits(TINY, init(TINY), inputs))
