"""Whether our transformer is still the function that transformers computes, after edits to our source.

A round trip through our own code cannot show that. So transformers' logits for a few small one-layer models are kept in
known_answers.json. `python -m tests.known_answers` writes that file.
"""

import json
import zlib
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float

from lm_core.backend.caches import until_code_changes
from lm_core.backend.compiler import quick_jit
from lm_core.errors import UserError
from lm_core.model import Inputs, Variables
from moe_lm.config import TransformerConfig
from moe_lm.huggingface.weights import tensor_names

ANSWERS = Path(__file__).with_suffix(".json")
TOKENS = np.random.RandomState(0).randint(16, size=(1, 300)).astype(np.int32)
POSITIONS = [0, 1, 7, 40, 150, 299]
TOLERANCE = 2e-3


def small(config: TransformerConfig, num_layers: int) -> tuple[str, TransformerConfig]:
    """The name of the known model that is most like `config`, and `config` at its sizes. All other settings stay."""
    experts = {"num_experts": 4, "top_k": min(2, config.top_k)} if config.num_experts > 1 else {}
    sizes = {"vocab_size": 16, "dim": 24, "num_heads": 4, "num_kv_heads": 2, "head_dim": 8, "expert_dim": 20}
    others = {"sliding_window": 280, "rope_base": 500.0, "norm_epsilon": 0.01, "dtype": "float32", "kernel": "cpu"}
    name = f"top-{experts['top_k']}" if experts else "dense"
    return name, replace(config, num_layers=num_layers, **sizes, **others, **experts)  # type: ignore[arg-type]


def known_variables(config: TransformerConfig, active_layer: int) -> Variables:
    """Only `active_layer` writes to the stream. The others have other weights, which shows any use of their values.

    The weights are large, which shows any capping.
    """
    params = {}
    for path, array in flatten_dict(config.declared.shapes["params"]).items():
        in_layer = path[0].startswith("layer_")
        is_idle = in_layer and path[0] != f"layer_{active_layer}"
        name = "/".join(path[in_layer and not is_idle :]).replace("head", "embedding")  # So that tying changes nothing.
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(array.shape)
        is_zero = is_idle and name.endswith(("attention/output/weight", "experts/down"))
        params[path] = (values * (0.4 if in_layer and array.ndim > 1 else 1) * (not is_zero)).astype(np.float32)
    return {"params": unflatten_dict(params)}


@until_code_changes(64)
def difference_from_transformers(config: TransformerConfig, num_layers: int) -> str | None:
    """What differs, in any of the first `num_layers`; None if nothing does."""
    ours, theirs = flatten_dict(config.declared.shapes, sep="/"), {f"params/{name}" for name in tensor_names(config)}
    if extra := sorted(ours.keys() - theirs):
        return f"transformers has no place for {extra[0].removeprefix('params/')}"
    if missing := sorted(theirs - ours.keys()):
        return f"this model lacks {missing[0].removeprefix('params/')}"
    name, model = small(config, max(1, num_layers))
    expected = np.array(json.loads(ANSWERS.read_bytes())["logits"][name])

    @quick_jit
    def logits(variables: Variables) -> Float[Array, "positions vocab"]:
        output = model.apply(variables, Inputs.of(jax.numpy.asarray(TOKENS)))
        return output.head(output.features)[0, np.array(POSITIONS)]

    for layer in range(num_layers):
        try:
            with jax.set_mesh(None):
                error = np.abs(np.asarray(logits(known_variables(model, layer))) - expected).max()
        except (TypeError, ValueError, UserError) as failure:
            return f"it cannot run at the size of a model whose logits in transformers are known ({failure})"
        if not error < TOLERANCE:
            return f"its logits on a small known model, through layer {layer}, are off by {error:.2g}"
    return None
