"""A forward pass that stops at each layer's experts, so that they can be fetched once the router has chosen."""

import functools
import math
import resource
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from lm_core.backend.programs import clock, run
from lm_core.errors import require
from lm_core.inference.decoding import bucket
from lm_core.model import Inputs, Mode, Variables
from moe_lm.experts.interface import Expert
from moe_lm.experts.layer import MixtureOfExperts
from moe_lm.kernels.experts import Experts
from moe_lm.layers import Stream
from moe_lm.offloading.cache import ExpertCache, FlatMatrices, PrefetchTrial
from moe_lm.offloading.stages import Staged, pause
from moe_lm.routers.interface import RouterLayer

Results = Float[Array, "choices dim"]
"""What the expert of each choice returned."""
Stacks = dict[tuple[str, ...], dict[str, jax.ShapeDtypeStruct]]
"""The matrices that are left on disk, by the path of their layer and their name, in the order of the store."""


class _Shape(NamedTuple):
    """How to make an expert of the flat arrays that the store gives."""

    formula: Expert
    matrices: tuple[tuple[str, tuple[int, ...]], ...]

    def __call__(self, flat: FlatMatrices) -> Experts:
        pairs = zip(self.matrices, flat, strict=True)
        named = {name: array[-math.prod(shape) :].reshape(shape) for (name, shape), array in pairs}
        return Experts.of(self.formula, [named[name] for name in self.formula.matrices])


class _SparseLayer(NamedTuple):
    shape: _Shape
    router: RouterLayer
    router_variables: Variables


class Stepper:
    def __init__(self, variables: Variables, mesh: Mesh, stacks: Stacks, experts: ExpertCache) -> None:
        """`variables` hold everything but the routed experts."""
        self.variables, self.mesh, self.stacks, self.experts = variables, mesh, stacks, experts
        self.trial = PrefetchTrial()
        self.layers: dict[int, _SparseLayer] = {}
        self.programs: dict[Any, Staged] = {}

    def run(
        self, function: Callable[..., Any], static: tuple[Hashable, ...], consumed: Any, variables: Variables, rows: Any
    ) -> Any:
        is_next_token = bool(consumed)  # It has a cache.
        if (key := (function, static, is_next_token, jax.tree.leaves(rows)[0].shape)) not in self.programs:
            with nn.intercept_methods(self.pause_at_experts):
                self.programs[key] = Staged(functools.partial(function, *static), self.mesh, consumed, variables, rows)
        should_prefetch, started = is_next_token and self.trial.should_prefetch, clock()

        def answer(layer: int, x: Stream, choices: Array, weights: Array) -> Stream:
            if should_prefetch and (following := self.layers.get(layer + 1)):
                guesses = run(_guess, self.mesh, (following.router,), (), following.router_variables, x, rows)
                self.experts.prefetch(layer + 1, _distinct(guesses)[: self.experts.size])
            return self.mix(layer, x, np.asarray(choices), weights)

        result = jax.block_until_ready(self.programs[key](answer, consumed, variables, rows))
        if is_next_token:
            self.trial.record(clock() - started)
        return result

    def pause_at_experts(self, call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        module = context.module
        if not isinstance(module, MixtureOfExperts) or context.method_name != "mix":
            return call(*arguments, **options)
        stacks = self.stacks[module.path]
        require(
            all(stack.ndim == 3 for stack in stacks.values()), "The expert cache cannot run layers under `nn.scan`."
        )
        shape = _Shape(module.expert, tuple((name, stack.shape[1:]) for name, stack in stacks.items()))
        path = (*module.path, "router")
        held = {name: functools.reduce(lambda d, k: d.get(k, {}), path, tree) for name, tree in self.variables.items()}
        number = list(self.stacks).index(module.path)
        self.layers[number] = _SparseLayer(shape, module.router_layer(parent=None), held)
        return pause(number, *arguments)

    def mix(self, layer: int, x: Stream, choices: np.ndarray, weights: Array) -> Stream:
        """The weighted sum of each token's experts: for one token in one call, and otherwise an expert at a time."""
        shape, chosen = self.layers[layer].shape, _distinct(choices)
        visits = self.experts.visit(layer, chosen)
        if choices.size == choices.shape[-1] == len(chosen) <= self.experts.size:
            matrices = dict(visits)
            return run(_mix_one_token, self.mesh, (shape,), (), x, weights, [matrices[expert] for expert in chosen])
        results = run(_zeros, self.mesh, (choices.size,), (), x)
        for expert, held in visits:
            picks = np.flatnonzero(choices == expert).astype(np.int32)
            picks = np.resize(picks, bucket(len(picks)))  # Repeats write the same result again.
            # The next expert may evict this one, and a matmul still under way would bring its pages back.
            results = run(_fill_in, self.mesh, (shape,), results, x, picks, held).block_until_ready()
        return run(_weighted_sum, self.mesh, (), (), results, weights)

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


def _guess(
    router: RouterLayer, _: tuple[()], variables: Variables, x: Stream, inputs: Inputs
) -> Int[Array, "batch length k"]:
    """What the next layer's router would choose for this layer's input. A block changes the stream only a little."""
    routing = router.apply(variables, x.astype(jnp.float32), inputs, Mode(), mutable=["cache"])[0]
    return jnp.where(inputs.is_real[:, :, None], routing.experts, -1)


def _zeros(choices: int, _: tuple[()], x: Stream) -> Results:
    return jnp.zeros((choices, x.shape[-1]), x.dtype)


def _fill_in(shape: _Shape, results: Results, x: Stream, picks: Int[Array, " picks"], flat: FlatMatrices) -> Results:
    rows = x.reshape(-1, x.shape[-1])
    return results.at[picks].set(shape(flat)(rows[picks // (len(results) // len(rows))]))


def _weighted_sum(_: tuple[()], results: Results, weights: Float[Array, "batch length k"]) -> Stream:
    return jnp.sum(results.reshape(*weights.shape, -1) * weights[..., None], axis=2, dtype=jnp.float32)


def _mix_one_token(shape: _Shape, _: tuple[()], x: Stream, weights: Array, chosen: list[FlatMatrices]) -> Stream:
    return _weighted_sum((), jnp.stack([shape(flat)(x[0, 0]) for flat in chosen]), weights)
