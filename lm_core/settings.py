"""The base of every config: a frozen dataclass that checks itself and round-trips through JSON."""

import dataclasses
import inspect
import itertools
import math
import numbers
import os
import types
import typing
from collections.abc import Iterator
from typing import Any, Literal, Self

from lm_core.errors import UserError, require, suggest

PACKAGES = ("lm_core", "mlp_lm", "moe_lm")
OWN = "own:"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A subclass is a frozen, keyword-only dataclass. Put checks beyond the fields' types in `validate`."""

    def __new__(cls, **values: Any) -> Self:
        known = _field_types(cls)
        for owner in cls.__mro__[: cls.__mro__.index(Settings)]:
            _require_declared(owner, known)
        for name in values.keys() - known.keys():
            raise UserError(f"{cls.__name__} has no setting {name!r}. {suggest(name, known)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, hint in _field_types(type(self)).items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, _convert(value, hint))
            except TypeError:
                expected = hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")
                raise UserError(f"{type(self).__name__}.{name} must be {expected}, not {value!r}.") from None
        self.validate()

    def validate(self) -> None:
        """Raises `UserError` if the fields do not make sense together."""

    def require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            require(value is None or value > 0, f"{name} must be positive, not {value}.")

    def require_nonnegative(self, *names: str) -> None:
        for name in names:
            require(getattr(self, name) >= 0, f"{name} must be 0 or more, not {getattr(self, name)}.")

    def to_json(self) -> dict[str, Any]:
        fields = {name: _to_json(getattr(self, name)) for name in _field_types(type(self))}
        return {"type": _stored_name(type(self)), **fields}

    def unchecked(self, **values: Any) -> Self:
        """A copy whose new `values` may be traced arrays."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **values)
        return copy

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Looks the stored type up among the classes already defined: it never imports one."""
        values = dict(stored)
        name = values.pop("type", _stored_name(cls))
        classes = {_stored_name(known): known for known in _family(cls)}
        require(
            name in classes,
            f"This run uses {name.removeprefix(OWN)!r}, which is not part of Octavo. "
            "Pass the file that defines it as --config=FILE.",
        )
        return classes[name](**values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Part(Settings):
    """Settings with methods for users to override."""

    def __post_init__(self) -> None:
        own = [cls for cls in type(self).__mro__ if _stored_name(cls).startswith(OWN) and issubclass(cls, Part)]
        stock = next(cls for cls in type(self).__mro__ if issubclass(cls, Part) and cls not in own)
        methods = {name for cls in own for name, value in vars(cls).items() if inspect.isfunction(value)}
        methods = {name for name in methods if name == "__call__" or not name.startswith("__")}
        known = [name for name, _ in inspect.getmembers(stock, inspect.isfunction) if not hasattr(Part, name)]
        if methods and not methods & {*known, "validate"}:
            name = min(methods)
            raise UserError(
                f"{type(self).__name__}.{name} overrides nothing, so the stock {stock.__name__} would run. "
                + suggest(name, known)
            )
        super().__post_init__()


def flatten_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """`to_json`'s values by the dotted names of their flags, such as "model.overrides.0.top_k"."""
    flat: dict[str, Any] = {}
    for name, value in stored.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = dict(enumerate(value))
        inner = flatten_settings(value) if isinstance(value, dict) else None
        flat |= {str(name): value} if inner is None else {f"{name}.{key}": item for key, item in inner.items()}
    return flat


def _require_declared(cls: type, fields: dict[str, Any]) -> None:
    """Python would silently ignore a default that lacks its annotation, or its class's decorator."""
    annotated, is_decorated = inspect.get_annotations(cls).keys(), "__dataclass_fields__" in vars(cls)
    for name in sorted((vars(cls).keys() & fields.keys() | annotated) - (annotated if is_decorated else set())):
        raise UserError(
            f"{cls.__name__}.{name} needs @dataclass(frozen=True, kw_only=True) above its class, "
            f"and a type: `{name}: float = ...`."
        )


def _stored_name(cls: type) -> str:
    """A user's class is marked, so that a built-in one of the same name never stands in for it."""
    return cls.__name__ if cls.__module__.partition(".")[0] in PACKAGES else OWN + cls.__name__


def _field_types(cls: type[Settings]) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def _family(cls: type[Any]) -> Iterator[type[Any]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)


def _to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_to_json(item) for item in value]
    is_storable = isinstance(value, Settings | str | int | float | None)
    require(is_storable, f"A run cannot store the setting {value!r}. Use numbers, strings, tuples and parts.")
    return value.to_json() if isinstance(value, Settings) else value


def _convert(value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, from what a person or JSON would write; `TypeError` if it is something else."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        for option in options:
            try:
                return _convert(value, option)
            except TypeError:
                continue
    elif origin is Literal:
        if value in options:
            return value
    elif origin is tuple:
        if isinstance(value, list | tuple | range) and (... in options or len(value) == len(options)):
            return tuple(map(_convert, value, itertools.repeat(options[0]) if ... in options else options))
    elif hint in (int, float):
        if isinstance(value, numbers.Real) and math.isfinite(value) and hint(value) == value:
            return hint(value)
    elif hint is str:
        return os.fspath(value)
    elif isinstance(value, origin or hint):
        return value
    elif isinstance(value, dict) and issubclass(hint, Settings):
        return hint.from_json(value)
    raise TypeError
