"""The one loop that runs a model over many rows outside training. Scores, tasks and reports all go through it."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree

from lm_core.backend import cpu
from lm_core.backend.compiler import batch_jit
from lm_core.data.batches import Batch, Layout, Windows
from lm_core.errors import require
from lm_core.inference.trained import Trained
from lm_core.mesh import fetch, load_rows
from lm_core.model import ModelConfig, Output, Variables

Read = Callable[[Int[np.ndarray, " rows"]], Windows | Batch]
Measure = Callable[[Output, Batch], PyTree[Array]]
"""What to keep of a forward pass, by rows. It is compiled with the model, once for each such function."""


def rows_per_batch(model: Trained, length: int, count: int, batch_size: int | None = None) -> int:
    """A multiple of the devices."""
    require(batch_size is None or batch_size > 0, f"batch_size must be positive, not {batch_size}.")
    devices = model.mesh.size
    return -(-min(count, batch_size or devices * max(1, cpu.batch_tokens() // length)) // devices) * devices


def forward_batches(
    model: Trained,
    measure: Measure,
    read: Read,
    count: int,
    *,
    length: int | None = None,
    batch_size: int | None = None,
    shaped_for: int | None = None,
) -> Iterator[Any]:
    """Yields what `measure` keeps of rows 0 to `count - 1`, one batch at a time, as NumPy arrays.

    `read` gives rows of `length` predictions by number; each host reads only its own. Calls that have the same
    `shaped_for`, a number of rows, share one compiled program whatever their `count`.
    """
    length = length or model.seq_len
    rows = rows_per_batch(model, length, shaped_for or count, batch_size)
    static = model.config, model.layout, measure

    def run(first: int) -> PyTree[np.ndarray]:
        with jax.set_mesh(model.mesh):
            batch = load_rows(lambda mine: read(np.minimum(first + mine, count - 1)), rows, model.mesh)
            if model.offloaded:
                result = fetch(model.offloaded.run(_forward, static, (), model.variables, batch))
            else:
                result = fetch(_jitted_forward(*static, (), model.variables, batch))
        return jax.tree.map(lambda array: array[: count - first], result)

    in_pairs = cpu.is_lone_cpu(model.mesh) and length <= cpu.batch_tokens() and not (batch_size or model.offloaded)
    return (cpu.map_in_pairs if in_pairs else map)(run, range(0, count, rows))


def _forward(
    config: ModelConfig, layout: Layout, measure: Measure, _: tuple[()], variables: Variables, rows: Windows | Batch
) -> PyTree[Array]:
    batch = layout.batch(rows) if isinstance(rows, Windows) else rows
    return measure(config.apply(variables, batch.inputs), batch)


_jitted_forward = batch_jit(_forward, static_argnums=(0, 1, 2))
