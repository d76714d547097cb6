"""What a router is given, and what it returns."""

import abc
import functools
from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lm_core.model import Inputs, Mode
from lm_core.parameters import declare
from lm_core.settings import Part
from lm_core.statistics import Statistics, StepTotal, mean_over_step

BALANCE_LOSS = StepTotal("router/balance_loss")


class Routing(NamedTuple):
    experts: Int[Array, "batch length k"]
    """A token's k different experts, its first choice first. k may depend on the mode."""
    weights: Float[Array, "batch length k"]
    loss: Float[Array, ""]
    """Averaged over the layers and added to the training objective."""
    statistics: Statistics
    """Averaged over the layers and logged."""


@dataclass(frozen=True, kw_only=True)
class Router(Part, abc.ABC):
    """A router's fields are its settings, under `model.router`."""

    @abc.abstractmethod
    def route(self, layer: "RouterLayer", x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode) -> Routing:
        """Chooses experts from float32 activations, and never from later tokens.

        It runs inside `layer`, a compact Linen module. So it can create submodules, and use `layer.param`,
        `layer.make_rng("router")` in training, `layer.variable("state", ...)` for what it updates without gradients,
        and `layer.variable("cache", ...)` for what it remembers while decoding.
        """

    def experts_per_token(self, num_experts: int, top_k: int, mode: Mode) -> int:
        """The k that `route` returns, for counting active parameters and FLOPs."""
        return top_k


class RouterLayer(nn.Module):
    """One layer's router: the home of its variables."""

    router: Router
    num_experts: int
    top_k: int
    init_std: float

    @nn.compact
    def __call__(self, x: Float[Array, "batch length dim"], inputs: Inputs, mode: Mode) -> Routing:
        declare(self, "router")
        return self.router.route(self, x, inputs, mode)


@functools.partial(jax.jit, inline=True)  # Traced once for all layers.
def mean_over_tokens(values: Float[Array, "batch length *rest"], inputs: Inputs) -> Float[Array, "*rest"]:
    """The mean over the whole batch, on all devices, without its padding."""
    is_real = jnp.expand_dims(inputs.is_real, range(2, values.ndim))
    return jnp.where(is_real, values, 0).sum(axis=(0, 1)) / jnp.maximum(1, is_real.sum())


def expert_load(experts: Int[Array, "batch length k"], num_experts: int, inputs: Inputs) -> Float[Array, " experts"]:
    """Each expert's share of the assignments, over all of the step's microbatches so far. The shares add up to 1."""
    load = mean_over_tokens(jax.nn.one_hot(experts, num_experts).mean(axis=2), inputs)
    return mean_over_step(load, inputs.is_real.sum())


def balance_loss(
    experts: Int[Array, "batch length k"], probabilities: Float[Array, "batch length experts"], inputs: Inputs
) -> Float[Array, ""]:
    """1 when the load is even (Fedus et al., 2021)."""
    num_experts = probabilities.shape[-1]
    load = expert_load(experts, num_experts, inputs)
    return num_experts * jnp.sum(load * mean_over_step(mean_over_tokens(probabilities, inputs), inputs.is_real.sum()))


def sum_so_far(
    layer: RouterLayer, name: str, values: Float[Array, "batch length n"], inputs: Inputs, mode: Mode
) -> Float[Array, "batch length n"]:
    """The sum over each token's document, up to and including that token. Decoding caches it under `name`."""

    def join(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return earlier[0] | later[0], later[1] + jnp.where(later[0], 0, earlier[1])

    starts = inputs.positions[..., None] == 0
    has_started, sums = jax.lax.associative_scan(join, (starts, jax.lax.stop_gradient(values)), axis=1)
    if mode.decode_length:
        past = layer.variable("cache", name, jnp.zeros_like, sums[:, -1:])
        sums += jnp.where(has_started, 0, past.value)
        past.value = sums[:, -1:]
    return sums
