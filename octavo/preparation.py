"""`octavo.prepare`"""

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

from lm_core.data.config import DataConfig
from lm_core.data.prepare import prepare_corpus
from lm_core.data.store import Corpus
from lm_core.storage.meter import OnProgress
from lm_core.storage.paths import PathLike

log = logging.getLogger(__name__)


def prepare(
    data: DataConfig | PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    on_progress: OnProgress | None = None,
    **settings: Any,
) -> Corpus:
    """Tokenizes a corpus into the folder `out`, or else into the cache, where `train` finds it.

    `settings` are those of `DataConfig`. A `format` holds for every file, whatever its extension.
    """
    config = data if isinstance(data, DataConfig) else DataConfig(path=data)  # type: ignore[arg-type]
    if "format" in settings:
        settings = {"force_format": True, **settings}
    config = dataclasses.replace(config, **settings)
    if config.tokenizer != "bpe" and "vocab_size" in settings:
        log.warning("vocab_size is for bpe, and has no effect on %s. min_count limits word.", config.tokenizer)
    return prepare_corpus(config, os.fspath(out) if out else None, on_progress)
