"""Which runs gain from the two halves of a CPU, and how they are shared out. The limits come from 2 cores."""

from lm_core.backend.devices import cpu_is_halved

MIN_FLOPS = 1e8
"""About the smallest microbatch that was timed in halves. Smaller runs are short, and halves take longer to compile."""
MAX_WEIGHTS = 2**25
"""A larger model's matmuls keep the cores busy anyway, and halves would only take more memory."""
COPIED_WEIGHTS_PER_TOKEN = 1000
"""Up to here, updating every weight twice costs less than exchanging parts in every layer."""


def mesh_sizes(
    rows: int, seq_len: int, weights: int, flops_per_token: int, largest_fsdp: int
) -> tuple[int, ...] | None:
    """Each half holds a copy of a small model, or half of every matrix of a larger one. None is one device.

    Unlike half of the experts, that is half of the work whatever the routing.
    """
    tokens = rows * seq_len
    if not cpu_is_halved() or rows % 2 or weights > MAX_WEIGHTS or tokens * flops_per_token < MIN_FLOPS:
        return None
    if weights < tokens * COPIED_WEIGHTS_PER_TOKEN:
        return 2, 1, 1
    return (1, 2, 1) if largest_fsdp % 2 == 0 else None
