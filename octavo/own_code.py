"""Describing a user's own classes and functions, so that they can be fingerprinted."""

import contextlib
import dataclasses
import dis
import importlib
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from lm_core.settings import PACKAGES, Settings

_LIBRARIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))
_SPECIAL_METHODS = ("__call__", "__init__", "__post_init__")
_WRAPPED = ("__wrapped__", "__func__", "fget", "func", "args", "keywords", "fun", "fwd", "bwd", "jvp")
"""Where methods, properties, partial applications and JAX's transformations keep the functions inside them."""


def is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def is_octavos(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in PACKAGES


def patches(name: str) -> Iterator[tuple[str, types.FunctionType]]:
    """The user's functions that a module of Octavo holds: imported by an edit, or put in place of its own."""
    if module := sys.modules.get(name):
        classes = [c for c in vars(module).values() if isinstance(c, type) and c.__module__ == name]
        owners: list[Any] = [module, *classes]
        for owner in owners:
            for attribute, value in vars(owner).items():
                if inspect.isfunction(value) and _is_users(value, ""):
                    yield f"{owner.__name__}.{attribute}", value


def _is_users(value: Any, home: str) -> bool:
    """`home` is the module of the part, whose package is the user's even if it is installed."""
    name = value.__name__ if inspect.ismodule(value) else str(getattr(value, "__module__", None) or "builtins")
    package, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None) or ""
    is_library = package in (*PACKAGES, *sys.stdlib_module_names) or is_library_file(file)
    return package == home.partition(".")[0] or not (is_library or package.startswith("namedtuple_"))


def describe_code(value: Any, home: str, modules: set[str]) -> Any:
    """A class or function of the user's with all of theirs that it refers to, as JSON. Adds Octavo's to `modules`.

    It reads live objects, so it holds in a notebook, and the rest of the file, such as `get_config`, does not count.
    """
    seen: dict[int, Any] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, str | bytes | int | float | complex | np.generic | np.dtype | range | slice | None):
            return repr(value)
        if isinstance(value, np.ndarray | jax.Array):
            return repr(np.asarray(value).tolist())
        if isinstance(value, set | frozenset):
            return sorted(repr(describe(item)) for item in value)
        if isinstance(value, tuple):
            return [describe(item) for item in value]
        if id(value) in seen:
            return _name(value)
        seen[id(value)] = value
        return [_name(value), describe(_contents(value, home, modules))]

    return describe(value)


def _contents(value: Any, home: str, modules: set[str]) -> tuple[Any, ...]:
    """What decides how `value` behaves, apart from the code of libraries."""
    if isinstance(value, list | dict):
        return tuple(value.items() if isinstance(value, dict) else value)
    if isinstance(value, types.CodeType):
        steps = ((op, op.opcode in dis.hasconst) for op in dis.get_instructions(value))
        return tuple((op.opname, value.co_consts[op.arg or 0] if is_const else op.argval) for op, is_const in steps)
    if isinstance(value, type | types.FunctionType) and is_octavos(value):
        modules.add(value.__module__)
    if isinstance(value, type):
        return _members(value) if _is_users(value, home) else ()
    if isinstance(value, types.FunctionType):
        return _references(value, home)
    if inspect.ismodule(value):
        return ()
    if _is_users(type(value), home) or dataclasses.is_dataclass(value):
        return type(value), getattr(value, "__dict__", None)
    return tuple(getattr(value, name, None) for name in _WRAPPED)


def _members(cls: type) -> tuple[Any, ...]:
    # A part's settings are in the run's config, so their defaults are no code.
    skipped = {*getattr(cls, "__dataclass_fields__", ()), "__init__"} if issubclass(cls, Settings) else set()
    names = [name for name in sorted(vars(cls)) if not name.startswith("__") or name in _SPECIAL_METHODS]
    return cls.__bases__, *((name, vars(cls)[name]) for name in names if name not in skipped)


def _references(function: types.FunctionType, home: str) -> tuple[Any, ...]:
    cells = (cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType())
    given = function.__defaults__, function.__kwdefaults__, *cells
    # `functools.wraps` gives a wrapper the module of what it wraps, so its globals say whose it is.
    if not _is_users(types.SimpleNamespace(__module__=function.__globals__.get("__name__")), home):
        if hasattr(function, "__wrapped__"):
            return (function.__wrapped__,)
        return given if "<locals>" in function.__qualname__ else ()  # Such as an initialiser and its scale.

    names = sorted(_names(function.__code__))
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    for name in _imports(function.__code__):
        with contextlib.suppress(ImportError):
            found.append(importlib.import_module(name))
    for module in found:  # It grows, for a.b.c.
        if inspect.ismodule(module) and (_is_users(module, home) or module.__name__.startswith(PACKAGES)):
            members = (vars(module)[name] for name in names if name in vars(module))
            found += [member for member in members if not any(member is other for other in found)]
    return function.__code__, given, tuple(found)


def _name(value: Any) -> str:
    name = value.__name__ if inspect.ismodule(value) or (callable(value) and hasattr(value, "__name__")) else None
    return str(name or type(value).__name__)


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _imports(code: types.CodeType) -> list[str]:
    return [op.argval for op in dis.get_instructions(code) if op.opname == "IMPORT_NAME" and op.argval]
