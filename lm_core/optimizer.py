"""Optimizers and learning-rate schedules."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree
from optax.contrib import MuonDimensionNumbers

from lm_core.errors import require
from lm_core.mesh import share_among_copies
from lm_core.model import Variables
from lm_core.parameters import Role
from lm_core.settings import Part

NOT_FOR_MUON: tuple[Role, ...] = ("embedding", "head", "router", "norm")
"""Lookup tables, classifiers and scales, where orthogonal updates hurt."""


class TrainState(NamedTuple):
    step: Int[Array, ""]
    variables: Variables
    optimizer: optax.OptState


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Part):
    """For an optimizer of your own, subclass this and override `direction`, `rate_schedule` or all of `build`."""

    name: Literal["sgd", "adamw", "muon"] = "adamw"
    """Muon updates the hidden matrices, and leaves embeddings, the head, routers and norms to AdamW with Nesterov
    momentum."""
    learning_rate: float = 1e-3
    """The peak rate. Muon's updates are scaled to the size of AdamW's, so both share it."""
    embedding_scale: float = 1.0
    """The embedding's rate, as a multiple of `learning_rate`. A tied head shares it."""
    head_scale: float = 1.0
    """The same for the head."""
    query_key_scale: float = 1.0
    """The same for attention's query and key matrices."""
    schedule: Literal["step", "cosine", "wsd"] = "step"
    """After warm-up: step decay, a cosine, or stable and then a linear decay."""
    warmup: float = 0.0
    """Fraction of the steps over which the rate rises from 0."""
    boundaries: tuple[float, ...] = (0.8, 0.9)
    """Step decay: the fractions of the steps at which the rate drops."""
    decay: float = 0.316
    """Step decay: the factor of each drop."""
    cooldown: float = 0.2
    """Warm-up-stable-decay: the fraction of the steps spent decaying."""
    final_scale: float = 0.0
    """Cosine and warm-up-stable-decay: the last rate as a fraction of the peak."""
    max_rate: float | None = None
    """A ceiling on the schedule. A run that is given more steps sets it to the rate that it had decayed to."""
    weight_decay: float = 0.0
    """Decoupled decay of matrices; biases and norms have none."""
    clip_norm: float | None = 1.0
    """Gradients with a larger global norm are scaled down to it."""
    beta1: float = 0.9
    """AdamW's momentum."""
    beta2: float = 0.95
    """AdamW's memory of squared gradients."""
    muon_momentum: float = 0.95
    """Muon's momentum."""
    muon_iterations: int = 5
    """Newton-Schulz iterations, which are nearly all of Muon's cost. Small matrices do as well with 3.
    Fewer than 5 start from the Schatten-4 norm, and not the Frobenius norm."""

    def validate(self) -> None:
        self.require_positive("clip_norm", "cooldown", "muon_iterations")
        self.require_nonnegative("learning_rate", "weight_decay", "embedding_scale", "head_scale", "query_key_scale")
        require((self.max_rate or 0) >= 0, f"optimizer.max_rate must be 0 or more, not {self.max_rate}.")
        for name in ("warmup", "decay", "cooldown", "final_scale"):
            require(0 <= getattr(self, name) <= 1, f"optimizer.{name} is a fraction, from 0 to 1.")
        for name in ("beta1", "beta2", "muon_momentum"):
            require(0 <= getattr(self, name) < 1, f"optimizer.{name} must be at least 0 and below 1.")
        require(
            all(0 <= boundary <= 1 for boundary in self.boundaries),
            f"optimizer.boundaries are fractions of the steps, from 0 to 1, not {self.boundaries}.",
        )
        require(
            self.name == type(self).name or type(self).direction is OptimizerConfig.direction,
            f"{type(self).__name__} has an update rule of its own, so optimizer.name={self.name} would do nothing.",
        )

    @property
    def follows_schedule(self) -> bool:
        """Whether `rate_schedule` is known to be the rate: an own `build` may use any."""
        own = type(self)
        return own.build is OptimizerConfig.build or own.rate_schedule is not OptimizerConfig.rate_schedule

    def direction(self, roles: PyTree[Role]) -> optax.GradientTransformation:
        """From clipped gradients to the update before weight decay, the rate and the minus sign."""
        if self.name == "sgd":
            return optax.identity()
        return optax.scale_by_adam(self.beta1, self.beta2) if self.name == "adamw" else _muon(self, roles)

    def rate_schedule(self, steps: int) -> optax.Schedule:
        """The learning rate, given how many of the run's `steps` are done."""
        peak, warmup = self.learning_rate, round(self.warmup * steps)
        if self.schedule == "step":
            drops = [round(boundary * steps) for boundary in self.boundaries]
            after_warmup = optax.piecewise_constant_schedule(peak, {at: self.decay ** drops.count(at) for at in drops})
        elif self.schedule == "cosine":
            cosine = optax.cosine_decay_schedule(peak, max(1, steps - warmup), self.final_scale)
            after_warmup = optax.join_schedules([optax.constant_schedule(peak), cosine], [warmup])
        else:
            cooldown = max(1, round(self.cooldown * steps))
            after_warmup = optax.linear_schedule(peak, peak * self.final_scale, cooldown, steps - cooldown)

        def schedule(done: Int[Array, ""] | int) -> Float[Array, ""]:
            rate = after_warmup(done) * jnp.minimum(1.0, (done + 1) / max(1, warmup))
            return rate if self.max_rate is None else jnp.minimum(rate, self.max_rate)

        return schedule

    def build(self, steps: int, roles: PyTree[Role]) -> optax.GradientTransformation:
        """`roles` has the shape of the parameters."""
        chain = optax.chain(
            _clip(self.clip_norm) if self.clip_norm else optax.identity(),
            self.direction(roles),
            optax.add_decayed_weights(self.weight_decay, lambda params: jax.tree.map(_decays, params, roles)),
            optax.scale_by_learning_rate(self.rate_schedule(steps)),
        )
        scales = {"embedding": self.embedding_scale, "head": self.head_scale, "query_key": self.query_key_scale}

        def update(gradients: PyTree[Array], state: optax.OptState, params: PyTree[Array] = None) -> PyTree[Array]:
            # Around the chain and not in it, where a link would change the state that checkpoints hold.
            updates, state = chain.update(gradients, state, params)
            return jax.tree.map(lambda update, role: update * scales.get(role, 1), updates, roles), state

        return optax.GradientTransformation(chain.init, update)


def _decays(param: Array, role: Role) -> bool:
    return param.ndim > 1 and role != "norm"


def _clip(max_norm: float) -> optax.GradientTransformation:
    """As a product, clipping fuses into the update. Optax's divides, and XLA would store the quotients."""
    return optax.stateless(
        lambda gradients, _: optax.tree.scale(jnp.minimum(1, max_norm / optax.tree.norm(gradients)), gradients)
    )


def _muon(config: OptimizerConfig, roles: PyTree[Role]) -> optax.GradientTransformation:
    """Rate 1 and a flipped sign leave the bare direction, so that all optimizers share the decay and the schedule."""
    muon = optax.contrib.muon(
        learning_rate=1.0,
        ns_steps=config.muon_iterations,
        # A tighter bound on the singular values, so that the small ones have less far to go.
        preconditioning="schatten" if config.muon_iterations < 5 else "frobenius",
        beta=config.muon_momentum,
        adam_b1=config.beta1,
        adam_b2=config.beta2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(_matrix_axes, params, roles, is_leaf=_is_masked),
        consistent_rms=0.2,
    )
    return optax.chain(muon, optax.stateless_with_tree_map(lambda update, _: -share_among_copies(update)))


def _matrix_axes(param: Array | optax.MaskedNode, role: Role) -> MuonDimensionNumbers | optax.MaskedNode | None:
    """Muon's matrices are the last two axes, so each expert of a stack is orthogonalised on its own."""
    if isinstance(param, optax.MaskedNode):
        return param
    if param.ndim < 2 or role in NOT_FOR_MUON:
        return None
    return MuonDimensionNumbers(reduction_axis=param.ndim - 1, output_axis=param.ndim - 2)


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)
