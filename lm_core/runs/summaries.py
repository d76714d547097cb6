"""`metrics.jsonl` and TensorBoard events. This is the only module that uses TensorBoard."""

import json
import time
from typing import Any

import numpy as np
from etils import epath
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from lm_core.runs.folder import read_metrics, write_whole


class Summaries:
    """Opening it drops whatever was logged after `step`, so that a resumed run shows each step once."""

    def __init__(self, run: epath.Path, step: int) -> None:
        kept = [record for record in read_metrics(run) if record["step"] <= step]
        write_whole(run / "metrics.jsonl", "".join(json.dumps(record) + "\n" for record in kept))
        for stale in run.glob("events.out.tfevents.*"):
            stale.unlink()
        self._lines = (run / "metrics.jsonl").open("a")
        self._events = RecordWriter((run / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self._events.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for record in kept:
            self._write_event(record)

    def write(self, step: int, metrics: dict[str, Any]) -> None:
        record = {"step": step, "time": time.time(), **metrics}
        self._lines.write(json.dumps(record) + "\n")
        self._write_event(record)
        self._lines.flush()
        self._events.flush()

    def _write_event(self, record: dict[str, Any]) -> None:
        scalars = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in record.items()
            if name not in ("step", "time") and np.ndim(value) == 0
        ]
        event = Event(wall_time=record["time"], step=record["step"], summary=Summary(value=scalars))
        self._events.write(event.SerializeToString())

    def close(self) -> None:
        self._lines.close()
        self._events.close()
