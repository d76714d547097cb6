"""Where `metrics.jsonl` and TensorBoard's events are kept. `dashboard` decides what the events show."""

import contextlib
import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from etils import epath
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from lm_core.runs import dashboard
from lm_core.runs.folder import METRICS, read_metrics
from lm_core.storage.files import entries, make_durable, write_whole
from lm_core.storage.paths import is_bucket

EVENTS = "events.out.tfevents."
UPLOAD_SECONDS = 30.0


class Summaries:
    """Opening it drops whatever was logged after `step`, so that a resumed run shows each step once.

    An object in a bucket cannot be appended to, so there the files grow in a local folder and are uploaded whole.
    """

    def __init__(self, run: epath.Path, config: dict[str, Any], step: int, check_lock: Callable[[], None]) -> None:
        self._check_lock = check_lock
        self._run, self._names = run, (METRICS, f"{EVENTS}{time.time_ns()}")
        self._uploader, self._uploading = ThreadPoolExecutor(1), threading.Lock()
        self._upload: Future[None] = self._uploader.submit(lambda: None)
        self._upload_at = 0.0
        with contextlib.ExitStack() as opened:
            self._local = epath.Path(opened.enter_context(tempfile.TemporaryDirectory())) if is_bucket(run) else run
            kept = [record for record in read_metrics(run) if record["step"] <= step]
            write_whole(self._local / METRICS, "".join(json.dumps(record) + "\n" for record in kept))
            stale = [path for path in entries(run) if path.name.startswith(EVENTS)]
            for path in stale[:-1]:
                path.unlink()
            for path in stale[-1:]:  # An open TensorBoard never gets past a file that is deleted while it follows it.
                write_whole(path, b"")
            self._lines, self._event_file = (opened.enter_context(open(self._local / n, "ab")) for n in self._names)
            self._write_event(file_version="brain.Event:2")
            # Tells a TensorBoard that is already open to forget what it has read.
            self._write_event(session_log=SessionLog(status=SessionLog.START))
            self._write_event(summary=dashboard.opening(config))
            for record in kept:
                self._show(record)
            self._event_file.flush()
            opened.callback(self._uploader.shutdown)
            self._opened = opened.pop_all()

    def write(self, step: int, metrics: dict[str, Any]) -> None:
        self._check_lock()
        record = {"step": step, "time": time.time(), **metrics}
        self._lines.write(json.dumps(record).encode() + b"\n")
        self._show(record)
        self._lines.flush()
        self._event_file.flush()
        if is_bucket(self._run) and self._upload.done() and time.monotonic() > self._upload_at:
            self._upload.result()
            self._upload = self._uploader.submit(self.make_durable)

    def make_durable(self) -> None:
        """Returns once all that was written would outlive this machine. Any thread may call it."""
        with self._uploading:
            self._check_lock()
            started = time.monotonic()
            for name in self._names:
                if is_bucket(self._run):
                    write_whole(self._run / name, (self._local / name).read_bytes())
                make_durable(self._run / name)
            # Longer files are uploaded less often.
            self._upload_at = started + max(UPLOAD_SECONDS, 20 * (time.monotonic() - started))

    @contextlib.contextmanager
    def profile(self) -> Iterator[None]:
        """Traces its body for TensorBoard's Profile tab and for Perfetto."""
        with tempfile.TemporaryDirectory() as scratch:
            with jax.profiler.trace(scratch):
                yield
            for path in filter(Path.is_file, Path(scratch).rglob("*")):
                target = self._run / path.relative_to(scratch)
                target.parent.mkdir(parents=True, exist_ok=True)
                write_whole(target, path.read_bytes())

    def close(self) -> None:
        with self._opened:
            if is_bucket(self._run):
                self.make_durable()

    def _show(self, record: dict[str, Any]) -> None:
        self._write_event(record["time"], step=record["step"], summary=dashboard.scalars_and_pictures(record))

    def _write_event(self, wall_time: float | None = None, **fields: Any) -> None:
        RecordWriter(self._event_file).write(Event(wall_time=wall_time or time.time(), **fields).SerializeToString())
