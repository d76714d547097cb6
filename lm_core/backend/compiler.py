"""Compiling for a CPU. XLA does not promise to keep these options, and only speed and rounding depend on them."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax

Options = dict[str, Any]


def batch_options() -> Options:
    """A step is faster, and a third smaller, scheduled for memory than for running operations side by side.

    Left alone, jax 0.10 also drops optimization barriers before they can keep operations from being fused.
    """
    return _on_cpu(
        xla_cpu_scheduler_type="CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED", xla_disable_hlo_passes="cse_barrier_expander"
    )


def decoding_options() -> Options:
    """Left alone, XLA stores the products of a multiply-and-sum, and widens narrow weights ahead of the loop."""
    return _on_cpu(
        xla_cpu_experimental_ynn_fusion_type="LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        xla_disable_hlo_passes="tree_reduction_rewriter,while-loop-invariant-code-motion",
    )


def quick_options() -> Options:
    """For tiny programs that run a few times, whose time is all in compiling."""
    return _on_cpu(xla_backend_optimization_level=0)


def _jit_with(options: Callable[[], Options], function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """The options are looked up at the first call, since that starts the back end."""
    jitted = functools.cache(lambda: jax.jit(function, compiler_options=options(), **settings))
    return lambda *arguments: jitted()(*arguments)


batch_jit = functools.partial(_jit_with, batch_options)
quick_jit = functools.partial(_jit_with, quick_options)


@functools.cache
def _on_cpu(**options: Any) -> Options:
    """Those that the user has not set, or none if this XLA refuses one."""
    if jax.default_backend() != "cpu":
        return {}
    # Level 3 is no faster, and compiles random numbers 3 times as long.
    options.setdefault("xla_backend_optimization_level", 2)
    options = {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}
    try:
        with jax.set_mesh(None):
            jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options
