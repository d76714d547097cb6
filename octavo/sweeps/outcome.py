"""`outcome.json`: how a trial ended, and what it scored. A trial that has one is never trained again."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from etils import epath

from lm_core.inference.accuracy import TaskScore, score_task
from lm_core.inference.tasks import Task
from lm_core.storage.files import write_whole
from octavo.evaluation import evaluate
from octavo.model import Model


@dataclass(frozen=True)
class Outcome:
    status: Literal["finished", "diverged", "pruned"]
    step: int
    scores: dict[str, float] = field(default_factory=dict)
    scored: dict[str, str] = field(default_factory=dict)
    """Which split and tasks were scored: see `Evaluation.parts`."""

    def write(self, folder: epath.Path) -> None:
        write_whole(folder / "outcome.json", json.dumps(dataclasses.asdict(self), indent=2))

    @classmethod
    def read(cls, folder: epath.Path) -> "Outcome | None":
        path = folder / "outcome.json"
        return cls(**json.loads(path.read_bytes())) if path.exists() else None


@dataclass(frozen=True)
class Evaluation:
    """What a finished run is scored on, besides the validation that training logs."""

    test: bool = False
    """Score each finished run on the test split."""
    tasks: Sequence[Task] = ()
    skip_unknown: bool = False
    """Leave out task items with characters or words that the vocabulary lacks."""

    @property
    def parts(self) -> dict[str, str]:
        """The test split and each task, by the name that prefixes its scores, with a fingerprint of its content."""
        return ({"test": "split"} if self.test else {}) | {task.name: task.fingerprint for task in self.tasks}

    @property
    def metrics(self) -> list[str]:
        of_tasks = [f"{task.name}/{field.name}" for task in self.tasks for field in dataclasses.fields(TaskScore)]
        return ["test/loss", "test/bits_per_byte"] * self.test + of_tasks

    def is_answered_by(self, scored: dict[str, str]) -> bool:
        return self.parts.items() <= scored.items()

    def score(self, model: Model) -> dict[str, float]:
        scores: dict[str, float] = {}
        if self.test:
            test = evaluate(model, "test")["test"]
            scores |= {"test/loss": test.loss, "test/bits_per_byte": test.bits_per_byte}
        for task in self.tasks:
            result = score_task(model, task, skip_unknown=self.skip_unknown)
            scores |= {f"{task.name}/{name}": value for name, value in result.to_json().items()}
        return scores
