"""Every shell and Python block of the docs runs as printed and in the order printed, with small configs."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.follow import blocks
from tests.helpers import ROOT
from tests.shrink import shrink_config_files

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if blocks(page)]
PAGES.append(ROOT / "tests/stored/blocks-3256f15.md")
NOT_COPIED = shutil.ignore_patterns(".*", "*.png")
SOURCES = ["benchmarks", "configs", "docs", "examples", "lm_core", "mlp_lm", "moe_lm", "octavo", "studies", "tests"]
FILES = [
    "CHANGELOG.md",
    "LICENSE",
    "Makefile",
    "README.md",
    "eval.py",
    "pyproject.toml",
    "requirements.txt",
    "train.py",
]


def follow(page, clone):
    """Follows the page in a new copy of the repository. Returns the exit status, and all that was printed."""
    for name in SOURCES:
        shutil.copytree(ROOT / name, clone / name, ignore=NOT_COPIED)
    for name in FILES:
        shutil.copy(ROOT / name, clone)
    shrink_config_files(clone)
    (programs := clone / ".venv/bin").mkdir(parents=True)
    (programs / "activate").touch()
    for name, arguments in {"python": "", "python3": "", "octavo": "-m octavo"}.items():
        (programs / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"\n')
        (programs / name).chmod(0o755)

    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": str(clone)}
    environment |= {"JAX_NUMPY_RANK_PROMOTION": "allow", "HF_DATASETS_OFFLINE": "1"}
    for name in ("MAKEFLAGS", "VENV", "ARGS"):  # The page's `make` must not inherit those of `make test`.
        environment.pop(name, None)
    with open(log := clone / ".venv/log", "w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        command = [sys.executable, "-m", "tests.follow", page]
        with subprocess.Popen(command, cwd=clone, env=environment, start_new_session=True, **streams) as reader:
            try:
                reader.wait(timeout=900)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(reader.pid, signal.SIGKILL)  # Whatever the page left running.
    return reader.returncode, log.read_text(errors="replace")


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page_runs_as_printed(page, tmp_path):
    for package in ("lm_eval", "transformers"):
        if any(package in code for *_, code in blocks(page)) and not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    status, output = follow(page, tmp_path)
    shutil.rmtree(tmp_path / "runs", ignore_errors=True)  # An upcycled model's checkpoints take gigabytes.
    assert status == 0, output[-3000:]


@pytest.mark.parametrize(
    ("last", "complaint"),
    [
        ("```text\nfalse\n```", None),
        ("```sh\nfalse | cat\ntrue\n```", "page.md:17 failed"),
        ("```python\nunknown\n```", 'page.md", line 18'),
        ("```python\ndef get_config():\n    return 1 / 0\n```", "ZeroDivisionError"),
        ("```sh\nmake no-such-target\n```", "No rule to make"),
        ("```sh\necho gs://bucket\n```", "another machine"),
    ],
)
def test_blocks_share_their_state_and_a_broken_one_fails_its_page(last, complaint, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```sh\nWORD=made\ncd docs\n```\n"
        "```python\nimport pathlib\n```\n"
        "1. In a list:\n\n   ```bash\n   echo $WORD > file.txt\n   ```\n\n"
        f"```python\nassert pathlib.Path('docs/file.txt').read_text() == 'made\\n'\n```\n{last}\n"
    )
    status, output = follow(page, tmp_path / "clone")
    assert (status != 0) == bool(complaint), output
    assert (complaint or "") in output
