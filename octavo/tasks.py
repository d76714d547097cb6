"""`octavo.evaluate_tasks`"""

import os
from collections.abc import Callable, Sequence

from lm_core.inference.accuracy import TaskScore, score_task
from lm_core.inference.tasks import Task, read_tasks
from lm_core.storage.paths import PathLike
from octavo.loading import as_model
from octavo.model import Model


def evaluate_tasks(
    model: Model | PathLike,
    tasks: PathLike | Sequence[PathLike | Task],
    *,
    skip_unknown: bool = False,
    batch_size: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, TaskScore]:
    """Scores multiple choice or minimal pairs by likelihood. Each task is a JSON Lines file, or a folder of them.

    With `skip_unknown`, items with characters that the vocabulary lacks are counted and left out, not refused.
    """
    read = read_tasks([tasks] if isinstance(tasks, str | os.PathLike) else tasks)
    model = as_model(model)
    return {
        task.name: score_task(model, task, skip_unknown=skip_unknown, batch_size=batch_size, on_progress=on_progress)
        for task in read
    }
