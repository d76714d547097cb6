"""Which tensor holds which parameter. Both sides store matrices `[outputs, inputs]`, so none is transposed."""

import re

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from lm_core.errors import require
from lm_core.model import Variables
from moe_lm.config import TransformerConfig
from moe_lm.huggingface.tensors import Tensor, aligned_empty

EXPERT_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


def tensor_names(config: TransformerConfig) -> dict[str, list[str]]:
    """For each parameter, its tensor; or for a stack of experts, a tensor for each."""
    names = {"embedding": ["model.embed_tokens"], "final_norm/weight": ["model.norm"]}
    if not config.tie_embeddings:
        names["head"] = ["lm_head"]
    block = {f"attention/{name}/weight": [f"self_attn.{name[0]}_proj"] for name in ("query", "key", "value", "output")}
    block |= {"attention_norm/weight": ["input_layernorm"], "experts_norm/weight": ["post_attention_layernorm"]}
    if config.num_experts == 1:
        block |= {f"experts/{name}": [f"mlp.{name}_proj"] for name in EXPERT_NAMES}
    else:
        block["experts/router/logits/weight"] = ["block_sparse_moe.gate"]
        for name, matrix in EXPERT_NAMES.items():
            block[f"experts/{name}"] = [f"block_sparse_moe.experts.{i}.{matrix}" for i in range(config.num_experts)]
    for layer in range(config.num_layers):
        for name, tensors in block.items():
            names[f"layer_{layer}/{name}"] = [f"model.layers.{layer}.{tensor}" for tensor in tensors]
    return {name: [f"{tensor}.weight" for tensor in tensors] for name, tensors in names.items()}


def match_tensors(config: TransformerConfig, stored: dict[str, Tensor]) -> dict[str, list[Tensor]]:
    """The tensors of each parameter. One that is missing, and one that is left over, are both refused."""
    stored = _one_layout(config, stored)
    require(
        config.num_layers * config.num_experts <= len(stored),
        f"config.json has {config.num_layers} layers of {config.num_experts} experts, but there are only "
        f"{len(stored)} tensors.",
    )
    names = tensor_names(config)
    expected = {name for group in names.values() for name in group}
    missing, extra = expected - stored.keys(), stored.keys() - expected
    for problem, wrong in (("The weights lack", missing), ("The model in config.json has no place for", extra)):
        more = f" and {len(wrong) - 3} more" if len(wrong) > 3 else ""
        require(not wrong, f"{problem} {', '.join(sorted(wrong)[:3])}{more}. Are the files of one model?")
    return {parameter: [stored[name] for name in group] for parameter, group in names.items()}


def _one_layout(config: TransformerConfig, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """The hub's layout, with tensors for each expert. transformers 5 can also save a layer's experts fused."""
    tensors = {}
    for name, tensor in stored.items():
        name = re.sub(r"\.mlp\.(?=gate\.|experts\.)", ".block_sparse_moe.", name)
        prefix, _, last = name.rpartition(".")
        if last == "gate_up_proj" and len(tensor.shape) == 3:
            for index, expert in enumerate(tensor.unstack()):
                tensors[f"{prefix}.{index}.w1.weight"] = expert.rows(slice(config.expert_dim))
                tensors[f"{prefix}.{index}.w3.weight"] = expert.rows(slice(config.expert_dim, None))
        elif last == "down_proj" and len(tensor.shape) == 3:
            tensors |= {f"{prefix}.{index}.w2.weight": expert for index, expert in enumerate(tensor.unstack())}
        elif not name.endswith("rotary_emb.inv_freq"):  # Old files keep this copy of what rope_theta says.
            tensors[name] = tensor

    if config.num_experts == 1:  # A Mixtral of one expert is dense: whatever its router says, the weight is 1.
        tensors = {name: tensor for name, tensor in tensors.items() if ".block_sparse_moe.gate." not in name}
        for ours, matrix in EXPERT_NAMES.items():
            old, new = f"block_sparse_moe.experts.0.{matrix}", f"mlp.{ours}_proj"
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    if config.tie_embeddings and (head := tensors.pop("lm_head.weight", None)):
        require(
            np.array_equal(head.read(), tensors.setdefault("model.embed_tokens.weight", head).read()),
            "config.json says tie_word_embeddings, but lm_head.weight differs from the embedding. Set it to false.",
        )
    return tensors


def check_shapes(config: TransformerConfig, tensors: dict[str, list[Tensor]], like: Variables) -> None:
    shapes = flatten_dict(like["params"], sep="/")
    for parameter, names in tensor_names(config).items():
        expected = shapes[parameter].shape[-2:]
        for name, tensor in zip(names, tensors[parameter], strict=True):
            require(tensor.shape == expected, f"{name} has shape {tensor.shape}, but config.json implies {expected}.")


def read_variables(tensors: dict[str, list[Tensor]], like: Variables, dtype: np.dtype | None) -> Variables:
    """The parameters in `like`, one at a time, in `dtype` or as stored. Each host reads only its devices' parts."""
    params = {
        name: _read_array(tensors[name], array, dtype or tensors[name][0].dtype)
        for name, array in flatten_dict(like["params"], sep="/").items()
    }
    return {"params": unflatten_dict(params, sep="/")}


def _read_array(stack: list[Tensor], like: jax.ShapeDtypeStruct, dtype: np.dtype) -> jax.Array:
    def read_part(index: tuple[slice, ...]) -> np.ndarray:
        part = aligned_empty(like.sharding.shard_shape(like.shape), dtype)
        if like.ndim == 3:
            for tensor, matrix in zip(stack[index[0]], part, strict=True):
                _read_block(tensor, index[1:], matrix)
        else:
            _read_block(stack[0], index, part)
        return part

    places = like.sharding.addressable_devices_indices_map(like.shape)
    # Waiting for each part keeps the host from running ahead of the transfers with the whole model in its memory.
    parts = [jax.device_put(read_part(index), device).block_until_ready() for device, index in places.items()]
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, parts)


def _read_block(tensor: Tensor, index: tuple[slice, ...], out: np.ndarray) -> None:
    if out.shape[1:] == tensor.shape[1:]:
        tensor.rows(index[0]).read(out)
    else:
        out[...] = tensor.read()[index]
