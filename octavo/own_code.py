"""Describing a user's own classes and functions, so that they can be fingerprinted."""

import dis
import functools
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from lm_core.settings import PACKAGES, Settings

_LIBRARIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))


def is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def is_octavos(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in PACKAGES


def patches(modules: Iterable[str]) -> Iterator[tuple[str, types.FunctionType]]:
    """The user's functions that stand in for Octavo's."""
    for module in filter(None, map(sys.modules.get, modules)):
        classes = [c for c in vars(module).values() if isinstance(c, type) and c.__module__ == module.__name__]
        owners: list[Any] = [module, *classes]
        for owner in owners:
            for name, value in vars(owner).items():
                if inspect.isfunction(value) and _is_users(value, ""):
                    yield f"{owner.__name__}.{name}", value


def _is_users(value: Any, home: str) -> bool:
    """`home` is the module of the part, whose package is the user's even if it is installed."""
    name = value.__name__ if inspect.ismodule(value) else str(getattr(value, "__module__", None) or "builtins")
    package, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None) or ""
    is_library = package in (*PACKAGES, *sys.stdlib_module_names) or is_library_file(file)
    return package == home.partition(".")[0] or not (is_library or package.startswith("namedtuple_"))


def describe_code(value: Any, home: str, modules: set[str], seen: set[int]) -> Any:
    """A class or function of the user's with all of theirs that it refers to, as JSON. Adds Octavo's to `modules`.

    It reads live objects, so it holds in a notebook, and the rest of the file, such as `get_config`, does not count.
    """
    describe = functools.partial(describe_code, home=home, modules=modules, seen=seen)
    if isinstance(value, str | bytes | int | float | complex | np.generic | None):
        return repr(value)
    if isinstance(value, np.ndarray | jax.Array):
        return np.asarray(value).tolist()
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, dict):
        return [describe(item) for item in value.items()]
    if isinstance(value, functools.partial):
        return describe((value.func, value.args, value.keywords))
    if isinstance(value, property | functools.cached_property):
        return describe(value.fget if isinstance(value, property) else value.func)
    if isinstance(value, types.CodeType):
        return [[op.opname, describe(op.argval)] for op in dis.get_instructions(value)]
    if inspect.ismodule(value):
        return value.__name__

    value = (
        inspect.unwrap(value) if callable(value) and not isinstance(value, type) else getattr(value, "__func__", value)
    )
    is_definition = isinstance(value, type | types.FunctionType)
    if is_definition and is_octavos(value):
        modules.add(value.__module__)
    if id(value) in seen or not _is_users(value if is_definition else type(value), home):
        return str(getattr(value, "__name__", type(value).__name__))
    seen.add(id(value))
    if isinstance(value, type):
        # A part's settings are in the run's config, so their defaults are no code.
        skipped = {*getattr(value, "__dataclass_fields__", ()), "__init__"} if issubclass(value, Settings) else set()
        members = {
            name: member
            for name, member in sorted(vars(value).items())
            if name not in skipped and (not name.startswith("__") or name in ("__call__", "__init__"))
        }
        return describe((value.__bases__, members))
    if not is_definition:
        return describe(
            (
                type(value),
                getattr(value, "__dict__", None),
            )
        )
    names = sorted(_names(value.__code__))
    used = {name: value.__globals__[name] for name in names if name in value.__globals__}
    helpers = [
        m for m in used.values() if inspect.ismodule(m) and (_is_users(m, home) or m.__name__.startswith(PACKAGES))
    ]
    attributes = [vars(module)[name] for module in helpers for name in names if name in vars(module)]
    closure = [cell.cell_contents for cell in value.__closure__ or ()]
    return describe((value.__code__, value.__defaults__, value.__kwdefaults__, used, attributes, closure))


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))
