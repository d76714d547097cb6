"""`octavo.speed_up`"""

import os
import shutil
import warnings
from pathlib import Path

import jax

from lm_core.backend.devices import halve_cpu
from lm_core.storage.paths import cache_folder

LEAST_FREE_BYTES = 100_000_000


def speed_up() -> None:
    """Sets JAX up as the commands do: compiled programs are kept, and a CPU can train as two devices.

    It changes the whole process, so a library leaves it to its caller. Call it before anything uses a device.
    """
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and _has_room(folder := cache_folder("compiled")):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # JAX compiles such a program again, which is all that a user could do about it.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    halve_cpu()


def _has_room(folder: Path) -> bool:
    """On a disk that fills up, JAX leaves half an entry, which it never replaces."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free >= LEAST_FREE_BYTES
    except OSError:
        return False
