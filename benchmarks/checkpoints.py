"""Random Mixtral checkpoints of the benchmark shapes, written once, which Octavo and its peers all load."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

import octavo
from benchmarks.harness import in_a_process
from benchmarks.shapes import SHAPES
from lm_core.data.tokenizer import character_tokenizer
from lm_core.inference.trained import Trained
from lm_core.placement import abstract_variables, inference_mesh
from lm_core.storage.paths import cache_folder
from moe_lm.huggingface.export import write_folder


def checkpoint(shape: str, dtype: str) -> Path:
    """Its end token is one that cannot be drawn, so every sample runs to its full length."""
    folder = cache_folder("benchmarks") / f"{shape}-{dtype}"
    if not (folder / "config.json").exists():
        in_a_process(_write_checkpoint, _config(shape, dtype), folder)
    return folder


def as_gguf(folder: Path) -> Path:
    path = folder.with_suffix(".gguf")
    if not path.exists():
        in_a_process(_write_gguf, folder, path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
    return path


def fill_page_cache(path: Path) -> None:
    """So that a contender that maps its weights does not wait for the disk."""
    for weights in path.glob("*.safetensors") if path.is_dir() else [path]:
        with weights.open("rb") as file:
            while file.read(2**22):
                pass


def active_bytes(shape: str, dtype: str, embedding: bool = True) -> int:
    config = _config(shape, dtype)
    params = abstract_variables(config, inference_mesh(config))["params"]
    unread = 0 if embedding else params["embedding"].size
    return (config.active_parameters - unread) * config.compute_dtype.itemsize


def _config(shape: str, dtype: Any) -> Any:
    return dataclasses.replace(SHAPES[shape].model, dtype=dtype)


def _write_checkpoint(config: Any, folder: Path) -> None:
    rng = np.random.default_rng(0)
    # Slices of one random array are as good as fresh draws here, and far quicker.
    pool = rng.normal(0, 0.02, 2**20 + 7).astype(config.compute_dtype)

    def random(like: jax.ShapeDtypeStruct) -> np.ndarray:
        if like.ndim == 1:
            return np.ones(like.shape, pool.dtype)
        return np.resize(np.roll(pool, rng.integers(len(pool))), like.shape)

    mesh = inference_mesh(config)
    variables = jax.tree.map(random, abstract_variables(config, mesh))
    tokenizer = character_tokenizer(chr(0x20000 + index) for index in range(config.vocab_size - 1))
    write_folder(Trained(config, variables, tokenizer, mesh, 2048, stop_ids=(config.vocab_size,)), folder)


def _write_gguf(folder: Path, path: Path) -> None:
    """For timing only: it has no vocabulary, and its heads are not reordered for llama.cpp's RoPE."""
    import gguf

    model: Any = octavo.load(folder)
    config, params, writer = model.config, model.variables["params"], gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(model.seq_len)
    writer.add_embedding_length(config.dim)
    writer.add_block_count(config.num_layers)
    writer.add_feed_forward_length(config.expert_dim)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_expert_count(config.num_experts)
    writer.add_expert_used_count(config.top_k)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)

    tensors = {"token_embd": params["embedding"], "output": params["head"]}
    tensors["output_norm"] = params["final_norm"]["weight"]
    for layer in range(config.num_layers):
        block = params[f"layer_{layer}"]
        attention = {"q": "query", "k": "key", "v": "value", "output": "output"}
        ours = {f"attn_{theirs}": block["attention"][name]["weight"] for theirs, name in attention.items()}
        ours |= {f"ffn_{name}_exps": block["experts"][name] for name in ("gate", "up", "down")}
        ours |= {"attn_norm": block["attention_norm"]["weight"], "ffn_norm": block["experts_norm"]["weight"]}
        ours["ffn_gate_inp"] = block["experts"]["router"]["logits"]["weight"]
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in ours.items()}
    for name, tensor in tensors.items():
        if config.dtype == "float32" or name.endswith(("norm", "gate_inp")):
            writer.add_tensor(f"{name}.weight", np.asarray(tensor, np.float32))
        else:
            bits = np.asarray(tensor).view(np.uint8)
            writer.add_tensor(f"{name}.weight", bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
