"""How fast a device can multiply: the denominator of model FLOPs utilisation (MFU)."""

import functools
import platform
import re
import time
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from lm_core.backend.devices import cores
from lm_core.backend.precision import contract
from lm_core.storage.cache import recall, remember

HALF_PRECISION_TFLOPS = {
    # NVIDIA's data sheets, without sparsity. The first match counts.
    r"\bH100 PCIe": 756,
    r"\bH[12]00 NVL": 835,
    r"\bG?H[12]00\b": 989,
    r"\bB200\b": 2250,
    r"\bA100\b": 312,
    # JAX's own table of TPUs. A device is one core of a v2, v3 or 7x, and otherwise a whole chip.
    r"TPU v2$": 23,
    r"TPU v3$": 70,
    r"TPU v4$": 275,
    r"TPU v5(e| lite)$": 197,
    r"TPU v5p?$": 459,
    r"TPU v6(e| lite)$": 920,
    r"TPU7x$": 1155,
}


def peak_flops(dtype: DTypeLike) -> float:
    """FLOP/s of one local device: its published dense peak, or else what a large matmul reaches on it."""
    return published_peak(jax.local_devices()[0].device_kind, dtype) or _measured_peak(jnp.dtype(dtype))


def mesh_peak_flops(mesh: Mesh, dtype: DTypeLike) -> float:
    """A host's CPU counts once, however many devices it stands for."""
    return peak_flops(dtype) * (jax.process_count() if jax.default_backend() == "cpu" else mesh.size)


def published_peak(device_kind: str, dtype: DTypeLike) -> float | None:
    """None for an unknown device, for a part of one (MIG), and for float32, which takes several passes."""
    if jnp.dtype(dtype).itemsize != 2 or "MIG" in device_kind:
        return None
    return next((peak * 1e12 for kind, peak in HALF_PRECISION_TFLOPS.items() if re.search(kind, device_kind)), None)


@functools.cache
def _measured_peak(dtype: np.dtype) -> float:
    device = jax.local_devices()[0]
    machine = platform.node(), device.device_kind, cores(), jax.__version__, dtype.name
    peak = recall("peaks", machine)
    if not (isinstance(peak, float) and peak > 0):
        remember("peaks", machine, peak := _time_matmul(dtype))
    return peak


def _time_matmul(dtype: np.dtype) -> float:
    """The best of several tries. A CPU is timed by its cores' own clocks, which stop while other programs run."""
    on_cpu = jax.default_backend() == "cpu"
    size, clock = (1024, lambda: time.process_time() / cores()) if on_cpu else (8192, time.perf_counter)
    with jax.set_mesh(None):
        a, b = map(jnp.asarray, np.random.default_rng(0).random((2, size, size), np.float32).astype(dtype))
        multiply = jax.jit(functools.partial(contract, "ri,oi->ro"))
        seconds = timeit.repeat(lambda: multiply(a, b).block_until_ready(), timer=clock, number=2, repeat=3)
    return 2 * 2 * size**3 / min(seconds)
