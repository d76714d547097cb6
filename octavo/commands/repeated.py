"""Flags that take several values, and may be given again."""

from tyro.conf import UseAppendAction

Repeated = UseAppendAction[tuple[tuple[str, ...], ...]]
"""Without this, the last `--task` would silently replace the others."""


def joined(values: Repeated) -> list[str]:
    return [value for group in values for value in group]
