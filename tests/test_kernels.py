"""Flash attention, the choice of kernels, and the start-up check."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import octavo
from moe_lm.experts import SwiGLU
from moe_lm.kernels import choice as kernels
from moe_lm.kernels import cpu, flash, gpu, tpu
from moe_lm.kernels.attention import LONG, causal_attention
from moe_lm.kernels.check import check_kernels
from octavo import UserError
from tests.helpers import assert_close, moe_config, tiny

# cuDNN cannot run here. XLA's implementation of the same call checks the masks, the window and the padding.
CUDNN_BY_XLA = functools.partial(flash.cudnn, implementation="xla")


def textbook_attention(queries, keys, values, positions, window):
    keys, values = (jnp.repeat(x, queries.shape[2] // x.shape[2], axis=2) for x in (keys, values))
    index = jnp.arange(positions.shape[1])
    distance = (index[:, None] - index[None])[None]
    visible = (distance >= 0) & (distance < window) & (distance <= positions[:, :, None])
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys) / np.sqrt(queries.shape[3])
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=visible[:, None]), values)


@jax.jit(static_argnums=(0, 3))
def value_and_gradients(attention, qkv, positions, window):
    y, pullback = jax.vjp(lambda *qkv: attention(*qkv, positions, window), *qkv)
    return y, pullback(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))


@pytest.mark.parametrize("kernel", [flash.splash, CUDNN_BY_XLA], ids=["splash", "cudnn"])
@pytest.mark.parametrize(("length", "window"), [(131, 131), (530, 70)])
def test_flash_attention_keeps_documents_and_the_window(kernel, length, window):
    rng, index = np.random.default_rng(0), np.arange(length, dtype=np.int32)
    qkv = [rng.standard_normal((2, length, heads, 6), np.float32) for heads in (4, 2, 2)]
    whole = [index, index + 1000]  # The second row begins in the middle of its document.
    packed = [np.where(index < length - 9, (index + 20) % 100, 0), np.maximum(0, index - 40)]  # Padded at either end.
    attention = functools.partial(flash.flash_attention, kernel=kernel)
    for positions in map(np.stack, (whole, packed, [index, index % (length - 1)])):
        actual, expected = (value_and_gradients(f, qkv, positions, window) for f in (attention, textbook_attention))
        assert_close(actual, expected, 2e-5)


def test_cudnn_gets_a_mask_only_when_a_row_has_a_boundary(monkeypatch):
    monkeypatch.setattr("jax.nn.dot_product_attention", lambda q, k, v, mask=None, **_: q + (mask is not None))
    x, documents = jnp.zeros((2, 128, 1, 8)), jnp.ones((2, 128), jnp.int32)
    assert not flash.cudnn(x, x, x, documents, 128).any()
    assert flash.cudnn(x, x, x, documents.at[1, -1].set(2), 128).all()


@pytest.mark.parametrize(
    ("backend", "card", "settings", "experts", "attention"),
    [
        ("cpu", ("cpu", ""), {}, cpu, None),
        ("tpu", ("TPU v5", ""), {}, tpu, flash.splash),
        ("tpu", ("TPU v5", ""), {"dtype": "float32"}, tpu, None),
        ("tpu", ("TPU v5", ""), {"dtype": "float16"}, gpu, None),
        ("tpu", ("TPU v5", ""), {"kernel": "cpu"}, cpu, None),
        ("gpu", ("NVIDIA H100 80GB HBM3", "9.0"), {}, gpu, flash.cudnn),
        ("gpu", ("NVIDIA H100 80GB HBM3", "9.0"), {"dtype": "float32"}, gpu, None),
        ("gpu", ("NVIDIA A10G", "8.6"), {"head_dim": 256}, gpu, None),
        ("gpu", ("NVIDIA GeForce RTX 2080", "7.5"), {"dtype": "float16"}, gpu, None),
        ("gpu", ("AMD Instinct MI300X", "gfx942"), {}, gpu, None),
    ],
)
def test_the_platform_picks_kernels_that_it_can_run(backend, card, settings, experts, attention, monkeypatch):
    device = types.SimpleNamespace(device_kind=card[0], compute_capability=card[1])
    monkeypatch.setattr("jax.default_backend", lambda: backend)
    monkeypatch.setattr("jax.local_devices", lambda: [device])
    model = tiny(**{"dtype": "bfloat16"} | settings)
    assert kernels.expert_kernel(model) is experts.grouped_experts
    chosen = kernels.attention_kernel(model)
    assert chosen.keywords["kernel"] is attention if attention else chosen is causal_attention


def test_the_check_passes_the_tpu_kernels_in_bfloat16():
    errors = check_kernels(tiny(kernel="tpu", dtype="bfloat16"), SwiGLU(), 128)
    assert errors.keys() == {"grouped matmul", "attention"}
    assert all(1e-4 < error < 0.03 for error in errors.values())


def drops_a_row(x, weights, experts, groups, mean_load):
    weights = weights.ravel().at[groups.choices[groups.sizes[0]]].set(0).reshape(weights.shape)
    return cpu.grouped_experts(x, weights, experts, groups, mean_load)


def has_a_wrong_gradient(x, weights, experts, *rest):
    return cpu.grouped_experts(x, weights, experts.replace(up=jax.lax.stop_gradient(experts.up)), *rest)


def does_not_compile(*_):
    raise RuntimeError("out of vector memory")


@pytest.mark.parametrize(
    ("broken", "message"),
    [(drops_a_row, "differs"), (has_a_wrong_gradient, "differs"), (does_not_compile, "out of vector memory")],
)
def test_a_broken_kernel_stops_the_run_and_names_the_override(broken, message, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(tpu, "grouped_experts", broken)
    with pytest.raises(UserError, match=rf"(?s)tpu grouped matmul .*{message}.*--config.model.kernel=cpu"):
        octavo.train(moe_config(text_file, {"model.kernel": "tpu"}), tmp_path)


def test_attention_that_ignores_documents_fails_the_check(monkeypatch):
    def leaky(queries, keys, values, documents, window):
        return jax.nn.dot_product_attention(queries, keys, values, is_causal=True)

    monkeypatch.setattr(flash, "splash", leaky)
    with pytest.raises(UserError, match="tpu attention differs"):
        tiny(kernel="tpu", dtype="bfloat16", num_experts=1).check_kernels(128)


def test_long_rows_compute_their_scores_again_and_keep_none():
    length, rng = LONG + 7, np.random.default_rng(0)
    qkv = [rng.standard_normal((1, length, heads, 4), np.float32) for heads in (2, 1, 1)]
    positions = np.arange(length, dtype=np.int32)[None] % 700
    actual, expected = (value_and_gradients(f, qkv, positions, 900) for f in (causal_attention, textbook_attention))
    assert_close(actual, expected, 2e-5)
    kept = jax.eval_shape(lambda *qkv: jax.vjp(lambda *qkv: causal_attention(*qkv, positions, 900), *qkv)[1], *qkv)
    assert sum(array.size for array in jax.tree.leaves(kept) if array.dtype == np.float32) < length**2 / 8
