import os
import sys
import tempfile

import jaxtyping

# Set before JAX is imported, and inherited by every process that a test starts.
os.environ["JAX_PLATFORMS"] = "cpu"
# Tiny models spend their time compiling, so compile quickly and only once.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="octavo-tests-", ignore_cleanup_errors=True)
    os.environ["OCTAVO_CACHE"] = _cache.name
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{_cache.name}/compiled"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
# Google's clients must never ask a cloud metadata server who we are.
os.environ.update(NO_GCE_CHECK="true", GOOGLE_AUTH_TOKEN_FOR_TESTING="x", GCSFS_NO_TELEMETRY="1")

CHECK_SHAPES_IN = [
    *("lm_core.loss", "lm_core.backend.precision", "lm_core.backend.cross_entropy"),
    *("moe_lm.attention", "moe_lm.experts.layer", "moe_lm.block", "moe_lm.layers", "moe_lm.model"),
    *(f"moe_lm.kernels.{name}" for name in ("attention", "cache", "flash", "cpu", "gpu", "tpu", "tiles", "few")),
    *("moe_lm.kernels.dispatch", "moe_lm.kernels.exchange"),
]
jaxtyping.install_import_hook(CHECK_SHAPES_IN, "beartype.beartype")

import jax  # noqa: E402
import pytest  # noqa: E402

import octavo  # noqa: E402
from octavo.commands import main  # noqa: E402
from tests import helpers  # noqa: E402


def pytest_unconfigure():
    if "PYTEST_XDIST_WORKER" not in os.environ:
        _cache.cleanup()


@pytest.fixture(scope="session")
def names_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "names.txt"
    path.write_text("\n".join(helpers.made_up_words(300)) + "\n")
    return path


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(" ".join(helpers.made_up_words(600)))
    return path


@pytest.fixture(scope="session")
def mlp_run(names_file, tmp_path_factory):
    """A finished MLP run. Tests share it, so copy its folder before changing it."""
    return octavo.train(helpers.mlp_config(names_file), tmp_path_factory.mktemp("mlp"))


@pytest.fixture(scope="session")
def moe_run(text_file, tmp_path_factory):
    """A finished transformer run. Tests share it, so copy its folder before changing it."""
    return octavo.train(helpers.moe_config(text_file), tmp_path_factory.mktemp("moe"))


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `octavo ARGUMENTS` in this process, and returns its exit status, output and errors."""

    jax.devices()  # Once JAX has started, a command leaves this process's devices as they are.

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["octavo", *map(str, arguments)])
        try:
            main()
        except SystemExit as exit_:
            return exit_.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run
