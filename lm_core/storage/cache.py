"""Folders that appear whole or not at all, however many processes build them and whenever those die."""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lm_core.errors import UserError
from lm_core.storage.paths import cache_folder

log = logging.getLogger(__name__)

_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{32}\.partial")


def hash_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def build_once(target: Path, build: Callable[[Path], object]) -> Path:
    """Unless `target` holds something, `build` fills a hidden folder beside it, which then takes its name."""
    if is_filled(target):
        return target
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with _wait_for(_lock(target)):
            if not is_filled(target):
                _remove_abandoned(target)
                partial.mkdir(parents=True)
                build(partial)
                _flush(partial)
                partial.rename(target)
    except OSError as error:
        if not is_filled(target):  # Else a host that shares the folder, but not the lock, got there first.
            raise UserError(
                f"Cannot write {target}: {error.strerror or error}. Free some space, or choose another place "
                "(the variable OCTAVO_CACHE moves the cache)."
            ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return target


def is_filled(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


def _lock(target: Path) -> FileLock:
    """The system frees it when its holder dies."""
    locks = cache_folder("locks")
    locks.mkdir(parents=True, exist_ok=True)
    return FileLock(locks / hash_of(os.path.relpath(target, locks))[:32])


def _wait_for(lock: FileLock) -> contextlib.AbstractContextManager[Any]:
    with contextlib.suppress(Timeout):
        return lock.acquire(timeout=2)
    log.info("Waiting for another process that is preparing the same data.")
    return lock.acquire()


def _remove_abandoned(target: Path) -> None:
    """What killed builds left: of this target, and in the cache of any that nobody is building."""
    for partial in list(target.parent.glob(".*.partial")):
        match = _PARTIAL.fullmatch(partial.name)
        if match and match[1] == target.name:
            shutil.rmtree(partial, ignore_errors=True)
        elif match and target.is_relative_to(cache_folder("")):
            with contextlib.suppress(Timeout), _lock(target.with_name(match[1])).acquire(timeout=0):
                shutil.rmtree(partial, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Else a power cut could keep the new name and lose the contents."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
