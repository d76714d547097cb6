"""Where a report or a plot is written. It may replace an earlier one, and nothing else."""

import contextlib
import logging
from collections.abc import Iterator

import jax
from etils import epath

from lm_core.errors import UserError, require
from lm_core.storage.files import as_folder, write_whole
from lm_core.storage.paths import PathLike

logger = logging.getLogger(__name__)

FILE_SUFFIXES = {".html", ".htm", ".png", ".svg", ".pdf", ".jpg", ".jpeg", ".eps", ".json", ".csv"}
"""Whoever writes one of these means a file. Any other name is a folder's, such as lr-0.01."""


class OutputFile:
    """Checked when it is made, so that a bad path is refused before the work."""

    def __init__(self, out: PathLike, default_name: str, suffixes: tuple[str, ...], signature: str) -> None:
        """`out` is a file, or a folder for `default_name`. An earlier output is one that contains `signature`."""
        path = as_folder(out)
        self.path: epath.Path = path if path.suffix.lower() in FILE_SUFFIXES else path / default_name
        self.suffix = self.path.suffix.lower()
        require(self.suffix in suffixes, f"Cannot write {out}. Pass a folder or a {' or '.join(suffixes)} file.")
        folder = self.path.parent
        with self._explained():
            require(folder.is_dir() or not folder.exists(), f"{folder} is not a folder. Pass another --out.")
            require(
                not self.path.exists() or signature.encode() in self.path.read_bytes(),
                f"{self.path} exists and is not an earlier report. Move it, or pass another --out.",
            )

    def write(self, content: bytes) -> None:
        if jax.process_index() > 0:
            return
        with self._explained():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.path, content)
        logger.info("Wrote %s", self.path)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write {self.path}: {error.strerror or error}. Pass another --out.") from error
