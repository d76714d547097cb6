"""A model answers an item with the choice that it finds likeliest."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from lm_core.data.tokenizer import Tokenizer
from lm_core.errors import UserError
from lm_core.inference.likelihood import encode_request, likelihoods
from lm_core.inference.tasks import Item, Task
from lm_core.inference.trained import Trained


@dataclass(frozen=True)
class TaskScore:
    accuracy: float
    standard_error: float
    normalised_accuracy: float
    """By log-probability per character, which does not favour short choices."""
    normalised_standard_error: float
    chance: float
    items: int
    skipped: int
    """Items left out because the vocabulary lacks one of their characters or words."""

    def to_json(self) -> dict[str, float]:
        return dataclasses.asdict(self)


def score_task(
    model: Trained,
    task: Task,
    *,
    skip_unknown: bool = False,
    batch_size: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> TaskScore:
    tokenizer, items = model.tokenizer, known_items(model.tokenizer, task, skip_unknown)
    space = _space(tokenizer)
    requests = [encode_request(tokenizer, item.context, space + choice) for item in items for choice in item.choices]
    scores = likelihoods(model, requests, batch_size=batch_size, on_progress=on_progress).log_probabilities
    by_item = list(zip(items, np.split(scores, np.cumsum([len(item.choices) for item in items])[:-1]), strict=True))
    plain = [_credit(scores, item.gold) for item, scores in by_item]
    normalised = [_credit(scores / list(map(len, item.choices)), item.gold) for item, scores in by_item]
    chance = float(np.mean([1 / len(item.choices) for item in items]))
    return TaskScore(
        *_mean_and_error(plain), *_mean_and_error(normalised), chance, len(items), len(task.items) - len(items)
    )


def known_items(tokenizer: Tokenizer, task: Task, skip_unknown: bool) -> list[Item]:
    """Those that the vocabulary can spell. Without `skip_unknown`, that must be all."""
    unknown = [_unknown(tokenizer, item) for item in task.items]
    items = [item for item, characters in zip(task.items, unknown, strict=True) if not characters]
    for item, characters in zip(task.items, unknown, strict=True):
        if characters and not (skip_unknown and items):
            remedy = ", or pass --skip_unknown to score the others alone" if items else ""
            raise UserError(
                f"{item.place}: the vocabulary has no {characters[:20]}. {len(task.items) - len(items):,} of "
                f"{len(task.items):,} items cannot be spelt. Train with data.tokenizer=byte or bpe{remedy}."
            )
    return items


def _space(tokenizer: Tokenizer) -> str:
    """What goes before a choice. A model of single words has no space."""
    return "" if tokenizer.unknown_characters(" ") else " "


def _unknown(tokenizer: Tokenizer, item: Item) -> list[str]:
    """An unknown word in a choice would be scored as the token for all of them, which is far likelier than any one."""
    space = _space(tokenizer)
    characters = tokenizer.unknown_characters(space.join([item.context, *item.choices]))
    if characters or tokenizer.unknown_id is None:
        return characters
    text = space.join(item.choices)
    encoding = tokenizer.backend.encode(text, add_special_tokens=False)
    spans = (span for id_, span in zip(encoding.ids, encoding.offsets, strict=True) if id_ == tokenizer.unknown_id)
    return sorted({text[start:end] for start, end in spans} - {tokenizer.backend.id_to_token(tokenizer.unknown_id)})


def _credit(scores: Float[np.ndarray, " choices"], gold: int) -> float:
    """Choices that tie share the point. Otherwise a model that cannot tell a pair apart would always be right."""
    is_best = scores >= scores.max() * (1 + 1e-6)
    return is_best[gold] / is_best.sum()


def _mean_and_error(credits: list[float]) -> tuple[float, float]:
    return float(np.mean(credits)), float(np.std(credits) / math.sqrt(max(1, len(credits) - 1)))
