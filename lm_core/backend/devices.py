"""The devices to compute on, and a CPU that trains as two.

XLA spreads each operation over a CPU's cores, which then wait for each other and for each other's caches thousands of
times per step. As two devices, each half works on its own part of the batch and of the weights.
"""

import contextlib
import os
from typing import Any

import jax

from lm_core.backend.hosts import find_cluster
from lm_core.errors import UserError

_is_halved = False


def halve_cpu() -> None:
    """Does nothing once JAX has started, in a cluster, or where the user has chosen a number of devices."""
    global _is_halved
    is_chosen = jax.config.jax_num_cpu_devices > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")  # type: ignore[attr-defined]
    # If the environment describes a cluster wrongly, `join_hosts` reports that.
    with contextlib.suppress(RuntimeError, UserError):
        if cores() > 1 and not is_chosen and not jax.distributed.is_initialized() and not find_cluster():
            jax.config.update("jax_num_cpu_devices", 2)
            _is_halved = True


def cpu_is_halved() -> bool:
    return _is_halved and jax.default_backend() == "cpu" and jax.device_count() == jax.local_device_count() == 2


def whole_devices() -> list[Any]:
    """Every host's devices. A halved CPU counts once: either half alone uses all of its cores."""
    return jax.devices()[:1] if cpu_is_halved() else jax.devices()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
