"""Experts on disk. Their files are mapped, so an expert takes memory only between `fetch` and `release`."""

import contextlib
import math
import mmap
import tempfile
from collections.abc import Iterable
from typing import Self

import jax
import numpy as np
from etils import epath
from jax.sharding import Sharding

from lm_core.errors import UserError
from lm_core.storage.paths import cache_folder
from moe_lm.huggingface.tensors import ALIGNMENT, Tensor

HUGE_PAGE = 2**21


class ExpertStore:
    def __init__(self, layers: list[list[tuple[Tensor, ...]]], sharding: Sharding) -> None:
        """`layers[layer][expert]` is where that expert's matrices lie."""
        self.layers, self.sharding = layers, sharding
        self.files = {}
        for path in {tensor.file for layer in layers for expert in layer for tensor in expert}:
            with open(path, "rb") as file:
                self.files[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages, which are quicker to map.
                self.files[path].madvise(mmap.MADV_HUGEPAGE)

    @classmethod
    def spill(cls, layers: Iterable[list[jax.Array]], sharding: Sharding) -> Self:
        """For experts that cannot be mapped where they are. The copy has no name, so it goes when the process does."""
        parent, places = cache_folder("experts"), []
        try:
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=parent) as file:
                path = epath.Path(f"/dev/fd/{file.fileno()}")
                for stacks in layers:
                    tensors = []
                    for stack in stacks:
                        tensors.append(Tensor(path, file.tell(), stack.shape, stack.dtype).unstack())
                        file.write(np.asarray(stack).view(np.uint8).data)
                    places.append(list(zip(*tensors, strict=True)))
                file.flush()
                return cls(places, sharding)
        except OSError as error:
            raise UserError(f"Cannot copy the experts to {parent}: {error}. Point OCTAVO_CACHE elsewhere.") from error

    def fetch(self, layer: int, expert: int) -> tuple[jax.Array, ...]:
        """Flat arrays that each end with a matrix.

        They start a little early, at an aligned address, so that a CPU computes from the file's own pages.
        """
        arrays = []
        for tensor in self.layers[layer][expert]:
            size = tensor.dtype.itemsize
            lead = 0 if tensor.offset % size else tensor.offset % ALIGNMENT
            count = math.prod(tensor.shape) + lead // size
            arrays.append(np.frombuffer(self.files[tensor.file], tensor.dtype, count, tensor.offset - lead))
        return jax.device_put(tuple(arrays), self.sharding)

    def fetch_ahead(self, layer: int, expert: int) -> tuple[jax.Array, ...]:
        """Also touches every page, so that the disk is read now and not in the middle of a matmul."""
        for tensor in self.layers[layer][expert]:
            np.frombuffer(self.files[tensor.file], np.uint8, tensor.nbytes, tensor.offset)[:: mmap.PAGESIZE].max()
        return self.fetch(layer, expert)

    def release(self, layer: int, expert: int) -> None:
        """Gives its pages back to the system, along with any that were mapped beside them as part of a huge page."""
        for tensor in self.layers[layer][expert]:
            start, end = tensor.offset // HUGE_PAGE, -(-(tensor.offset + tensor.nbytes) // HUGE_PAGE)
            self.files[tensor.file].madvise(mmap.MADV_DONTNEED, start * HUGE_PAGE, (end - start) * HUGE_PAGE)
