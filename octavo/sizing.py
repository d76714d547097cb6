"""`octavo.dry_run`: what a config will cost, worked out from shapes alone, and whether it fits here."""

import dataclasses
import functools
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree
from rich.filesize import decimal

from lm_core.backend.devices import whole_devices
from lm_core.backend.memory import device_memory
from lm_core.config import Config
from lm_core.data.config import LEARNED_TOKENIZERS
from lm_core.data.store import is_prepared
from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import UserError, require
from lm_core.loss import chunk_tokens
from lm_core.model import Head, Inputs, Mode, ModelConfig, Variables
from lm_core.placement import MeshConfig
from lm_core.storage.paths import PathLike
from lm_core.training.state import abstract_state, training_mesh
from moe_lm import TransformerConfig
from moe_lm.kernels.attention import LONG, block_length
from moe_lm.kernels.choice import platform
from octavo.config_files import load_config

log = logging.getLogger(__name__)

SMALLER_MICROBATCHES = "Raise --config.microbatches, which keeps the experiment, or lower batch_size or data.seq_len."
BYTE_TOKENS = 257
"""The bytes and the end token."""


@dataclass(frozen=True)
class Sizes:
    total_parameters: int
    active_parameters: int
    """Those that one token uses."""
    flops_per_token: int
    """Of a forward and a backward pass."""
    tokens: int
    """In the whole run."""
    mesh: dict[str, int]
    memory: dict[str, int]
    """Bytes on each device. "weights", "optimizer" and "gradients" are exact, and "activations" is an estimate."""
    notes: list[str]
    """What was assumed, and what would stop the run."""

    @property
    def bytes_per_device(self) -> int:
        return sum(self.memory.values())

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "bytes_per_device": self.bytes_per_device}


def dry_run(config: Config | PathLike, devices: int | None = None) -> Sizes:
    """Reads no data and makes no weights.

    `devices` is by default this machine's, or the fewest that `config.mesh` needs if it does not fit here.
    """
    config = config if isinstance(config, Config) else load_config(config)
    vocab_size, notes = _vocabulary(config)
    config = dataclasses.replace(config, model=config.model.resolve(vocab_size, config.data.seq_len))
    model, given = config.model, config.mesh.given
    needed, here = math.prod(given.values()), len(whole_devices())
    mesh = config.mesh.abstract(model, devices or (here if here % needed == 0 and len(given) < 3 else needed))
    if mesh.size != here:
        notes.append(f"The mesh is not this machine's, so the figures are for {mesh.size} accelerators.")
    elif training_mesh(config).shape["data"] > mesh.size:
        notes.append("This CPU trains as two devices, each with a copy of the weights, optimizer and gradients.")
    if config.batch_size % (rows := mesh.size * config.microbatches):
        notes.append(f"To train on this mesh, batch_size={config.batch_size} must be a multiple of {rows}.")

    state = abstract_state(config, mesh)
    params = state.variables["params"]
    tokens = -(-config.batch_size // rows) * config.data.seq_len
    memory = {
        "weights": _bytes_on_a_device(state.variables),
        "optimizer": _bytes_on_a_device(state.optimizer),
        "gradients": _bytes_on_a_device(params) * min(2, config.microbatches),  # Their running sum is a second copy.
        "activations": round(_activations(config, tokens, dict(mesh.shape), is_here=mesh.size == here)),
    }
    return Sizes(
        total_parameters=model.total_parameters,
        active_parameters=model.active_parameters,
        flops_per_token=model.flops_per_token(config.data.seq_len),
        tokens=config.steps * config.tokens_per_step,
        mesh=dict(mesh.shape),
        memory=memory,
        notes=notes,
    )


def require_fit(config: Config) -> None:
    """Refuses a run that is sure to run out of memory here. Until the vocabulary is known, the smallest counts."""
    limit, devices, is_known = device_memory(), len(whole_devices()), bool(config.model.vocab_size)
    model = config.model.resolve(_vocabulary(config)[0], config.data.seq_len)
    if model.total_parameters * (64 + 4 * config.tokens_per_step) < limit:  # Far too small to be worth sizing.
        return
    config, wrong_mesh = dataclasses.replace(config, model=model), ""
    try:
        config.mesh.sizes(model, devices)
    except UserError as error:  # The plan refuses this too, but no other mesh would help a model that is too large.
        config, wrong_mesh = dataclasses.replace(config, mesh=MeshConfig()), f"\n{error}"
    if (needed := dry_run(config, devices).bytes_per_device) <= limit:
        return
    smallest = model if is_known else dataclasses.replace(model, vocab_size=2)
    memory = dry_run(dataclasses.replace(config, model=smallest), devices).memory
    # XLA reuses the activations' room for gradients, and may need only half of their estimate.
    # It must hold every gradient at once only to clip them or to add them up.
    holds_gradients = bool(config.optimizer.clip_norm or config.microbatches > 1)
    state = memory["weights"] + memory["optimizer"]
    gradients = holds_gradients * memory["gradients"] / min(2, config.microbatches)
    here = "the one device here has" if devices == 1 else f"each of the {devices} here has"
    figures = f"needs about {decimal(needed)} of memory per device, and {here} {decimal(int(limit))}"
    remedy = "Use a smaller model, or more devices." if state + gradients > limit else SMALLER_MICROBATCHES
    require(
        state + max(gradients, memory["activations"] / 2) <= limit,
        f"This run {figures}. {remedy} `octavo train --dry_run` shows the parts.{wrong_mesh}",
    )
    if is_known:
        _warn_once(f"This run may not fit: it {figures}. {remedy}")


@functools.lru_cache(1)
def _warn_once(message: str) -> None:
    log.warning(message)


def _vocabulary(config: Config) -> tuple[int, list[str]]:
    """The tokenizer's size as far as it is known without the text, and a note if that is a guess."""
    data = config.data
    if config.model.vocab_size:
        return config.model.vocab_size, []
    # A prepared corpus brings its own tokenizer.
    files = [Path(data.paths[0], "tokenizer.json")] if is_prepared(Path(data.paths[0]).expanduser()) else []
    if data.tokenizer not in LEARNED_TOKENIZERS:
        files += [Path(data.tokenizer, "tokenizer.json"), Path(data.tokenizer)]
    for file in map(Path.expanduser, files):
        if file.is_file():
            return Tokenizer.load(file.parent, file.name).vocab_size, []
    if data.tokenizer == "byte":
        return BYTE_TOKENS, []
    if data.tokenizer == "bpe":
        return data.vocab_size, []
    guess = 128 if data.tokenizer == "char" else data.vocab_size
    return guess, [f"The {data.tokenizer} tokenizer is assumed to have {guess:,} tokens. Set model.vocab_size if not."]


def _bytes_on_a_device(tree: PyTree[jax.ShapeDtypeStruct]) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _activations(config: Config, tokens: int, mesh: dict[str, int], is_here: bool) -> float:
    """What a microbatch of `tokens` keeps for the backward pass, and the working room of that pass."""
    model, vocab_size = config.model, config.model.vocab_size or 0
    if not isinstance(model, TransformerConfig):
        return _kept_by_autodiff(model, tokens // config.data.seq_len, config.data.seq_len)
    on_cpu = model.kernel == "cpu" or (is_here and platform(model) == "cpu")
    blocks = [_block_bytes(layer, tokens, config.data.seq_len, mesh, on_cpu) for layer in model.layers]
    kept = model.num_layers * 4 * tokens * model.dim if model.remat else sum(blocks)
    return kept + (1 + model.remat) * max(blocks) + _loss_bytes(tokens, vocab_size, model.dim)


def _kept_by_autodiff(model: ModelConfig, rows: int, seq_len: int) -> int:
    """For any model. The compiler keeps less, since it fuses some of these arrays away."""

    def kept(variables: Variables) -> Any:
        def forward(params: Variables) -> tuple[Array, Head]:
            inputs = Inputs.of(jnp.zeros((rows, model.lookback + seq_len), jnp.int32))
            given = {**variables, "params": params}
            return model.forward(given, inputs, Mode(training=True), jax.random.key(0), model.STATE)[0][:2]

        return jax.vjp(forward, variables["params"])

    (features, _), pull_back = jax.eval_shape(kept, model.declared.shapes)
    arrays = [array for array in jax.tree.leaves(pull_back) if array.shape[:1] == (rows,)]
    loss = _loss_bytes(rows * seq_len, model.vocab_size or 0, features.shape[-1])
    return sum(array.size * array.dtype.itemsize for array in arrays) + loss


def _loss_bytes(tokens: int, vocab_size: int, dim: int) -> int:
    """A chunk's logits and their gradient, and the whole head with its own."""
    return 8 * vocab_size * (min(tokens, chunk_tokens(vocab_size, dim)) + dim)


def _block_bytes(model: TransformerConfig, tokens: int, seq_len: int, mesh: dict[str, int], on_cpu: bool) -> float:
    itemsize, projections = model.compute_dtype.itemsize, len(model.expert.matrices) - 1
    heads = 2 * (model.num_heads + model.num_kv_heads) * model.head_size
    total: float = tokens * ((12 + 2 * itemsize) * model.dim + itemsize * heads)
    if on_cpu or itemsize == 4:  # Without flash attention, a little over half the scores are kept, or one block's.
        share = 0.6 if seq_len <= LONG else block_length(seq_len) / seq_len
        total += tokens * share * (4 + itemsize) * model.num_heads * min(seq_len, model.sliding_window or seq_len)

    # A device has room for the worst routing of its whole expert group's tokens.
    shards = mesh["expert"] if model.num_experts > 1 else 1
    local_experts = model.num_experts // shards
    k = (
        model.router.experts_per_token(model.num_experts, model.top_k, Mode(training=True))
        if model.num_experts > 1
        else 1
    )
    rows = tokens * shards * min(k, local_experts)
    total += itemsize * tokens * projections * model.shared_expert_dim
    if on_cpu and model.num_experts > 1:
        total += 4 * rows * projections * model.expert_dim
    else:
        total += itemsize * (rows * (model.dim + projections * model.expert_dim) + tokens * shards * k * model.dim)
    if mesh["fsdp"] > 1 or (itemsize < 4 and not on_cpu):  # The weights, gathered or cast.
        total += itemsize * model.dim * (heads + (projections + 1) * local_experts * model.expert_dim)
    return total
