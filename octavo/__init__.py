"""Octavo: language models in JAX, from the 2003 MLP to a sparse mixture of experts."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from octavo.api import *  # noqa: F403
else:
    # JAX takes a second to import, and the command line has things to do before it.
    def __getattr__(name: str) -> Any:
        api = importlib.import_module("octavo.api")
        if name not in (*api.__all__, "__all__"):
            raise AttributeError(f"module 'octavo' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return __getattr__("__all__")
