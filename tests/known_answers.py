"""Asks transformers for the logits that moe_lm/huggingface/known_answers.json holds. Run it to write that file."""

import json

import numpy as np
from flax.traverse_util import flatten_dict

from moe_lm import TransformerConfig
from moe_lm.huggingface import known_answers
from moe_lm.huggingface.settings import write_settings
from moe_lm.huggingface.weights import tensor_names


def ask_transformers(folder):
    import safetensors.numpy
    import torch
    import transformers

    answers = {}
    for settings in ({"num_experts": 1}, {"top_k": 1}, {"top_k": 2}):
        name, config = known_answers.small(TransformerConfig(**settings), 1)
        params = flatten_dict(known_answers.known_variables(config, 0)["params"], sep="/")
        tensors = {
            tensor: params[param][index] if params[param].ndim == 3 else params[param]
            for param, names in tensor_names(config).items()
            for index, tensor in enumerate(names)
        }
        (folder / name).mkdir()
        safetensors.numpy.save_file(tensors, folder / name / "model.safetensors", metadata={"format": "pt"})
        (folder / name / "config.json").write_text(json.dumps(write_settings(config, 512)))
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / name, attn_implementation="eager")
        with torch.no_grad():
            logits = model(torch.tensor(known_answers.TOKENS, dtype=torch.long)).logits[0, known_answers.POSITIONS]
        answers[name] = np.round(logits.numpy().astype(float), 5).tolist()
    return {"transformers": transformers.__version__, "logits": answers}


if __name__ == "__main__":
    import pathlib
    import tempfile

    with tempfile.TemporaryDirectory() as scratch:
        known_answers.ANSWERS.write_text(json.dumps(ask_transformers(pathlib.Path(scratch))) + "\n")
