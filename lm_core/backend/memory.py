"""How much memory a device can ever have. What other programs hold at the moment does not count."""

import contextlib
import math
from pathlib import Path

import jax
import psutil

from lm_core.backend.devices import whole_devices

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def device_memory() -> float:
    """Bytes that each device may use, or infinity if it does not say. CPU devices share their machine's."""
    local = [device for device in whole_devices() if device.process_index == jax.process_index()]
    if local[0].platform == "cpu":
        return machine_memory() / len(local)
    return min((device.memory_stats() or {}).get("bytes_limit") or math.inf for device in local)


def machine_memory() -> float:
    """Memory and swap, or less in a container or a Slurm job."""
    memory = min(psutil.virtual_memory().total, _cgroup_limit("memory.max"), _cgroup_limit("memory.limit_in_bytes"))
    swap = min(psutil.swap_memory().total, _cgroup_limit("memory.swap.max"))
    return min(memory + swap, _cgroup_limit("memory.memsw.limit_in_bytes"))


def _cgroup_limit(file: str) -> float:
    """The lowest from this process's control group up to the root. Version 1 has a tree per controller."""
    limit = math.inf
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            for group in (own := Path(path.lstrip("/")), *own.parents):
                with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                    limit = min(limit, int((CGROUPS / controllers / group / file).read_text()))
    return limit
