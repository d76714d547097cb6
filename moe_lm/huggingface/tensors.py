"""Where each tensor lies in a folder's safetensors files.

The safetensors library maps whole files and copies out of them, which holds a weight twice. With the offsets at hand, a
weight goes from the file straight to the memory that it is computed from.
"""

import json
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from etils import epath

from lm_core.errors import UserError, require

INDEX = "model.safetensors.index.json"
DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
ALIGNMENT = 64
"""JAX's CPU device takes over memory that starts at a multiple of this many bytes, and copies any other."""


class Tensor(NamedTuple):
    file: epath.Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, wanted: slice) -> "Tensor":
        start, stop, _ = wanted.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return self._replace(offset=self.offset + start * row_bytes, shape=(stop - start, *self.shape[1:]))

    def unstack(self) -> list["Tensor"]:
        return [self.rows(slice(row, row + 1))._replace(shape=self.shape[1:]) for row in range(self.shape[0])]

    def read(self, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty(self.shape, self.dtype) if out is None else out
        if out.dtype != self.dtype:
            out[...] = self.read()
            return out
        with self.file.open("rb") as file:
            file.seek(self.offset)
            require(file.readinto(out.view(np.uint8).data) == out.nbytes, f"{self.file} shrank while it was in use.")
        return out


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def read_json(path: epath.Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    require(isinstance(value, dict), f"{path} must hold a JSON object.")
    return value


def find_tensors(folder: epath.Path) -> dict[str, Tensor]:
    if (folder / "model.safetensors").exists():
        return _read_header(folder / "model.safetensors")
    require(
        (folder / INDEX).exists(),
        f"{folder} has neither model.safetensors nor {INDEX}. Octavo does not unpickle .bin files: "
        "load them with transformers, and call save_pretrained.",
    )
    tensors: dict[str, Tensor] = {}
    for shard in sorted(set(read_json(folder / INDEX).get("weight_map", {}).values())):
        is_here = epath.Path(shard).name == shard and (folder / shard).exists()
        require(is_here, f"{INDEX} lists {shard}, which is not in {folder}. Download or copy it again.")
        found = _read_header(folder / shard)
        require(not (twice := sorted(found.keys() & tensors.keys())), f"{folder} holds {twice[:3]} in two files.")
        tensors |= found
    return tensors


def _read_header(path: epath.Path) -> dict[str, Tensor]:
    """A file is the length of a JSON header, that header, and the tensors' bytes."""
    damaged = (
        f"{path} is cut short, or is not a safetensors file. Download or copy it again (in a clone: git lfs pull)."
    )
    size, tensors = path.stat().length, {}
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        require(start <= min(size, 10**8), damaged)
        try:
            header = json.loads(file.read(start - 8))
            header.pop("__metadata__", None)
            entries: list[Any] = [
                (name, e["dtype"], tuple(e["shape"]), *e["data_offsets"]) for name, e in header.items()
            ]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(damaged) from None
    for name, dtype, shape, first, end in entries:
        require(
            dtype in DTYPES, f"{name} is stored as {dtype}. Octavo reads {', '.join(DTYPES)}, and nothing quantised."
        )
        tensors[name] = tensor = Tensor(path, start + first, shape, jnp.dtype(DTYPES[dtype]))
        require(start + end <= size and end - first == tensor.nbytes, damaged)
    return tensors
