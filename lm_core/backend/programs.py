"""Runs the programs that generate text, with a clock that stands still while one is compiled."""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from lm_core.backend import cpu
from lm_core.backend.caches import until_code_changes
from lm_core.backend.compiler import decoding_options

_compiling_seconds = 0.0


def clock() -> float:
    return time.perf_counter() - _compiling_seconds


def run(function: Callable[..., Any], mesh: Mesh, static: tuple[Hashable, ...], consumed: Any, *arguments: Any) -> Any:
    """`function(*static, consumed, *arguments)`. The results may take over the memory of `consumed`."""
    leaves, structure = jax.tree.flatten((consumed, *arguments))
    is_split = mesh.size > 1
    kinds = tuple((leaf.shape, leaf.dtype, is_split and getattr(leaf, "sharding", None)) for leaf in leaves)
    return _program(function, mesh, static, structure, kinds)(consumed, *arguments)


@until_code_changes(128)
def _program(
    function: Callable[..., Any], mesh: Mesh, static: tuple[Hashable, ...], structure: Any, kinds: tuple[Any, ...]
) -> Callable[..., Any]:
    compiled: jax.stages.Compiled | None = None

    def call(*arguments: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            jax.block_until_ready(arguments)  # Work left running would go on off the clock.
            compiled = _compile(functools.partial(function, *static), mesh, structure, kinds)
        return compiled(*arguments)

    return call


def _compile(function: Callable[..., Any], mesh: Mesh, structure: Any, kinds: tuple[Any, ...]) -> jax.stages.Compiled:
    arguments = structure.unflatten(
        jax.ShapeDtypeStruct(shape, dtype, sharding=sharding or NamedSharding(mesh, P()))
        for shape, dtype, sharding in kinds
    )
    with compiling(mesh):
        return compile_lowered(jax.jit(function, donate_argnums=0).lower(*arguments), mesh)


@contextlib.contextmanager
def compiling(mesh: Mesh) -> Iterator[None]:
    """Stops the clock, and traces as decoding on `mesh` needs."""
    global _compiling_seconds
    started = time.perf_counter()
    with jax.set_mesh(mesh), cpu.decoding(cpu.is_lone_cpu(mesh)):
        yield
    _compiling_seconds += time.perf_counter() - started


def compile_lowered(lowered: jax.stages.Lowered, mesh: Mesh) -> jax.stages.Compiled:
    return lowered.compile(decoding_options() if cpu.is_lone_cpu(mesh) else None)
