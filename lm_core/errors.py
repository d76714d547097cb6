"""Errors that are the user's to fix. The commands print them without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class Diverged(ArithmeticError):
    """Training met a NaN or an infinity. Nothing from that step on was saved."""

    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training diverged at step {step}: the loss, gradient or weights are not finite. "
            "Nothing from that step was saved. Try a lower optimizer.learning_rate."
        )
        self.step = step


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or all of them if none is near."""
    known = list(known)
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
