"""One trainer per folder. A trainer that dies leaves no lock to remove."""

import contextlib
import logging
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock
from etils import epath

from lm_core.errors import UserError
from lm_core.storage.files import entries, filesystem, write_whole
from lm_core.storage.paths import is_bucket

log = logging.getLogger(__name__)

LOCK = ".lock"
LEASE_SECONDS = 60.0
"""In a bucket, a trainer that has shown no sign of life for this long is taken for dead."""


class RunIsLive(UserError):
    def __init__(self, folder: epath.Path) -> None:
        super().__init__(f"Another trainer is running in {folder}. Stop it first, or pass another --workdir.")


@contextlib.contextmanager
def lock(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """Holds `folder`, or raises `RunIsLive`. Yields a function that raises it if the hold has been lost since."""
    if is_bucket(folder):
        with contextlib.closing(_Lease(folder)) as lease:
            yield lease.check
        return
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    held = filelock.FileLock(folder / LOCK, timeout=0)  # The kernel frees it when the process ends.
    try:
        held.acquire()
    except filelock.Timeout:
        raise RunIsLive(folder) from None
    try:
        yield lambda: None
    finally:
        is_unused = entries(folder) == [folder / LOCK]
        if is_unused:
            (folder / LOCK).unlink()
        held.release()
        with contextlib.suppress(OSError, ValueError):
            for path in created if is_unused else ():
                filesystem(path).rmdir(str(path))


class _Lease:
    """A bucket has no locks. Each trainer writes a claim of its own and then looks for others, so of two that start
    together at least one sees the other. The holder renews its claim; ages are by the bucket's clock alone."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._closed = folder, threading.Event()
        first_seen: dict[str, float] = {}
        while rivals := self._claim():
            if not first_seen:
                log.info("%s is claimed. Waiting up to %.0f s to see if its trainer is alive.", folder, LEASE_SECONDS)
            if any(first_seen.setdefault(name, renewed) != renewed for name, renewed in rivals.items()):
                raise RunIsLive(folder)
            time.sleep(random.uniform(1, 2) * LEASE_SECONDS / 40)
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewer.start()

    def _claim(self) -> dict[str, float]:
        """Takes the folder, or withdraws and returns when each rival last renewed its claim."""
        self._mine, self._renewed = self._folder / LOCK / uuid.uuid4().hex, time.time()
        write_whole(self._mine, "claim")
        listing = filesystem(self._folder).ls(str(self._mine.parent), detail=True)
        claims = {file["name"].rpartition("/")[2]: file["mtime"].timestamp() for file in listing}
        now = claims.pop(self._mine.name)
        rivals = {name: renewed for name, renewed in claims.items() if now - renewed < LEASE_SECONDS}
        for name in [self._mine.name] if rivals else claims:
            (self._mine.parent / name).unlink(missing_ok=True)
        return rivals

    def _renew(self) -> None:
        started = time.time()
        if not self._mine.exists():
            self._renewed = 0
            raise RunIsLive(self._folder)
        write_whole(self._mine, "claim")
        self._renewed = started

    def _keep_renewing(self) -> None:
        while not self._closed.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(Exception):  # If it goes on failing, `check` meets the same error.
                self._renew()

    def check(self) -> None:
        if time.time() - self._renewed > LEASE_SECONDS / 2:
            self._renew()

    def close(self) -> None:
        self._closed.set()
        self._renewer.join()
        self._mine.unlink(missing_ok=True)
