"""The transformer's forward pass, a layer at a time, so that experts can be fetched once the router has spoken."""

import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from lm_core.backend.programs import clock, run
from lm_core.inference.decoding import bucket
from lm_core.model import Head, Inputs, Mode, Variables
from moe_lm.attention.layer import Attention
from moe_lm.config import TransformerConfig
from moe_lm.experts.swiglu import Experts, swiglu
from moe_lm.layers import RMSNorm
from moe_lm.model import Block
from moe_lm.offloading.cache import ExpertCache, PrefetchTrial, Weights

Stream = Float[Array, "batch length dim"]
Results = Float[Array, "choices dim"]
"""What the expert of each choice returned."""


class Stepper:
    def __init__(self, config: TransformerConfig, variables: Variables, mesh: Mesh, experts: ExpertCache) -> None:
        """`variables` hold everything but the routed experts."""
        self.config, self.mesh, self.experts, self.trial = config, mesh, experts, PrefetchTrial()
        self.params = {name: value for name, value in variables["params"].items() if not name.startswith("layer_")}
        self.blocks = [
            {collection: values.get(f"layer_{layer}", {}) for collection, values in variables.items()}
            for layer in range(config.num_layers)
        ]

    def forward(self, mode: Mode, cache: Variables, inputs: Inputs) -> tuple[Float[Array, "batch vocab"], Variables]:
        config, mesh, started = self.config, self.mesh, clock()
        is_prompt, caches = not cache, dict(cache.get("cache", {}))
        should_prefetch = not is_prompt and self.trial.should_prefetch
        x = run(_embed, mesh, (), (), self.params["embedding"], inputs.tokens)
        for layer, block in enumerate(self.blocks):
            name, following = f"layer_{layer}", f"layer_{layer + 1}"
            caches[name], x, (normed, choices, weights) = run(
                _block, mesh, (config, mode), caches.get(name, {}), block, x, inputs
            )
            if should_prefetch and following in caches:
                guesses = run(_guess, mesh, (config, mode), (), caches[following], self.blocks[layer + 1], x, inputs)
                self.experts.prefetch(layer + 1, _distinct(guesses)[: self.experts.size])
            x = self.mix(layer, x, normed, np.asarray(choices), weights)
        logits = run(_logits, mesh, (config,), (), self.params, x).block_until_ready()
        if not is_prompt:
            self.trial.record(clock() - started)
        return logits, {"cache": caches}

    def mix(self, layer: int, x: Stream, normed: Stream, choices: np.ndarray, weights: Array) -> Stream:
        """Adds the experts' share to the stream: for one token in one call, and otherwise an expert at a time."""
        config, chosen = self.config, _distinct(choices)
        visits = self.experts.visit(layer, chosen)
        if choices.size == choices.shape[-1] <= self.experts.size:
            matrices = dict(visits)
            return run(_add_experts, self.mesh, (config,), x, normed, weights, [matrices[expert] for expert in chosen])
        results = run(_zeros, self.mesh, (choices.size,), (), normed)
        for expert, held in visits:
            picks = np.flatnonzero(choices == expert).astype(np.int32)
            picks = np.resize(picks, bucket(len(picks)))  # Repeats write the same result again.
            # The next expert may evict this one, and a matmul still under way would bring its pages back.
            results = run(_fill_in, self.mesh, (config,), results, normed, picks, held).block_until_ready()
        return run(_add, self.mesh, (), x, results, weights)

    def report(self) -> dict[str, Any]:
        experts = self.experts
        return {
            "experts_per_layer": experts.size,
            "hit_rate": experts.hits / max(1, experts.hits + experts.misses),
            "hits": experts.hits,
            "misses": experts.misses,
            "prefetched": experts.prefetched,
            "peak_memory_bytes": (self.mesh.devices.item().memory_stats() or {}).get("peak_bytes_in_use")
            or _peak_resident(),
        }


def _peak_resident() -> int:
    """On Linux, `getrusage` would include the memory of the process that started this one."""
    if sys.platform == "linux":
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _distinct(choices: Array | np.ndarray) -> list[int]:
    return [expert for expert in dict.fromkeys(np.asarray(choices).ravel().tolist()) if expert >= 0]


def _embed(_: tuple[()], embedding: Float[Array, "vocab dim"], tokens: Int[Array, "batch length"]) -> Stream:
    return embedding[tokens].astype(jnp.float32)


def _block(
    config: TransformerConfig, mode: Mode, cache: Variables, variables: Variables, x: Stream, inputs: Inputs
) -> tuple[Variables, Stream, tuple[Array, ...]]:
    """The model's own block, with the routed experts' share left at zero. Returns what they would have been given."""
    given: list[Array] = []

    def hold_back_experts(call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        if context.method_name != "mix":
            return call(*arguments, **options)
        given.extend(arguments)
        return jnp.zeros_like(x)

    with nn.intercept_methods(hold_back_experts):
        (x, _, _), updated = Block(config).apply({**variables, "cache": cache}, x, inputs, mode, mutable=["cache"])
    return updated["cache"], x, tuple(given)


def _guess(
    config: TransformerConfig, mode: Mode, _: tuple[()], cache: Variables, block: Variables, x: Stream, inputs: Inputs
) -> Int[Array, "batch length k"]:
    """What a block's router would choose for the stream as it is now. A block changes the stream only a little."""

    def skip_attention(call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        is_attention = isinstance(context.module, Attention) and context.method_name == "__call__"
        return jnp.zeros_like(x) if is_attention else call(*arguments, **options)

    with nn.intercept_methods(skip_attention):
        return _block(config, mode, cache, block, x, inputs)[2][1]


def _expert(config: TransformerConfig, matrices: Weights) -> Experts:
    shapes, size = ((-1, config.dim), (-1, config.dim), (config.dim, -1)), config.dim * config.expert_dim
    return Experts._make(flat[-size:].reshape(shape) for flat, shape in zip(matrices, shapes, strict=True))


def _zeros(choices: int, _: tuple[()], normed: Stream) -> Results:
    return jnp.zeros((choices, normed.shape[-1]), normed.dtype)


def _fill_in(
    config: TransformerConfig, results: Results, normed: Stream, picks: Int[Array, " picks"], matrices: Weights
) -> Results:
    rows = normed.reshape(-1, config.dim)
    return results.at[picks].set(swiglu(rows[picks // (len(results) // len(rows))], _expert(config, matrices)))


def _add(x: Stream, results: Results, weights: Float[Array, "batch length k"]) -> Stream:
    return x + jnp.sum(results.reshape(*weights.shape, -1) * weights[..., None], axis=2)


def _add_experts(config: TransformerConfig, x: Stream, normed: Stream, weights: Array, chosen: list[Weights]) -> Stream:
    return _add(x, jnp.stack([swiglu(normed[0, 0], _expert(config, matrices)) for matrices in chosen]), weights)


def _logits(config: TransformerConfig, _: tuple[()], params: Variables, x: Stream) -> Float[Array, "batch vocab"]:
    features = jnp.asarray(RMSNorm(config.norm_epsilon).apply({"params": params["final_norm"]}, x[:, -1:]))
    return Head(params["embedding" if config.tie_embeddings else "head"])(features[:, 0].astype(config.compute_dtype))
