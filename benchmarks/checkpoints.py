"""Random Mixtral checkpoints of the benchmark shapes, written once, which Octavo and its peers all load."""

import dataclasses
from pathlib import Path

import jax
import numpy as np

from benchmarks.shapes import SHAPES
from lm_core.data.tokenizer import character_tokenizer
from lm_core.mesh import MeshConfig, abstract_variables
from lm_core.paths import cache_folder
from lm_core.trained import Trained
from moe_lm.huggingface.export import write_folder

FIRST_CHARACTER = 0x20000
"""Each token but the first is one character, from here on."""
PROMPT_IDS = list(range(16))
PROMPT = "".join(chr(FIRST_CHARACTER + id_ - 1) for id_ in PROMPT_IDS[1:])


def checkpoint(shape: str, dtype: str) -> Path:
    """Its end token is one that cannot be drawn, so every sample runs to its full length."""
    folder = cache_folder("benchmarks") / f"{shape}-{dtype}"
    if (folder / "config.json").exists():
        return folder
    config = dataclasses.replace(SHAPES[shape].model, dtype=dtype)  # type: ignore[arg-type]
    vocab_size, rng = config.vocab_size or 0, np.random.default_rng(0)
    # Windows of one pool are as good as fresh draws here, and far quicker.
    pool = rng.normal(0, 0.02, 2**20 + 7).astype(config.compute_dtype)

    def random(like: jax.ShapeDtypeStruct) -> np.ndarray:
        if like.ndim == 1:
            return np.ones(like.shape, pool.dtype)
        return np.resize(np.roll(pool, rng.integers(len(pool))), like.shape)

    mesh = MeshConfig().build(config)
    variables = jax.tree.map(random, abstract_variables(config, mesh))
    tokenizer = character_tokenizer(chr(FIRST_CHARACTER + index) for index in range(vocab_size - 1))
    write_folder(Trained(config, variables, tokenizer, mesh, 2048, stop_ids=(vocab_size,)), folder)
    return folder
