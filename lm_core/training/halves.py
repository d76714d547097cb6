"""Which runs gain from the two halves of a CPU, and how they are shared out. The limits come from 2 cores."""

import jax
from jax.sharding import Mesh

from lm_core.backend.devices import cpu_is_halved
from lm_core.config import Config
from lm_core.placement import arrange, declared_variables, largest_splits

MIN_FLOPS = 1e8
"""About the smallest microbatch that was timed in halves. Smaller runs are short, and halves take longer to compile."""
MAX_WEIGHTS = 2**25
"""A larger model's matmuls keep the cores busy anyway, and halves would only take more memory."""
COPIED_WEIGHTS_PER_TOKEN = 1000
"""Up to here, updating every weight twice costs less than exchanging parts in every layer."""


def halves_mesh(config: Config) -> Mesh | None:
    """Each half holds a copy of a small model, or half of every matrix of a larger one.

    Unlike half of the experts, that is half of the work whatever the routing.
    """
    model, rows = config.model, config.batch_size // config.microbatches
    if not cpu_is_halved() or config.mesh.given or rows % 2:
        return None
    weights = sum(array.size for array in jax.tree.leaves(declared_variables(model)[0]))
    tokens = rows * config.data.seq_len
    if weights > MAX_WEIGHTS or tokens * model.flops_per_token(config.data.seq_len) < MIN_FLOPS:
        return None
    if weights < tokens * COPIED_WEIGHTS_PER_TOKEN:
        return arrange(jax.devices(), (2, 1, 1))
    return arrange(jax.devices(), (1, 2, 1)) if largest_splits(model).get("fsdp", 1) % 2 == 0 else None
