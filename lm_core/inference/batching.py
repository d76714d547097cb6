"""How many rows a model is run on at once, outside training."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax
from jax.sharding import Mesh

from lm_core.errors import require
from lm_core.placement import is_lone_cpu

TOKENS_PER_DEVICE = {"cpu": 4096}
"""The default batch. A CPU gains nothing from more; accelerators get 4 times as many."""

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batching(NamedTuple):
    mesh: Mesh
    rows: int
    """In a batch: a multiple of the devices."""
    in_pairs: bool
    """Two batches at once keep a CPU's cores from waiting for each other. That takes twice the memory."""

    @classmethod
    def of(cls, mesh: Mesh, length: int, count: int, batch_size: int | None) -> "Batching":
        """For `count` rows of `length` tokens."""
        require(batch_size is None or batch_size > 0, f"batch_size must be positive, not {batch_size}.")
        fitting = TOKENS_PER_DEVICE.get(jax.default_backend(), 16_384) // length
        rows = min(count, batch_size or mesh.size * max(1, fitting))
        return cls(mesh, -(-rows // mesh.size) * mesh.size, is_lone_cpu(mesh) and fitting > 0 and not batch_size)

    def map(self, compute: Callable[[Item], Result], batches: Iterable[Item]) -> Iterator[Result]:
        """The results in order, each computed under the mesh."""

        def run(batch: Item) -> Result:
            with jax.set_mesh(self.mesh):
                return compute(batch)

        batches = iter(batches)
        yield from map(run, itertools.islice(batches, 1 if self.in_pairs else None))  # The first compiles for the rest.
        with ThreadPoolExecutor(2) as threads:  # JAX runs one thread's programs one after another.
            running = collections.deque(threads.submit(run, batch) for batch in itertools.islice(batches, 2))
            while running:
                result = running.popleft().result()
                running.extend(threads.submit(run, batch) for batch in itertools.islice(batches, 1))
                yield result
