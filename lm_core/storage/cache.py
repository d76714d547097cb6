"""What Octavo can make again. Each entry is built once, and a cache that cannot be written stops nothing."""

import atexit
import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from lm_core.errors import UserError
from lm_core.storage.atomic import PARTIAL, staged
from lm_core.storage.paths import cache_folder

log = logging.getLogger(__name__)

T = TypeVar("T")

_ABANDONED = re.compile(rf"\.(.+)\.[0-9a-f]{{32}}{PARTIAL}")


def hash_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def recall(name: str, key: Any) -> Any:
    """What `remember` stored. None if it is missing or damaged."""
    try:
        return json.loads((cache_folder(name) / hash_of(key)[:32]).read_bytes())
    except (OSError, ValueError):
        return None


def remember(name: str, key: Any, value: Any) -> None:
    """Stores a small JSON value, if the cache has room for it."""
    path = cache_folder(name) / hash_of(key)[:32]
    with contextlib.suppress(OSError), staged(path, _partial(path)) as partial:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(value))


def cached(name: str, key: str, build: Callable[[Path], object]) -> Path:
    """The folder `key` in the cache's section `name`, which `build` fills if nothing has yet."""
    return in_cache(name, lambda section: build_once(section / key[:32], build))


def in_cache(name: str, work: Callable[[Path], T]) -> T:
    """Calls `work` with a section of the cache. If it cannot write there, it gets a folder that goes at exit."""
    remedy = "Free some space, or set the variable OCTAVO_CACHE to a folder that you can write."
    try:
        return work(cache_folder(name))
    except OSError as error:
        problem = f"Cannot write to the cache in {cache_folder('')}: {error.strerror or error}."
    try:
        result = work(_stand_in() / name)
    except OSError as error:
        raise UserError(f"{problem} A temporary folder failed too: {error.strerror or error}. {remedy}") from error
    log.warning(f"{problem} A temporary folder is used instead, so the next start repeats this work. {remedy}")
    return result


@functools.cache
def _stand_in() -> Path:
    folder = tempfile.mkdtemp(prefix="octavo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def build_once(target: Path, build: Callable[[Path], object]) -> Path:
    """Unless `target` holds something, `build` fills a hidden folder beside it, which then takes its name."""
    if is_filled(target):
        return target
    try:
        with _locked(target):
            if not is_filled(target):
                _remove_abandoned(target)
                with staged(target, _partial(target)) as partial:
                    partial.mkdir(parents=True)
                    build(partial)
    except OSError:
        if not is_filled(target):  # Else a host that shares the folder, but not the lock, got there first.
            raise
    return target


def is_filled(folder: Path) -> bool:
    try:
        return any(folder.iterdir())
    except OSError:
        return False


def _partial(target: Path) -> Path:
    return target.with_name(f".{target.name}.{uuid.uuid4().hex}{PARTIAL}")


def _lock(target: Path) -> FileLock:
    """The system frees it when its holder dies."""
    locks = cache_folder("locks")
    locks.mkdir(parents=True, exist_ok=True)
    return FileLock(locks / hash_of(os.path.relpath(target, locks))[:32])


@contextlib.contextmanager
def _locked(target: Path) -> Iterator[None]:
    """The lock only saves doing the work twice, so the work goes on where there can be none."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            lock = _lock(target)
            try:
                stack.enter_context(lock.acquire(timeout=2))
            except Timeout:
                log.info("Waiting for another process that is preparing the same data.")
                stack.enter_context(lock.acquire())
        yield


def _remove_abandoned(target: Path) -> None:
    """What killed builds left: of this target, and in the cache of any that nobody is building."""
    for partial in list(target.parent.glob(f".*{PARTIAL}")):
        match = _ABANDONED.fullmatch(partial.name)
        if match and match[1] == target.name:
            shutil.rmtree(partial, ignore_errors=True)
        elif match and target.is_relative_to(cache_folder("")):
            with contextlib.suppress(OSError), _lock(target.with_name(match[1])).acquire(timeout=0):
                shutil.rmtree(partial, ignore_errors=True)
