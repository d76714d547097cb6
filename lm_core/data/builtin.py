"""Two corpora that every installation already has, so that a first run needs no network."""

import importlib
import sysconfig
import tokenize
from pathlib import Path


def python_modules() -> list[str]:
    """The top-level modules of the Python standard library: about 4 MB."""
    modules = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with tokenize.open(path) as file:
            modules.append(file.read())
    return modules


def first_names() -> list[str]:
    """The English first names in Faker: about 6,800."""
    provider = importlib.import_module("faker.providers.person.en").Provider
    return sorted({name.lower() for name in provider.first_names})


BUILTIN = {"builtin:python": python_modules, "builtin:names": first_names}
