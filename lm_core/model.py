"""The one interface between a model and the code that trains, scores and samples it."""

import abc
import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from lm_core.backend.caches import until_code_changes
from lm_core.backend.precision import fastest_dtype, matmul
from lm_core.errors import require
from lm_core.parameters import Declaration, Role, declare_linen_layers, find_declaration
from lm_core.settings import Settings
from lm_core.statistics import RECORDED, Statistics, by_layer, gather_losses, gather_statistics, track_modules

Variables = dict[str, Any]
"""Linen collections: "params" learn by gradient, and "state" is whatever a model updates itself."""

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
    """A model returns the first two fields. `ModelConfig.forward` adds what its layers recorded to the others."""

    features: Float[Array, "batch predictions dim"]
    head: Head
    auxiliary_loss: Float[ArrayLike, ""] = 0.0
    """Added to the training objective, and never to a reported loss."""
    statistics: Statistics = {}  # noqa: RUF012  Never changed in place.
    intermediates: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    """Linen's "intermediates" collection, by name and then by layer."""


class Declared(NamedTuple):
    """What a model says of its variables as it creates them."""

    shapes: Variables
    specs: PyTree[P]
    parameters: dict[tuple[str, ...], tuple[jax.ShapeDtypeStruct, Declaration]]

    @property
    def roles(self) -> PyTree[Role]:
        return unflatten_dict({path: declared.role for path, (_, declared) in self.parameters.items()})

    def paths(self, *roles: Role) -> list[tuple[str, ...]]:
        return [path for path, (_, declared) in self.parameters.items() if declared.role in roles]


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings, abc.ABC):
    STATE: ClassVar = ("state", "batch_stats")
    """The collections that a model may update itself in training. Checkpoints hold them."""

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
    def attention_window(self) -> int | None:
        """How far back the model attends, if `resolve` is what limits that."""
        return None

    @property
    def declared(self) -> Declared:
        return _declared(self)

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

    def shrunk(self, max_layers: int) -> Self:
        """A model of the same parts that compiles in seconds, for `octavo check`."""
        return self

    @property
    def total_parameters(self) -> int:
        return sum(array.size for array, _ in self.declared.parameters.values())

    @property
    def active_parameters(self) -> int:
        """Those that one token uses."""
        return round(sum(array.size * declared.share for array, declared in self.declared.parameters.values()))

    def embedding_table(self, variables: Variables) -> Float[Array, "vocab dim"] | None:
        """The first embedding that has a row per token."""
        tables = map(flatten_dict(variables["params"]).get, self.declared.paths("embedding"))
        return next((table for table in tables if table is not None and len(table) == self.vocab_size), None)

    def flops_per_token(self, seq_len: int) -> int:
        """The matmuls of a forward and a backward pass, which cost 2 and 4 operations per weight."""
        is_tied = not self.declared.paths("head")
        weights = (
            array.size * declared.training_uses
            for array, declared in self.declared.parameters.values()
            if array.ndim > 1 and declared.role != "norm" and (is_tied or declared.role != "embedding")
        )
        return round(6 * sum(weights))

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

    def summarize(self, intermediates: dict[str, dict[str, Any]]) -> Statistics:
        """Statistics that take several layers to work out."""
        return {}

    def diagnose(self, statistics: dict[str, np.ndarray]) -> list[str]:
        """Warnings for the user, from the logged statistics."""
        return []

    def init(self, key: PRNGKeyArray, more_collections: Sequence[str] = ()) -> Variables:
        """Fresh variables. Those that name mesh axes come boxed in `nn.Partitioned`."""
        rows = jax.sharding.get_abstract_mesh().size or 1
        inputs = Inputs.of(jnp.zeros((rows, self.lookback + 1), jnp.int32))
        return dict(self.build().init(key, inputs, Mode(), mutable=["params", *self.STATE, *more_collections]))

    def forward(
        self,
        variables: Variables,
        inputs: Inputs,
        mode: Mode,
        key: PRNGKeyArray | None = None,
        mutable: Sequence[str] = (),
    ) -> tuple[Output, Variables]:
        """The output with all that the layers recorded, and the new values of the `mutable` collections.

        Nothing is recorded while decoding.
        """
        recorded = () if mode.decode_length else RECORDED
        with nn.intercept_methods(track_modules) if recorded else contextlib.nullcontext():
            output, updated = self.build().apply(
                variables, inputs, mode, rngs=key, mutable=[*recorded, "calls", *mutable]
            )
        require(isinstance(output, Output), f"{type(self).__name__}'s module must return an lm_core.model.Output.")
        losses, statistics, sown = (updated.get(name, {}) for name in RECORDED)
        losses, intermediates = gather_losses(losses), by_layer(sown)
        statistics = {**gather_statistics(statistics, sown), **self.summarize(intermediates), **output.statistics}
        kept = {name: updated[name] for name in mutable if name in updated}
        loss = sum(losses.values(), output.auxiliary_loss)
        return Output(output.features, output.head, loss, statistics | losses, intermediates), kept

    def apply(self, variables: Variables, inputs: Inputs) -> Output:
        """The forward pass, as scoring runs it."""
        return self.forward(variables, inputs, Mode())[0]


@until_code_changes(1024)
def _declared(model: ModelConfig) -> Declared:
    def trace() -> Declared:
        with nn.intercept_methods(declare_linen_layers):
            boxed = jax.eval_shape(lambda: model.init(jax.random.key(0), ["roles"]))
        roles, shapes = boxed.pop("roles", {}), nn.unbox(boxed)
        params = flatten_dict(shapes["params"])
        parameters = {path: (array, find_declaration(roles, path)) for path, array in params.items()}
        return Declared(shapes, nn.get_partition_spec(boxed), parameters)

    with ThreadPoolExecutor(1) as thread:  # A new thread has no mesh set, and is inside no other trace.
        return thread.submit(trace).result()


def _shapes(tree: Variables) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in flatten_dict(tree, sep="/").items()}
