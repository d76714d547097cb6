"""Dispatch and each platform's grouped matmul, against the paper's formula as a plain loop."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lm_core.backend.compiler import batch_options
from moe_lm.experts import SwiGLU
from moe_lm.kernels import cpu, gpu, tpu
from moe_lm.kernels.dispatch import _argsort, dispatch
from moe_lm.kernels.experts import Experts
from tests.helpers import assert_close

DIM, HIDDEN = 8, 12


def plain_loop(x, choices, weights, experts):
    y = jnp.zeros_like(x)
    for index, (gate, up, down) in enumerate(zip(*experts.up, experts.down, strict=True)):
        weight = jnp.where(choices == index, weights, 0).sum(axis=1, keepdims=True)
        y += weight * ((jax.nn.silu(x @ gate.T) * (x @ up.T)) @ down.T)
    return y


SPARSE = {kernel: functools.partial(dispatch, kernel=kernel.grouped_experts) for kernel in (cpu, gpu, tpu)}


@pytest.fixture(params=[cpu, gpu, tpu], ids=["cpu", "gpu", "tpu"])
def sparse(request):
    return SPARSE[request.param]


@jax.jit(static_argnums=0)
def value_and_gradients(layer, x, choices, weights, experts):
    y, pullback = jax.vjp(lambda x, weights, experts: layer(x, choices, weights, experts), x, weights, experts)
    return y, pullback(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))


def random_case(seed, tokens, num_experts, k, skew, dim=DIM, hidden=HIDDEN):
    rng = np.random.default_rng(seed)
    preference = rng.normal(size=(tokens, num_experts)) + skew * rng.normal(size=num_experts)
    shapes = (hidden, dim), (hidden, dim), (dim, hidden)
    experts = Experts.of(
        SwiGLU(), [0.3 * rng.normal(size=(num_experts, *shape)).astype(np.float32) for shape in shapes]
    )
    x, weights = rng.normal(size=(tokens, dim)).astype(np.float32), rng.random((tokens, k), np.float32)
    return x, np.argsort(preference)[:, :k].astype(np.int32), weights, experts


@pytest.mark.parametrize(("tokens", "num_experts", "k"), [(1, 8, 2), (70, 10, 1), (150, 8, 2), (512, 3, 3)])
def test_any_routing_matches_the_plain_loop(sparse, tokens, num_experts, k):
    for seed, skew in enumerate([0, 0, 1, 1, 3, 100]):
        case = random_case(seed, tokens, num_experts, k, skew)
        assert_close(value_and_gradients(sparse, *case), value_and_gradients(plain_loop, *case), 1e-4)


def test_collapsed_routing_leaves_other_experts_exactly_zero_gradient(sparse):
    x, choices, weights, experts = random_case(0, 150, 8, 2, 0)
    choices[:] = [0, 1]
    result = value_and_gradients(sparse, x, choices, weights, experts)
    assert_close(result, value_and_gradients(plain_loop, x, choices, weights, experts), 1e-4)
    for gradient in jax.tree.leaves(result[1][2]):
        assert gradient[:2].all()
        assert not gradient[2:].any()


def test_choices_that_are_elsewhere_add_nothing(sparse):
    x, choices, weights, experts = random_case(0, 150, 8, 2, 0)
    for elsewhere in (2 * choices - 3, choices + 8):
        case = x, elsewhere, weights, experts
        assert_close(value_and_gradients(sparse, *case), value_and_gradients(plain_loop, *case), 1e-4)


def test_tpu_tiles_may_overhang_the_matrices(monkeypatch):
    monkeypatch.setattr(tpu, "TILE_BYTES", 512)
    x, *rest = random_case(0, 100, 3, 2, 1, dim=136, hidden=264)
    actual, expected = (value_and_gradients(layer, x / 4, *rest) for layer in (SPARSE[tpu], plain_loop))
    for ours, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize(("num_experts", "k", "shards"), [(8, 2, 1), (64, 8, 1), (8, 2, 8)])
def test_the_gpu_computes_little_more_than_the_chosen_rows(num_experts, k, shards, monkeypatch):
    computed, project_up = [], Experts.project_up

    def counting(experts, x):
        jax.debug.callback(lambda _: computed.append(len(x)), x[0, 0])
        return project_up(experts, x)

    monkeypatch.setattr(Experts, "project_up", counting)
    tokens, local = 8192, num_experts // shards
    layer = jax.jit(functools.partial(SPARSE[gpu], all_experts=num_experts))
    for skew, spare in ((0, 0.25), (0.3, 0.5), (100, 1.5)):
        x, choices, weights, experts = random_case(0, tokens, num_experts, k, skew)
        computed.clear()
        layer(x, choices, weights, jax.tree.map(lambda stack: stack[:local], experts)).block_until_ready()
        jax.effects_barrier()
        chosen, even = np.sum(choices < local), tokens * k / shards
        assert chosen <= sum(computed) <= max(chosen, even) + spare * even


@pytest.mark.parametrize("sparse", [cpu, tpu], indirect=True)
def test_an_expert_that_nobody_chose_is_never_computed(sparse):
    x, choices, weights, experts = random_case(0, 150, 8, 2, 0)
    choices[:] = [2, 5]
    for matrices in jax.tree.leaves(experts):
        matrices[[0, 1, 3, 4, 6, 7]] = np.nan
    assert all(
        np.isfinite(array).all() for array in jax.tree.leaves(value_and_gradients(sparse, x, choices, weights, experts))
    )


def test_bfloat16_keeps_float32_weight_gradients(sparse):
    x, choices, weights, experts = random_case(0, 150, 8, 2, 0)
    y, (_, _, gradients) = value_and_gradients(sparse, x.astype(jnp.bfloat16), choices, weights, experts)
    expected_y, (_, _, expected) = value_and_gradients(plain_loop, x, choices, weights, experts)
    assert gradients.up[0].dtype == jnp.float32
    for actual, wanted in zip(*map(jax.tree.leaves, ((y, gradients), (expected_y, expected))), strict=True):
        assert np.linalg.norm(actual - wanted) < 0.02 * np.linalg.norm(wanted)


def test_the_cpu_multiplies_in_bfloat16_and_keeps_nothing_whole_in_it():
    x, choices, weights, experts = random_case(0, 96, 4, 2, 0, dim=64, hidden=160)
    lowered = value_and_gradients.lower(SPARSE[cpu], x.astype(jnp.bfloat16), choices, weights, experts)
    program = lowered.compile(batch_options()).as_text()
    types = dict(re.findall(r"%(\S+) = (\w+)\[", program))
    operands = [name for pair in re.findall(r" dot\(%(\S+), %(\S+)\)", program) for name in pair]
    assert {types[name] for name in operands} == {"bf16"}
    assert not re.search(r"dynamic_update_slice.*bf16", lowered.as_text())


def test_a_token_that_chose_nothing_reaches_no_expert(sparse):
    x, choices, weights, experts = random_case(0, 150, 8, 2, 0)
    x[::7], choices[::7] = np.nan, -1
    assert all(
        np.isfinite(array).all()
        for array in jax.tree.leaves(value_and_gradients(sparse, x, choices, weights, experts)[1][2])
    )


@pytest.mark.parametrize("below", [5, 2**28])
def test_choices_sort_stably_even_when_a_packed_key_would_overflow(below):
    keys = np.random.default_rng(0).integers(below - 5, below, 100, np.int32)
    np.testing.assert_array_equal(_argsort(jnp.asarray(keys), below), np.argsort(keys, kind="stable"))
