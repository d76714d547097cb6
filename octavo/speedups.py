"""`octavo.speed_up`"""

import os

import jax

from lm_core.backend.devices import halve_cpu
from lm_core.storage.paths import cache_folder


def speed_up() -> None:
    """Sets JAX up as the commands do: compiled programs are kept, and a CPU can train as two devices.

    It changes the whole process, so a library leaves it to its caller. Call it before anything uses a device.
    """
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    halve_cpu()
