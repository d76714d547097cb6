"""From files to documents, and from documents to splits."""

import hashlib
import random
from pathlib import Path
from typing import NamedTuple

from lm_core.data.builtin import BUILTIN
from lm_core.data.config import DataConfig
from lm_core.data.download import download, is_url
from lm_core.errors import UserError, require

SPLITS = ("train", "validation", "test")


class Documents(NamedTuple):
    texts: list[str]
    is_running_text: bool
    """Running text is a single document, and no split of it has a true ending."""


def read_documents(config: DataConfig) -> Documents:
    if config.path in BUILTIN:
        return Documents(BUILTIN[config.path](), is_running_text=False)
    path = download(config.path) if is_url(config.path) else Path(config.path)
    try:
        text = path.read_text(config.encoding).removeprefix("\ufeff")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check data.path.") from error
    except (UnicodeError, LookupError) as error:
        raise UserError(f"Cannot read {path} as {config.encoding}: {error}. Set data.encoding.") from error
    require(text.strip(), f"{path} is empty.")
    if config.format == "text":
        return Documents([text], is_running_text=True)
    return Documents([item for line in text.split("\n") if (item := line.strip())], is_running_text=False)


def split_documents(documents: Documents, config: DataConfig) -> dict[str, list[str]]:
    train_end, validation_end = 1 - (config.validation_fraction + config.test_fraction), 1 - config.test_fraction

    def thirds(count: int) -> dict[str, slice]:
        first, second = int(count * train_end), int(count * validation_end)
        return dict(zip(SPLITS, (slice(first), slice(first, second), slice(second, None)), strict=True))

    texts = list(documents.texts)
    if documents.is_running_text:
        splits = {name: list(filter(None, [texts[0][part]])) for name, part in thirds(len(texts[0])).items()}
    elif config.split == "makemore":
        random.Random(42).shuffle(texts)
        splits = {name: texts[part] for name, part in thirds(len(texts)).items()}
    else:
        splits = {name: [] for name in SPLITS}
        for text in texts:
            draw = int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48
            splits[SPLITS[(draw >= train_end) + (draw >= validation_end)]].append(text)
    require(
        splits["train"] and splits["validation"],
        f"{config.path} is too small to split. Add text, or raise data.validation_fraction.",
    )
    return {name: split for name, split in splits.items() if split}
