"""Which experts are on the device: a layer's most recently used, and those guessed for the next layer."""

import statistics
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from moe_lm.offloading.store import ExpertStore

FlatMatrices = tuple[jax.Array, ...]


class ExpertCache:
    def __init__(self, store: ExpertStore, size: int) -> None:
        self.store, self.size = store, size
        self.held: list[OrderedDict[int, FlatMatrices]] = [OrderedDict() for _ in store.layers]
        self.ahead: dict[tuple[int, int], Future[FlatMatrices]] = {}
        self.fetcher = ThreadPoolExecutor(1)
        self.hits = self.misses = self.prefetched = 0

    def visit(self, layer: int, experts: list[int]) -> Iterator[tuple[int, FlatMatrices]]:
        """Each expert with its weights. Those at hand come first, so that none is evicted just before its turn."""
        held = self.held[layer]
        for wrong in [key for key in self.ahead if key[0] == layer and key[1] not in experts]:
            if not (guess := self.ahead.pop(wrong)).cancel():
                guess.result()
                self.store.release(*wrong)
        for expert in sorted(experts, key=lambda expert: expert not in held):
            if expert in held:
                self.hits += 1
                held.move_to_end(expert)
            else:
                self.misses += 1
                if len(held) == self.size:
                    self.store.release(layer, held.popitem(last=False)[0])
                if fetching := self.ahead.pop((layer, expert), None):
                    self.prefetched += 1
                held[expert] = fetching.result() if fetching else self.store.fetch(layer, expert)
            yield expert, held[expert]

    def prefetch(self, layer: int, experts: list[int]) -> None:
        """In the background. A guess evicts nothing until it proves right."""
        for expert in experts:
            if expert not in self.held[layer]:
                self.ahead[layer, expert] = self.fetcher.submit(self.store.fetch_ahead, layer, expert)


class PrefetchTrial:
    """Guessing pays where experts come from a slow disk or cross a bus, and costs where they do not. So it is timed.

    The first steps of each period take turns with and without it, and the rest of the period goes the faster way.
    """

    STEPS, PERIOD = 16, 256

    def __init__(self) -> None:
        self.seconds: list[float] = []

    @property
    def should_prefetch(self) -> bool:
        if len(self.seconds) < self.STEPS:
            return len(self.seconds) % 2 == 1
        return statistics.median(self.seconds[1 : self.STEPS : 2]) < statistics.median(self.seconds[: self.STEPS : 2])

    def record(self, seconds: float) -> None:
        self.seconds = [*self.seconds, seconds] if len(self.seconds) + 1 < self.PERIOD else []
