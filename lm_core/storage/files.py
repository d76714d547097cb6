"""Files on a disk or in a `gs://` bucket, where an object can only be written whole."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

import fsspec
from etils import epath

from lm_core.errors import UserError, require
from lm_core.storage.atomic import PARTIAL, flush, staged
from lm_core.storage.buckets import NO_ROOM, client, is_client_error, require_client
from lm_core.storage.paths import PathLike, is_bucket


def as_folder(path: PathLike) -> epath.Path:
    """Absolute, because Orbax's background threads need that."""
    if not is_bucket(path):
        require("://" not in os.fspath(path), f"{path} is neither a local folder nor a gs:// address.")
        return epath.Path(path).expanduser().resolve()
    require_client(path)
    return epath.Path(path)


def filesystem(path: epath.Path) -> fsspec.AbstractFileSystem:
    return client(path) if is_bucket(path) else fsspec.filesystem("file")


def entries(folder: epath.Path) -> list[epath.Path]:
    """What `folder` holds, if it exists. A glob would take brackets in its name for a pattern."""
    try:
        return sorted(path for path in folder.iterdir() if path != folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def write_whole(path: epath.Path, content: str | bytes) -> None:
    """Leaves the old file or the new one, whenever the process or the machine dies."""
    data = content.encode() if isinstance(content, str) else content
    if is_bucket(path):
        filesystem(path).pipe_file(str(path), data)
    else:
        with staged(Path(path), Path(partial_name(path))) as partial:
            partial.write_bytes(data)


def partial_name(path: epath.Path) -> epath.Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def make_durable(path: epath.Path) -> None:
    """Waits until a file is on the disk itself. An object in a bucket always is."""
    if not is_bucket(path):
        flush(path)


@contextlib.contextmanager
def explaining_write_errors(folder: epath.Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # TensorStore reports the system's error only as text.
        for reason in map(os.strerror, NO_ROOM):
            require(
                reason not in str(error),
                f"Cannot write the run in {folder}: {reason}. Every checkpoint saved before is whole. "
                "Free some space or move the folder, and run the same command to resume.",
            )
        if is_bucket(folder) and is_client_error(error):
            remedy = "Check that the bucket exists, and that this machine's Google credentials may write to it."
            raise UserError(f"Cannot write the run in {folder}: {error!r}. {remedy}") from error
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            raise UserError(f"Cannot write the run in {folder}: {error}. Pass another --workdir.") from error
        raise
