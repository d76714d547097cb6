"""NLTK's copy of the Brown corpus (Francis and Kucera), and how Bengio et al. (2003) split it."""

import re
import zipfile
import zlib
from typing import IO

from lm_core.errors import UserError, require

BENGIO_WORDS = {"train": slice(800_000), "validation": slice(800_000, 1_000_000), "test": slice(1_000_000, None)}
LARGEST = 20_000_000
"""Bytes, unpacked. The corpus has 10 million."""


def read_brown(stream: IO[bytes], path: str) -> str:
    """The files of `word/TAG`, in the order of their names, as bare words with a sentence on each line."""
    remedy = f"{path} is an archive, and not NLTK's brown.zip. Unpack it, and pass the folder."
    try:
        with zipfile.ZipFile(stream) as archive:
            members = [name for name in archive.namelist() if re.fullmatch(r"brown/c[a-r]\d\d", name)]
            require(0 < sum(archive.getinfo(name).file_size for name in members) <= LARGEST, remedy)
            lines = [line for name in sorted(members) for line in archive.read(name).decode().splitlines()]
    except (zipfile.BadZipFile, zlib.error, UnicodeError) as error:
        raise UserError(f"{path} is damaged: {error}. Fetch it again.") from error
    return "".join(" ".join(word.rpartition("/")[0] for word in line.split()) + "\n" for line in lines if line.strip())
