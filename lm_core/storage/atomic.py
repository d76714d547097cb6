"""The one way that a file or a folder is written: it appears whole or not at all, whenever the machine dies."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial"


@contextlib.contextmanager
def staged(target: Path, partial: Path, last: str | None = None) -> Iterator[Path]:
    """Yields `partial`, to be written as a file or a folder. It then takes the name `target`, or else is deleted.

    With `last`, its files move into the folder `target` instead, and the one of that name moves after the others.
    """
    try:
        yield partial
        for path in filter(Path.is_file, (partial, *partial.rglob("*"))):
            flush(path)  # Else a power cut could keep the new name and lose the contents.
        if last is None:
            partial.replace(target)
        else:
            for path in sorted(partial.iterdir(), key=lambda path: path.name == last):
                path.replace(target / path.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def filling(folder: Path, last: str) -> Iterator[Path]:
    """Yields a hidden folder whose files then move into `folder`. Until `last` is there, `folder` is not whole.

    Unlike a rename, this suits a folder that must stay itself, such as a mount point or the working folder.
    """
    is_new = not folder.exists()
    try:
        with staged(folder, folder / PARTIAL, last) as partial:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            yield partial
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()  # Only an empty folder goes.


def flush(path: os.PathLike[str]) -> None:
    with open(path, "ab") as file:
        os.fsync(file.fileno())
