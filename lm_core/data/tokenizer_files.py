"""A tokenizer's files, as transformers reads and writes them: `tokenizer.json`, and the settings beside it."""

import json
import logging
from typing import Any

import tokenizers
from etils import epath
from tokenizers import models, pre_tokenizers

from lm_core.errors import UserError, require

log = logging.getLogger(__name__)

Json = dict[str, Any]

SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json", "generation_config.json")
"""Where a Hugging Face folder may name its special tokens, the most trusted first."""
FILES = ["tokenizer.json", *SETTINGS_FILES, "chat_template.jinja", "additional_chat_templates/*.jinja"]
"""All that is read, as patterns for the hub."""
USUAL_ENDS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "[SEP]")
FORMAT = 2
OURS = "octavo"
"""The key in `tokenizer_config.json` for what transformers keeps elsewhere, or not at all."""

_KEPT = ("additional_special_tokens", "chat_template", "model_max_length", "padding_side", "truncation_side")
_FORMAT_1 = {"tokenizer_class", "bos_token", "eos_token", "split_special_tokens", "clean_up_tokenization_spaces"}


def read_tokenizer(path: epath.Path) -> Json:
    """The fields of a `Tokenizer`."""
    require(
        path.exists(),
        f"{path.parent} has no {path.name}. If it has another kind of tokenizer, transformers converts it: "
        "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER).",
    )
    try:
        return _read(path)
    except UserError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"Cannot read the tokenizer in {path}: {error}. Fetch or copy it again.") from error


def listed_ids(setting: Any) -> tuple[int, ...]:
    """A setting such as `eos_token_id` holds one id, a list of them, or null."""
    return tuple(id_ for id_ in (setting if isinstance(setting, list) else [setting]) if isinstance(id_, int))


def _read(path: epath.Path) -> Json:
    backend = tokenizers.Tokenizer.from_buffer(path.read_bytes())
    config, token_map, model, generation = (
        dict(json.loads(file.read_bytes())) if file.exists() else {} for file in map(path.with_name, SETTINGS_FILES)
    )
    ours, settings = config.get(OURS, {}), _kept_settings(token_map) | _kept_settings(config) | _templates(path.parent)
    _add_tokens(backend, config, settings)
    # Whatever class the files name, transformers reads a Mistral or Mixtral folder's tokenizer.json as it is.
    is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    if is_llama and model.get("model_type") not in ("mistral", "mixtral"):
        _mark_spaces_as_transformers_does(backend, config)

    files = [config, token_map, model, generation, ours]
    end = _special_token(backend, [*files, *({"eos_token": usual} for usual in USUAL_ENDS)], "eos")
    require(end, f'{path} has no end token. Name one as "eos_token" in a tokenizer_config.json beside it.')
    if (named := settings.get("eos_token")) and named != end:
        log.warning(
            "%s has no token %r, which its settings name as the end token. %r ends documents.", path, named, end
        )
    ids = {name: model[name] for name in ("bos_token_id", "eos_token_id", "pad_token_id") if name in model}
    generation = {name: value for name, value in (ids | generation).items() if value is not None and name[0] != "_"}
    generation.pop("transformers_version", None)
    return {
        "backend": backend,
        "start": _special_token(backend, files, "bos") or end,
        "end": end,
        "split_special_tokens": bool(config.get("split_special_tokens")),
        "settings": settings,
        "generation": generation or ours.get("generation", {}),
        "context_length": ours.get("context_length"),
        "format": ours.get("format", 1 if config.keys() == _FORMAT_1 else FORMAT),
    }


def _kept_settings(file: Json) -> Json:
    """The special tokens' names and the chat template, spelt so that transformers 4 and 5 both read them."""
    kept = {name: file[name] for name in _KEPT if file.get(name)}
    extra = file.get("extra_special_tokens")
    if listed := extra if isinstance(extra, list) and extra else kept.get("additional_special_tokens"):
        kept["additional_special_tokens"] = [_content(token) for token in listed]
    if isinstance(extra, dict) and extra:
        kept["extra_special_tokens"] = {name: _content(token) for name, token in extra.items()}
    named = {name: _content(token) for name, token in file.items() if name.endswith("_token")}
    return kept | {name: token for name, token in named.items() if isinstance(token, str | None)}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _templates(folder: epath.Path) -> Json:
    """Chat templates in files of their own, which outrank those in `tokenizer_config.json`."""
    others, files = folder / "additional_chat_templates", {"default": folder / "chat_template.jinja"}
    files |= {file.stem: file for file in sorted(others.glob("*.jinja"))} if others.exists() else {}
    texts = {name: file.read_text("utf-8") for name, file in files.items() if file.exists()}
    if list(texts) == ["default"]:
        return {"chat_template": texts["default"]}
    return {"chat_template": [{"name": name, "template": text} for name, text in texts.items()]} if texts else {}


def _add_tokens(backend: tokenizers.Tokenizer, config: Json, settings: Json) -> None:
    """transformers also matches whole the tokens that only the settings list."""
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    for _, token in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda entry: int(entry[0])):
        if token["content"] not in added:
            backend.add_tokens([tokenizers.AddedToken(**token)])
            added.add(token["content"])
    named = [token for name, token in settings.items() if name.endswith("_token") and token]
    named += [*settings.get("additional_special_tokens", ()), *settings.get("extra_special_tokens", {}).values()]
    # A name that is not in the vocabulary would get an id for which the model has no weights.
    backend.add_special_tokens([name for name in named if name not in added and backend.token_to_id(name) is not None])


def _mark_spaces_as_transformers_does(backend: tokenizers.Tokenizer, config: Json) -> None:
    """Llama 2's file puts a space before all text. `AutoTokenizer` goes by the settings."""
    if isinstance(backend.model, models.BPE) and backend.token_to_id("▁") is not None:
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _special_token(backend: tokenizers.Tokenizer, files: list[Json], role: str) -> str | None:
    """The first that is in the vocabulary. Files spell it as a string, an object, an id or a list of ids."""
    for file in files:
        token = _content(file.get(f"{role}_token")) or file.get(f"{role}_token_id")
        if isinstance(token, list):
            token = next(iter(token), None)
        if isinstance(token, int) and token >= 0:
            token = backend.id_to_token(token)
        if isinstance(token, str) and backend.token_to_id(token) is not None:
            return token
    return None
