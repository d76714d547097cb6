"""Joining a cluster of hosts, and making them agree. A single host is a cluster of one."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from lm_core.errors import UserError, require

log = logging.getLogger(__name__)

MESSAGE_BYTES = 4096


def join_hosts() -> None:
    """Joins the cluster that the environment describes, if any. Call it before anything uses a device."""
    if jax.distributed.is_initialized() or not (cluster := find_cluster()):
        return
    log.info("Waiting for the other hosts. To work alone, set JAX_NUM_PROCESSES=1.")
    # JAX would take SIGTERM for itself, and ignore it.
    jax.config.update("jax_enable_preemption_service", False)
    # A host that crashes waits this long for the others before it takes them down.
    jax.distributed.initialize(**cluster, shutdown_timeout_seconds=60)


def find_cluster() -> dict[str, Any] | None:
    """Arguments for `jax.distributed.initialize`. Unlike JAX's own detection, this never uses the network."""
    variable = os.environ.get
    count, index = variable("JAX_NUM_PROCESSES", ""), variable("JAX_PROCESS_ID", "")
    if count == "1":
        return None
    if count or index:
        address = variable("JAX_COORDINATOR_ADDRESS", "")
        require(
            ":" in address and count.isdecimal() and index.isdecimal() and int(index) < int(count),
            "To join hosts, set JAX_COORDINATOR_ADDRESS=HOST:PORT, JAX_NUM_PROCESSES=N and JAX_PROCESS_ID, from 0 to "
            f"N - 1. They are {address!r}, {count!r} and {index!r}.",
        )
        return {"num_processes": int(count), "process_id": int(index), "cluster_detection_method": "deactivate"}
    if (tasks := variable("SLURM_STEP_NUM_TASKS", "1")) != "1":
        # JAX gives each task the one GPU of its local rank: wrong if it has the node to itself, or sees only its own.
        gpus = variable("CUDA_VISIBLE_DEVICES", "").count(",") + ("CUDA_VISIBLE_DEVICES" in os.environ)
        takes_all = gpus == 1 or (gpus and tasks == variable("SLURM_STEP_NUM_NODES"))
        return {"cluster_detection_method": "slurm", "local_device_ids": list(range(gpus)) if takes_all else None}
    if _has_tpu():
        if workers := variable("TPU_PROCESS_ADDRESSES") or variable("TPU_WORKER_HOSTNAMES"):
            is_pod = "," in workers or variable("MEGASCALE_NUM_SLICES", "1") != "1"
            return {"cluster_detection_method": "gketpu"} if is_pod else None
        if "TPU_SKIP_MDS_QUERY" not in os.environ:
            return {"cluster_detection_method": "gcetpu"}
    require(
        "JAX_COORDINATOR_ADDRESS" not in os.environ,
        "JAX_COORDINATOR_ADDRESS is set. Set JAX_NUM_PROCESSES and JAX_PROCESS_ID too, or unset it.",
    )
    return None


def _has_tpu() -> bool:
    """Importing JAX sets this when it finds the chips."""
    return "tpu" in (jax.config.jax_platforms or "")  # type: ignore[attr-defined]


def is_first() -> bool:
    """The first host logs, and writes every file except the other hosts' shards of a checkpoint."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every host's small JSON `value`. Every host must call this at the same point."""
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(json.dumps(value).encode().ljust(MESSAGE_BYTES), np.uint8)
    with jax.set_mesh(None):
        return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(message)]


def require_equal(value: Any, message: str) -> None:
    values = gather(value)
    require(all(other == values[0] for other in values), message)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If the body fails on any host it fails on all, so that none is left waiting for another."""
    try:
        yield
    except Exception as error:
        gather(str(error)[: MESSAGE_BYTES // 16] or repr(error))
        raise
    for host, message in enumerate(gather(None)):
        if message:
            raise UserError(f"Host {host} stopped: {message}")
