"""Task files: JSON Lines, one item per line. Prompts are those of lm-evaluation-harness."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from etils import epath

from lm_core.errors import UserError, require
from lm_core.storage.paths import PathLike

SPLIT_NAMES = {"train", "dev", "val", "valid", "validation", "test", "data"}
"""File names that say nothing of the task, and could be mistaken for a split of the corpus."""
FORMS = (
    '{"context", "choices", "gold"}, ARC\'s {"query", "choices", "gold"}, PIQA\'s {"goal", "sol1", "sol2"} '
    'or BLiMP\'s {"sentence_good", "sentence_bad"}'
)


class Item(NamedTuple):
    context: str
    choices: list[str]
    gold: int
    """The right choice, from 0."""
    place: str
    """Its file and line."""


@dataclass(frozen=True)
class Task:
    name: str
    items: list[Item]

    @property
    def fingerprint(self) -> str:
        content = [self.name, [(item.context, item.choices, item.gold) for item in self.items]]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def read_tasks(paths: Iterable[PathLike | Task]) -> list[Task]:
    tasks = [path if isinstance(path, Task) else read_task(path) for path in paths]
    names = [task.name for task in tasks]
    for name in names:
        require(names.count(name) == 1, f"Two tasks are named {name!r}. Rename one of the files.")
    return tasks


def read_task(location: PathLike) -> Task:
    """The items of a file, or of all the .jsonl files in a folder."""
    path = epath.Path(location).expanduser()
    is_folder = path.is_dir()
    files = sorted(file for file in path.iterdir() if file.match("[!.]*.jsonl")) if is_folder else [path]
    items = [item for file in files for item in _read_items(file)]
    require(items, f"{path} has no items. A task is a .jsonl file, or a folder of them.")
    whole = epath.Path(os.path.abspath(path))
    name = whole.name if is_folder else whole.stem
    return Task(f"{whole.parent.name}_{name}" if name in SPLIT_NAMES else name, items)


def _read_items(path: epath.Path) -> Iterator[Item]:
    lines, labels = _read_lines(path), None
    for index, (place, line) in enumerate(lines):
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{place} is not JSON: {error.msg}. A task file has one object per line.") from None
        require(isinstance(record, dict), f"{place} is not a JSON object. A task file has one object per line.")
        if "goal" in record and "label" not in record:
            labels = labels or _read_labels(path, len(lines))
            record["label"] = labels[index]
        yield _item(record, place)


def _read_lines(path: epath.Path) -> list[tuple[str, str]]:
    """The place and the text of each line that is not blank."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read the task file {path}: {error.strerror or 'it does not exist'}.") from error
    except UnicodeError as error:
        raise UserError(f"Cannot read {path}: {error}. Save it as UTF-8.") from error
    return [
        (f"{path}, line {number}", line) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()
    ]


def _read_labels(items: epath.Path, count: int) -> list[int]:
    path = items.with_name(f"{items.stem}-labels.lst")
    require(path.exists(), f'{items} has no answers. Put {path.name} beside it, or give each item a "label".')
    lines = _read_lines(path)
    require(len(lines) == count, f"{path} has {len(lines):,} labels, but {items.name} has {count:,} items.")
    for place, line in lines:
        require(line.strip() in ("0", "1"), f"{place}: a label is 0 or 1, not {line.strip()!r}.")
    return [int(line) for _, line in lines]


def _item(record: dict[str, Any], place: str) -> Item:
    match record:
        case {"sentence_good": good, "sentence_bad": bad}:
            context, choices, gold = "", [good, bad], 0
        case {"goal": str(goal), "sol1": first, "sol2": second, "label": gold}:
            context, choices = f"Question: {goal}\nAnswer:", [first, second]
        case {"query": str(context), "choices": list(choices), "gold": gold}:
            if context.startswith("Question:") and not context.rstrip().endswith("Answer:"):
                context += "\nAnswer:"
        case {"context": str(context), "choices": list(choices), "gold": gold}:
            pass
        case _:
            found = ", ".join(f"{key} ({type(value).__name__})" for key, value in list(record.items())[:8])
            raise UserError(f"{place} has {found or 'no fields'}. An item is {FORMS}, with text and a list of choices.")
    require(
        len(choices) > 1 and all(isinstance(choice, str) and choice for choice in choices),
        f"{place} needs at least two choices, each of them text that is not empty.",
    )
    index = str(gold).removesuffix(".0")  # As exports write it: 1, 1.0 or "1".
    require(
        index in map(str, range(len(choices))),
        f"{place}: the right choice is a whole number from 0 to {len(choices) - 1}, not {gold!r}.",
    )
    try:
        "".join([context, *choices]).encode()
    except UnicodeError as error:
        raise UserError(f"{place} holds half of a surrogate pair. Repair or remove that escape.") from error
    return Item(context, choices, int(index), place)
