"""The one interface between a model and the code that trains, scores and samples it."""

import abc
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from lm_core.backend.precision import fastest_dtype, matmul
from lm_core.errors import require
from lm_core.settings import Settings

Variables = dict[str, Any]
"""Linen collections: "params" learn by gradient, and "state" is whatever a model updates itself."""

Statistics = dict[str, Float[Array, "..."]]

NO_DOMAIN = -1


class Inputs(NamedTuple):
    tokens: Int[Array, "batch length"]
    positions: Int[Array, "batch length"]
    """How many earlier tokens of the same document are in view."""
    documents: Int[Array, "batch length"]
    """Equal within a document of a row, and 0 for padding."""
    domains: Int[Array, " batch"]
    """Which source of a mixture each row comes from, or `NO_DOMAIN` for a prompt or a new file."""

    @property
    def is_real(self) -> Bool[Array, "batch length"]:
        return self.documents > 0

    @classmethod
    def of(cls, tokens: Int[Array, "batch length"]) -> "Inputs":
        """Each row as one whole document."""
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        return cls(tokens, positions, jnp.ones_like(tokens), jnp.full(len(tokens), NO_DOMAIN))


@dataclass(frozen=True)
class Mode:
    training: bool = False
    decode_length: int = 0
    """While decoding: the most tokens that the sequence will reach. The model keeps what it needs of the past in
    the "cache" collection, which the first call creates from the whole prompt; later calls bring one token each."""


class Head(NamedTuple):
    """The output layer. It is handed over unapplied, so that the loss need not hold all logits at once."""

    weight: Float[Array, "vocab dim"]
    bias: Float[Array, " vocab"] | None = None

    def __call__(self, features: Float[Array, "*tokens dim"]) -> Float[Array, "*tokens vocab"]:
        logits = matmul(features, self.weight, jnp.float32)
        return logits if self.bias is None else logits + jnp.broadcast_to(self.bias, logits.shape)


class Output(NamedTuple):
    features: Float[Array, "batch predictions dim"]
    head: Head
    auxiliary_loss: Float[Array, ""]
    """Added to the training objective, and never to a reported loss."""
    statistics: Statistics
    """Logged under their names, averaged over the steps since the last log."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings, abc.ABC):
    vocab_size: int | None = None
    """Rows of the embedding and the head. By default the tokenizer's size; more is padding."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Precision of the matmuls. "auto" is bfloat16 where the hardware has it, else float32."""

    @abc.abstractmethod
    def build(self) -> nn.Module:
        """A module that maps `(Inputs, Mode)` to an `Output`."""

    @property
    def lookback(self) -> int:
        """Leading tokens of a training or scoring window that serve as context only and get no prediction."""
        return 0

    @property
    def reach(self) -> int | None:
        """How far back the model attends, if `resolve` is what limits that."""
        return None

    @property
    def compute_dtype(self) -> np.dtype:
        return jnp.dtype(fastest_dtype() if self.dtype == "auto" else self.dtype)

    def resolve(self, vocab_size: int, seq_len: int) -> Self:
        """Fills in what depends on the data or the machine, as a run records it."""
        require(
            (self.vocab_size or vocab_size) >= vocab_size,
            f"model.vocab_size is {self.vocab_size}, but the tokenizer has {vocab_size} tokens. Leave it unset.",
        )
        return replace(self, vocab_size=self.vocab_size or vocab_size, dtype=self.compute_dtype.name)  # type: ignore[arg-type]

    def active_parameters(self, params: Variables) -> int:
        """How many of `params`, which may be shapes alone, one token uses."""
        return sum(param.size for param in jax.tree.leaves(params))

    @abc.abstractmethod
    def flops_per_token(self, seq_len: int) -> int:
        """The matmuls of a forward and a backward pass, which cost 2 and 4 operations a weight."""

    def inherit(self, parent: "ModelConfig", weights: Variables, fresh: Variables) -> Variables:
        """The variables to start from, given a parent model's `weights` and this model's `fresh` ones."""
        ours, theirs = _shapes(fresh["params"]), _shapes(weights["params"])
        for name in ours | theirs:
            require(
                ours.get(name) == theirs.get(name),
                f"init_from does not fit this model: {name} is {theirs.get(name, 'absent')} there "
                f"and {ours.get(name, 'absent')} here. Give both the same model settings.",
            )
        fitting = {name: weights[name] for name in fresh if _shapes(weights.get(name, {})) == _shapes(fresh[name])}
        return jax.tree.map(lambda old, new: old.astype(new.dtype), fresh | fitting, fresh)

    def check_kernels(self, seq_len: int) -> None:
        """Called on the real devices before any work. Raises `UserError` if they compute this model wrongly."""

    def diagnose(self, statistics: dict[str, np.ndarray]) -> list[str]:
        """Warnings for the user, from the logged statistics."""
        return []

    def init(self, key: PRNGKeyArray) -> Variables:
        """Fresh variables. Those that name mesh axes come boxed in `nn.Partitioned`."""
        rows = jax.sharding.get_abstract_mesh().size or 1
        inputs = Inputs.of(jnp.zeros((rows, self.lookback + 1), jnp.int32))
        return dict(self.build().init(key, inputs, Mode(), mutable=["params", "state"]))

    def apply(self, variables: Variables, inputs: Inputs) -> Output:
        """The forward pass, as scoring runs it."""
        return cast(Output, self.build().apply(variables, inputs, Mode()))


def _shapes(tree: Variables) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in flatten_dict(tree, sep="/").items()}
