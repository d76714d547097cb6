"""Caches of what was traced from a config. A config stays equal when a function that it calls is redefined."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable[..., Any])

on_code_change: list[Callable[[], None]] = [jax.clear_caches]


def until_code_changes(size: int) -> Callable[[Function], Function]:
    """`functools.lru_cache`, emptied by `forget_traces`."""

    def decorate(function: Function) -> Function:
        cached = functools.lru_cache(size)(function)
        on_code_change.append(cached.cache_clear)
        return cast(Function, cached)

    return decorate


def forget_traces() -> None:
    for clear in on_code_change:
        clear()
