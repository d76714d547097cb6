"""The start-up check: an accelerator's kernels against plain float32 code, on the device that will run them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from lm_core.errors import UserError, require
from moe_lm.kernels.attention import causal_attention
from moe_lm.kernels.choice import attention_kernel, expert_kernel, platform
from moe_lm.kernels.dispatch import dispatch
from moe_lm.kernels.experts import Experts
from moe_lm.kernels.flash import MIN_LENGTH
from moe_lm.sizes import Sizes

LARGEST = 2048
"""Widths and lengths are the model's own up to here, where the TPU's kernels have reached their largest tiles."""
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1, "float16": 0.1}
"""bfloat16's rounding costs the worst row about 0.01, and a wrong row is off by 0.3 or more."""
OVERRIDE = 'Set model.kernel to "cpu", which runs anywhere: --config.model.kernel=cpu to train, else --kernel=cpu.'


@functools.cache
def check_kernels(config: Sizes, formula: Any, seq_len: int) -> dict[str, float]:
    """Each kernel's worst error, in results and gradients. Raises `UserError` if one is wrong or cannot run."""
    if platform(config) == "cpu":  # The tests cover its kernels.
        return {}
    cases: dict[str, Callable[[], float]] = {}
    if config.num_experts > 1:
        cases["grouped matmul"] = functools.partial(_experts_error, config, formula)
    if attention_kernel(config) is not causal_attention:
        cases["attention"] = functools.partial(_attention_error, config, seq_len)
    errors = {}
    for name, case in cases.items():
        try:
            with jax.set_mesh(None):
                errors[name] = case()
        except Exception as error:  # Compilers and cuDNN refuse in many ways, and the remedy is the same.
            raise UserError(f"The {platform(config)} {name} cannot run here: {error}\n{OVERRIDE}") from error
        require(
            errors[name] < TOLERANCES[config.compute_dtype.name],
            f"The {platform(config)} {name} differs from the plain loop by {errors[name]:.1%} here. {OVERRIDE}",
        )
    return errors


def plain_loop(
    x: Float[Array, "tokens dim"], choices: Int[Array, "tokens k"], weights: Float[Array, "tokens k"], experts: Experts
) -> Float[Array, "tokens dim"]:
    """Every expert computes every token, and those that were not chosen get the weight 0."""
    y = jnp.zeros_like(x)
    for index in range(len(experts.down)):
        expert = jax.tree.map(operator.itemgetter(index), experts)
        y += jnp.where(choices == index, weights, 0).sum(axis=1, keepdims=True) * expert(x)
    return y


def _experts_error(config: Sizes, formula: Any) -> float:
    rng, dim, hidden = np.random.default_rng(0), min(config.dim, LARGEST), min(config.expert_dim, LARGEST)
    shapes = [(4, hidden, dim)] * (len(formula.matrices) - 1) + [(4, dim, hidden)]
    experts = Experts.of(formula, [_normal(rng, shape) * shape[2] ** -0.5 for shape in shapes])
    # Expert 0 is crowded and expert 2 idle. Expert 4 is on another device.
    choices = np.argsort(rng.normal(size=(LARGEST, 5)) - np.array([2, 0, -99, 0, 0]))[:, :2].astype(np.int32)
    weights = rng.uniform(0.5, 1, choices.shape).astype(np.float32)

    def ours(x: Array, experts: Experts, choices: Array, weights: Array) -> Array:
        return dispatch(x.astype(config.compute_dtype), choices, weights, experts, expert_kernel(config))

    def plain(x: Array, experts: Experts, choices: Array, weights: Array) -> Array:
        return plain_loop(x, choices, weights, experts)

    cases = [(choices, weights), (np.full_like(choices, 4), weights)]
    return _worst_error(ours, plain, (_normal(rng, (LARGEST, dim)), experts), cases)


def _attention_error(config: Sizes, seq_len: int) -> float:
    length = min(max(seq_len, MIN_LENGTH), LARGEST)
    window = length // 2 if (config.sliding_window or seq_len) < seq_len else length
    rng, group = np.random.default_rng(0), config.num_heads // config.num_kv_heads
    qkv = tuple(_normal(rng, (2, length, heads, config.head_size)) for heads in (2 * group, 2, 2))
    whole = np.tile(np.arange(length, dtype=np.int32), (2, 1))
    packed = whole % np.array([[length // 3 + 1], [length - length // 5]], np.int32)

    def ours(queries: Array, keys: Array, values: Array, positions: Array) -> Array:
        rounded = (x.astype(config.compute_dtype) for x in (queries, keys, values))
        return attention_kernel(config)(*rounded, positions, window)

    return _worst_error(ours, functools.partial(causal_attention, window=window), qkv, [(whole,), (packed,)])


def _normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def _worst_error(
    ours: Callable[..., Array], plain: Callable[..., Array], inputs: PyTree[np.ndarray], cases: list[PyTree[np.ndarray]]
) -> float:
    """The largest relative error of any one row, since a norm over everything would hide a wrong edge."""

    @jax.jit
    def compare(inputs: PyTree[Array], case: PyTree[Array], dy: Array) -> Array:
        def results(function: Callable[..., Array]) -> list[Array]:
            y, pullback = jax.vjp(lambda *inputs: function(*inputs, *case).astype(jnp.float32), *inputs)
            return jax.tree.leaves((y, pullback(dy)))

        errors = []
        for actual, expected in zip(results(ours), results(plain), strict=True):
            sizes = jnp.linalg.norm(expected, axis=-1)
            error = jnp.linalg.norm(actual - expected, axis=-1) / (sizes + sizes.mean() + 1e-3)
            errors.append(jnp.nan_to_num(error, nan=jnp.inf).max())
        return jnp.stack(errors).max()

    dy = _normal(np.random.default_rng(1), inputs[0].shape)
    return max(float(compare(inputs, case, dy)) for case in cases)
