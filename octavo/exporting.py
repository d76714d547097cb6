"""`octavo.export`"""

import os
from pathlib import Path
from typing import Literal

from lm_core.errors import require
from lm_core.storage.paths import PathLike
from moe_lm.huggingface.export import MAX_SHARD_BYTES, require_expressible, require_free, write_folder
from moe_lm.huggingface.folder import is_pretrained
from moe_lm.huggingface.known_answers import difference_from_transformers
from octavo.fingerprints import code_of, edits
from octavo.loading import find_folder, load
from octavo.model import Model


def export(
    model: Model | PathLike, out: PathLike, *, dtype: str | None = None, max_shard_bytes: int = MAX_SHARD_BYTES
) -> Path:
    """Writes a folder for `AutoModelForCausalLM` and `AutoTokenizer`. `out` must be new or empty.

    The weights are written in `dtype`; by default as they are stored, or as a `Model` holds them.
    """
    folder = destination(out)
    model = model if isinstance(model, Model) else load(model, dtype=dtype or lossless_dtype(model), kernel="cpu")
    config = require_expressible(model.config)
    # An edit may touch only some layers. Stock code has the same in all.
    edited = edits(code_of(config))
    problem = difference_from_transformers(config, config.num_layers if edited else 1)
    require(
        not problem,
        f"transformers would compute another model from this export: {problem}. "
        f"Edited: {', '.join(edited) or 'nothing that Octavo can see'}. "
        "To share this one, copy its run folder and your code.",
    )
    write_folder(model, folder, dtype, max_shard_bytes)
    return folder


def lossless_dtype(model: PathLike) -> Literal["float32"] | None:
    """A run stores float32, whatever it computes in."""
    return None if is_pretrained(find_folder(model)) else "float32"


def destination(out: PathLike) -> Path:
    require(os.fspath(out) and "://" not in os.fspath(out), f"Export to a local folder, not to {os.fspath(out)!r}.")
    folder = Path(out).expanduser()
    require_free(folder)
    return folder
