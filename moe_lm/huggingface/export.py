"""Writing a model as a folder that `AutoModelForCausalLM` and `AutoTokenizer` load."""

import contextlib
import dataclasses
import functools
import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from lm_core.errors import UserError, require
from lm_core.inference.trained import Trained
from lm_core.mesh import fetch
from lm_core.model import ModelConfig
from lm_core.storage.atomic import PARTIAL, filling
from moe_lm.attention import Attention
from moe_lm.block import Block
from moe_lm.config import TransformerConfig
from moe_lm.experts import SwiGLU
from moe_lm.huggingface.settings import write_settings
from moe_lm.huggingface.tensors import INDEX
from moe_lm.huggingface.weights import tensor_names
from moe_lm.routers import AllExperts, TopK

MAX_SHARD_BYTES = 2 * 10**9


def require_expressible(config: ModelConfig) -> TransformerConfig:
    if not isinstance(config, TransformerConfig) or type(config).build is not TransformerConfig.build:
        raise UserError(
            f"Only the transformer can be exported: transformers has no model like {type(config).__name__}. "
            "To share this one, copy its run folder."
        )
    require(
        config.num_experts == 1 or type(config.router) in (TopK, AllExperts),
        f"Mixtral cannot express the router {type(config.router).__name__}: transformers would route by top-k and "
        "compute another model. To share this one, copy its run folder and its config file.",
    )
    for name, stock in (("block", Block), ("attention", Attention), ("expert", SwiGLU)):
        require(
            (kind := type(getattr(config, name))) is stock,
            f"Mixtral cannot express model.{name}={kind.__name__}. "
            "To share this model, copy its run folder and its config file.",
        )
    require(not config.overrides, "Mixtral cannot express model.overrides. To share this model, copy its run folder.")
    require(
        not config.shared_expert_dim,
        "Mixtral cannot express model.shared_expert_dim. To share this model, copy its run folder.",
    )
    return config


def require_free(out: Path) -> None:
    is_free = not out.exists() or (out.is_dir() and all(path.name == PARTIAL for path in out.iterdir()))
    require(is_free, f"{out} is in use, and export overwrites nothing. Pass a new or empty folder as --out.")


def write_folder(model: Trained, out: Path, dtype: str | None = None, max_shard_bytes: int = MAX_SHARD_BYTES) -> None:
    """In `dtype`; by default in the one that the model's matrices are held in. Every host calls it, and one writes."""
    config = require_expressible(model.config)
    require(not model.offloaded, "A model with an expert cache cannot be exported. Load it without expert_cache.")
    held = model.variables["params"]["layer_0"]["experts"]["up"].dtype.name
    config = dataclasses.replace(config, dtype=dtype or held)  # type: ignore[arg-type]
    shards = _shards(model, config, max_shard_bytes)
    if jax.process_index() > 0:
        for _ in shards:  # Gathering a weight takes all hosts.
            pass
        return

    import safetensors.numpy

    tokenizer, generation = model.tokenizer, _generation_settings(model)
    tokens = {name: generation[name] for name in ("bos_token_id", "eos_token_id")}
    tokens |= {name: generation[name] for name in ("pad_token_id",) if name in tokenizer.generation}
    with _writing(out) as folder:
        # The folder's own files say these, and a second copy would go stale when somebody edits them.
        dataclasses.replace(tokenizer, generation={}, context_length=None).save(folder)
        _write_json(folder / "config.json", write_settings(config, model.longest_context) | tokens)
        _write_json(folder / "generation_config.json", generation)
        files: dict[str, str] = {}
        size = 0
        for file, tensors in shards:
            try:
                safetensors.numpy.save_file(tensors, folder / file, metadata={"format": "pt"})
            except safetensors.SafetensorError as error:
                raise OSError(error) from error
            shutil.copymode(folder / "config.json", folder / file)  # The library leaves it private.
            files |= dict.fromkeys(tensors, file)
            size += sum(tensor.nbytes for tensor in tensors.values())
            tensors.clear()
        if len(set(files.values())) > 1:
            _write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": files})


def _generation_settings(model: Trained) -> dict[str, Any]:
    """Those of the model's parent, if it had one."""
    tokenizer, stop_ids = model.tokenizer, model.stop_ids
    pad = tokenizer.backend.token_to_id(tokenizer.settings.get("pad_token") or tokenizer.end)
    return {
        "bos_token_id": tokenizer.start_id,
        "pad_token_id": tokenizer.end_id if pad is None else pad,
        **tokenizer.generation,
        "eos_token_id": stop_ids if stop_ids[1:] else stop_ids[0],
    }


def _shards(model: Trained, config: TransformerConfig, max_bytes: int) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Each file's name and tensors. The host holds one file's worth at a time."""
    from huggingface_hub import split_state_dict_into_shards_factory

    params, dtype = flatten_dict(model.variables["params"], sep="/"), config.compute_dtype
    places = {name: (param, i) for param, names in tensor_names(config).items() for i, name in enumerate(names)}
    split = split_state_dict_into_shards_factory(
        places,
        get_storage_size=lambda place: math.prod(params[place[0]].shape[-2:]) * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_bytes,
    )

    @functools.lru_cache(maxsize=1)
    def stack(param: str) -> np.ndarray:
        with jax.set_mesh(model.mesh), np.errstate(over="ignore"):
            array = np.ascontiguousarray(fetch(params[param]), dtype)
        require(dtype != jnp.float16 or np.isfinite(array).all(), f"{param} overflows float16. Export in bfloat16.")
        return array.reshape(-1, *array.shape[-2:])

    for file, names in split.filename_to_tensors.items():
        yield file, {name: stack(places[name][0])[places[name][1]] for name in names}


@contextlib.contextmanager
def _writing(out: Path) -> Iterator[Path]:
    require_free(out)
    try:
        with filling(out, last="config.json") as folder:
            yield folder
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}. Make room, or pass another --out.") from error


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
