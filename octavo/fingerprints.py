"""Fingerprints of the code that defines a model and its step. Comments, docstrings and layout do not count.

`python -m octavo.fingerprints` records today's source as Octavo's stock code.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import mlp_lm  # noqa: F401  Imported before the source is read.
import moe_lm  # noqa: F401
from lm_core.backend.caches import forget_traces
from lm_core.config import Config
from lm_core.runs.code import Code, digest
from lm_core.settings import OWN, PACKAGES, Settings
from lm_core.storage.cache import recall, remember
from octavo.own_code import describe_code, is_octavos, patches

ROOT, STOCK = Path(__file__).parents[1], Path(__file__).with_name("stock.json")
_THIS_FILE = Path(__file__).read_bytes()
PLUMBING = ("lm_core.data.", "lm_core.storage.", "lm_core.errors", "lm_core.settings", "lm_core.backend.hosts")
"""No number depends on these, apart from the corpus, which has a fingerprint of its own."""
ALWAYS = (
    *("lm_core.training.step", "lm_core.training.state", "lm_core.training.chunks"),
    *("lm_core.inference.scoring", "lm_core.data.batches", "lm_core.data.order"),
)


def _path(module: str) -> Path:
    stem = ROOT / module.replace(".", "/")
    return stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")


def _read(module: str) -> tuple[object, bytes]:
    return getattr(sys.modules.get(module), "__spec__", None), _path(module).read_bytes()


for _name in ALWAYS:
    importlib.import_module(_name)
# What runs is what was imported, whatever has been saved over it since: a sweep outlasts many edits.
_sources = {name: _read(name) for name in list(sys.modules) if name.partition(".")[0] in PACKAGES}
_latest: dict[Any, str] = {}
"""The digest that each class, file and replaced function last had in this process."""


def code_of_run(config: Config) -> Code:
    return code_of(config.model, config.optimizer, *config.losses)


def code_of(*parts: Settings) -> Code:
    """Of the training step, these parts, and the parts inside them.

    If any of that has changed in this process, as in a notebook, what was traced from the old code is forgotten.
    """
    classes, modules = {type(settings) for settings in _all_settings(parts)}, set[str]()
    own = {part: digest(describe_code(part, part.__module__, modules)) for part in classes if not is_octavos(part)}
    modules |= {part.__module__ for part in classes if is_octavos(part)}
    files = _digest_files([*ALWAYS, *(name for name in modules if not name.startswith(PLUMBING))])
    patched = {
        module: {name: digest(describe_code(new, new.__module__, set())) for name, new in patches(module)}
        for module in files
    }
    now = own | {module: digest([files[module], patched[module]]) for module in files}
    if any(_latest.get(key, value) != value for key, value in now.items()):
        forget_traces()
    _latest.update(now)

    digests = {_path(module).relative_to(ROOT).as_posix(): value for module, value in files.items()}
    digests |= {OWN + name: value for replaced in patched.values() for name, value in replaced.items()}
    return Code(digests | {OWN + part.__name__: value for part, value in own.items()}, git_commit())


def is_stock(code: Code) -> bool:
    return not edits(code)


def edits(code: Code) -> list[str]:
    stock = json.loads(STOCK.read_bytes())
    return [name.removeprefix(OWN) for name, value in code.digests.items() if stock.get(name) != value]


@functools.cache
def git_commit() -> str | None:
    """Of Octavo's own checkout. The working folder, or a repository around site-packages, is somebody else's."""
    with contextlib.suppress(OSError):
        if (ROOT / ".git").exists():
            git = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(git, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None
    return None


def _all_settings(value: Any) -> Iterator[Settings]:
    if isinstance(value, Settings):
        yield value
        value = tuple(vars(value).values())
    for item in value if isinstance(value, tuple) else ():
        yield from _all_settings(item)


def _digest_files(modules: Iterable[str]) -> dict[str, str]:
    """Of these modules, and of all that they import."""
    digests, left = {}, list(modules)
    while left:
        if (module := left.pop()) not in digests:
            spec = getattr(sys.modules.get(module), "__spec__", None)
            if module not in _sources or _sources[module][0] is not spec:  # It was imported late, or reloaded.
                _sources[module] = _read(module)
            digests[module], imported = _parse_once(
                _sources[module][1], _path(module).parent.relative_to(ROOT).as_posix().replace("/", ".")
            )
            left += [name for name in imported if not name.startswith(PLUMBING)]
    return digests


@functools.cache
def _parse_once(source: bytes, package: str) -> tuple[str, list[str]]:
    """Parsing all the files would add a fifth of a second to every command."""
    key = [hashlib.sha256(_THIS_FILE + source).hexdigest(), package]
    if (parsed := recall("sources", key)) is None:
        remember("sources", key, parsed := _parse(source, package))
    return parsed[0], parsed[1]


def _parse(source: bytes, package: str) -> tuple[str, list[str]]:
    """A digest of the syntax tree, the same in every version of Python, and Octavo's modules among its imports."""
    imported: list[str] = []

    def plain(node: Any) -> Any:
        if isinstance(node, list):
            return [plain(item) for item in node if not _is_docstring(item)]
        if not isinstance(node, ast.AST):
            return repr(node)
        if isinstance(node, ast.Import):
            imported.extend(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{parent}.{alias.name}" for alias in node.names if parent.startswith(PACKAGES))
            imported.extend(name if _path(name).exists() else parent for name in names)
        fields = ((name, getattr(node, name, None)) for name in node._fields)
        return [type(node).__name__, *([name, plain(value)] for name, value in fields if value not in (None, []))]

    tree = digest(plain(ast.parse(source)))
    return tree, [name for name in imported if name.partition(".")[0] in PACKAGES]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


if __name__ == "__main__":
    models = [name for name in sys.modules if name.startswith(("moe_lm.", "mlp_lm."))]
    stock = {
        _path(module).relative_to(ROOT).as_posix(): value for module, value in _digest_files([*models, *ALWAYS]).items()
    }
    STOCK.write_text(json.dumps(stock, indent=2, sort_keys=True) + "\n")
