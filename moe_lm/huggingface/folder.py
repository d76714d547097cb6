"""A Hugging Face model folder, on this machine or fetched from the hub."""

import dataclasses
import logging
import os
import re
from dataclasses import dataclass

from etils import epath

from lm_core.data import tokenizer_files
from lm_core.errors import UserError
from lm_core.runs.folder import is_run
from moe_lm.config import TransformerConfig
from moe_lm.huggingface.settings import context_length, read_settings
from moe_lm.huggingface.tensors import Tensor, find_tensors, read_json
from moe_lm.huggingface.weights import match_tensors

log = logging.getLogger(__name__)

FILES = [*tokenizer_files.FILES, "model*.safetensors*"]
"""What is fetched. Many repositories also hold the same weights in other formats."""

PENALTIES = (
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "min_length", "min_new_tokens"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)


@dataclass(frozen=True)
class Pretrained:
    """All that a folder says, short of the weights themselves."""

    config: TransformerConfig
    tensors: dict[str, list[Tensor]]
    context_length: int
    stop_ids: tuple[int, ...]


def is_pretrained(folder: epath.Path) -> bool:
    return (folder / "config.json").exists() and not is_run(folder)


def is_hub_id(name: str) -> bool:
    """`owner/model`, where no folder `owner` is here: `runs/typo` is not sent to the hub."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not os.path.exists(name.partition("/")[0])


def download(hub_id: str) -> epath.Path:
    """Into Hugging Face's own cache. The settings come first, so that a model is refused before its weights move."""
    import huggingface_hub

    try:
        read_settings(read_json(epath.Path(huggingface_hub.hf_hub_download(hub_id, "config.json"))))
        return epath.Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=FILES))
    except (OSError, huggingface_hub.errors.EntryNotFoundError, huggingface_hub.errors.HFValidationError) as error:
        raise UserError(
            f"{hub_id} is not a folder here, and the hub did not give it: {str(error).strip().splitlines()[0]}\n"
            "Check the name and the network. A gated or private model needs `hf auth login`."
        ) from error


def open_pretrained(folder: epath.Path, dtype: str | None) -> Pretrained:
    """The model computes in `dtype`; by default in the one that its matrices are stored in."""
    stored = read_json(folder / "config.json")
    config = read_settings(stored)
    tensors = match_tensors(config, find_tensors(folder))
    config = dataclasses.replace(config, dtype=dtype or tensors["layer_0/experts/up"][0].dtype.name)  # type: ignore[arg-type]

    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    if penalties := [name for name in PENALTIES if generation.get(name) and generation[name] != 1]:
        log.warning("%s suggests %s, which Octavo's sampler does not apply.", path, ", ".join(penalties))
    stop_ids = tokenizer_files.listed_ids(generation.get("eos_token_id", stored.get("eos_token_id")))
    return Pretrained(config, tensors, context_length(stored), stop_ids)
