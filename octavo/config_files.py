"""Config files: Python files with a `get_config()`, found by path or by a bundled name."""

import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from lm_core.config import Config
from lm_core.errors import UserError, require, suggest
from lm_core.settings import Settings
from lm_core.storage.paths import PathLike
from octavo.mistakes import summary, users_line

S = TypeVar("S", bound=Settings)
T = TypeVar("T")

_PACKAGE = Path(__file__).parent
# A wheel has the configs inside the package; a checkout has them beside it.
BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
MODULE_PREFIX = "octavo_config_"


def bundled_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("[!_]*.py"))}


def load_config(name: PathLike, overrides: Mapping[str, Any] | None = None) -> Config:
    """The config in a file, or a bundled one, with `overrides` such as `{"model.top_k": 1}`."""
    return override(read_from_file(name, "get_config", Config), overrides or {})


def read_from_file(name: PathLike, function: str, kind: type[T]) -> T:
    """Runs a config file, or a bundled one, and returns what its `function` does."""
    path, bundled = Path(name), bundled_configs()
    if not path.is_file():
        require(str(name) in bundled, f"No config file or bundled config {str(name)!r}. {suggest(path.stem, bundled)}")
        path = bundled[str(name)]
    spec = importlib.util.spec_from_file_location(MODULE_PREFIX + path.stem, path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a config: that is a .py file with a {function}().")
    if path not in bundled.values() and str(path.resolve().parent) not in sys.path:
        sys.path.append(str(path.resolve().parent))  # For the files beside it. Last, so that they hide no library.
    # Registered, so that the help of a dataclass defined there can find its docstrings.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        value = getattr(module, function)() if hasattr(module, function) else None
    except UserError as error:
        raise UserError("\n".join(filter(None, [f"{path}: {error}", users_line(error)]))) from error
    except Exception as error:
        hint = ". Configs are frozen: use dataclasses.replace." * isinstance(error, dataclasses.FrozenInstanceError)
        raise UserError(f"{users_line(error) or f'{path}:'}\n{summary(error)}{hint}") from error
    if not isinstance(value, kind):
        raise UserError(f"{path} needs a {function}() that returns an octavo.{kind.__name__}.")
    return value


def override(settings: S, overrides: Mapping[str, Any]) -> S:
    """A copy with new values for dotted names. It is validated once, with all of them in place."""
    return dataclasses.replace(settings, **_changed(type(settings).__name__, _members(settings), overrides))


def setting_at(settings: object, dotted: str) -> Any:
    """None if there is no such setting."""
    return functools.reduce(lambda group, name: _members(group).get(name), dotted.split("."), settings)


def _members(group: object) -> dict[str, Any]:
    """A dataclass's fields, or a tuple's parts by number."""
    if isinstance(group, tuple):
        return {str(index): item for index, item in enumerate(group) if isinstance(item, Settings)}
    return (
        {field.name: getattr(group, field.name) for field in dataclasses.fields(group)}
        if dataclasses.is_dataclass(group)
        else {}
    )


def _changed(owner: str, members: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    nested: dict[str, dict[str, Any]] = {}
    for dotted, value in overrides.items():
        name, _, rest = dotted.partition(".")
        require(name in members, f"{owner} has no setting {name!r}. {suggest(name, members)}")
        if rest:
            nested.setdefault(name, {})[rest] = value
        else:
            changes[name] = value
    for name, inner in nested.items():
        group = changes.get(name, members[name])
        require(
            isinstance(group, Settings) or _members(group),
            f"{name} is a single setting, and has no {next(iter(inner))!r}.",
        )
        if isinstance(group, Settings):
            changes[name] = override(group, inner)
        else:
            changes[name] = tuple((_members(group) | _changed(name, _members(group), inner)).values())
    return changes
