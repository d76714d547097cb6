"""Choices that only a CPU needs. They change speed, memory and rounding, and never what is computed."""

import collections
import ctypes
import itertools
import platform
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

Item = TypeVar("Item")
Result = TypeVar("Result")

decoding = jax.make_user_context(False)
"""Set while tracing a program that decodes on one CPU, and that is compiled with `compiler.decoding_options`."""

FEW_ROWS = 4
LARGE_STATE = 2**25


def is_lone_cpu(mesh: Mesh) -> bool:
    return mesh.size == 1 and mesh.devices.item().platform == "cpu"


def batch_tokens() -> int:
    """The tokens per device in a batch outside training. A CPU gains nothing from as many as an accelerator."""
    return 4096 if jax.default_backend() == "cpu" else 16_384


def map_in_pairs(compute: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, two items at once, which keeps the cores from waiting for each other. It takes twice the memory."""
    items = iter(items)
    yield from map(compute, itertools.islice(items, 1))  # The first compiles for the rest.
    with ThreadPoolExecutor(2) as threads:  # JAX runs one thread's programs one after another.
        running = collections.deque(threads.submit(compute, item) for item in itertools.islice(items, 2))
        while running:
            result = running.popleft().result()
            running.extend(threads.submit(compute, item) for item in itertools.islice(items, 1))
            yield result


def decodes_few_rows(x: Float[Array, "*rows inputs"]) -> bool:
    return decoding.value and x.size <= FEW_ROWS * x.shape[-1]


def multiply_and_sum(
    x: Float[Array, "*rows inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "*rows outputs"]:
    """A dot would first copy a weight that is narrow, or is a slice of a stack. This reads it once, where it lies."""
    rows = jax.lax.optimization_barrier(x.reshape(1, -1, x.shape[-1]).astype(jnp.float32))
    sums = jnp.sum(weight.astype(x.dtype).astype(jnp.float32)[:, None] * rows, axis=-1)
    return sums.T.reshape(*x.shape[:-1], -1)


def cache_dtype(dtype: DTypeLike) -> DTypeLike:
    """A CPU would widen the whole of a narrow key-value cache at every step."""
    return jnp.float32 if decoding.value else dtype


def must_wait_for_save(state: PyTree[Array]) -> bool:
    """To train while a large state is being saved, a CPU would have to copy all of it."""
    return jax.default_backend() == "cpu" and sum(array.size for array in jax.tree.leaves(state)) > LARGE_STATE


def return_free_memory() -> None:
    """Compiling leaves hundreds of megabytes in small free blocks, which glibc keeps and arrays cannot use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
