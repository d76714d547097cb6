"""Tiny configs, and ways to run them."""

import dataclasses
import functools
import multiprocessing
import os
import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import numpy as np

from lm_core.data.batches import Batch
from lm_core.model import Inputs
from lm_core.training.observer import Observer
from octavo import Config, DataConfig, MLPConfig, OptimizerConfig, TransformerConfig
from octavo.config_files import override

ROOT = Path(__file__).parent.parent

TINY = TransformerConfig(
    dim=16, num_layers=2, num_heads=4, num_kv_heads=2, expert_dim=24, vocab_size=27, init_std=0.3, dtype="float32"
)


def tiny(**changes):
    return dataclasses.replace(TINY, **changes)


def made_up_words(count, seed=0):
    rng = random.Random(seed)
    return [
        "".join(rng.choice("bdklmnrst") + rng.choice("aeiou") for _ in range(rng.randint(1, 4))) for _ in range(count)
    ]


def mlp_config(path, overrides=None):
    config = Config(
        model=MLPConfig(context=3, embed_dim=4, hidden_dim=16, dropout=0.1, dtype="float32"),
        data=DataConfig(
            path=path, format="list", tokenizer="char", seq_len=1, validation_fraction=0.1, test_fraction=0.1
        ),
        optimizer=OptimizerConfig(learning_rate=0.03),
        steps=30,
        batch_size=64,
        log_every=5,
        eval_every=10,
        sample_every=None,
    )
    return override(config, overrides or {})


def moe_config(path, overrides=None):
    config = Config(
        model=tiny(vocab_size=None, init_std=0.02, num_layers=1, dropout=0.1),
        data=DataConfig(path=path, tokenizer="char", seq_len=16),
        optimizer=OptimizerConfig(learning_rate=0.02),
        steps=30,
        batch_size=8,
        log_every=5,
        eval_every=10,
        sample_every=None,
    )
    return override(config, overrides or {})


@functools.cache
def init(model):
    return jax.jit(lambda: nn.unbox(model.init(jax.random.key(0))))()


@functools.partial(jax.jit, static_argnums=0)
def forward(model, variables, inputs):
    return model.apply(variables, inputs)


@functools.partial(jax.jit, static_argnums=0)
def logits(model, variables, inputs):
    output = forward(model, variables, inputs)
    return output.head(output.features)


def random_batch(rows, length, vocab_size=27, seed=0):
    tokens = jax.numpy.asarray(np.random.default_rng(seed).integers(1, vocab_size, (rows, length + 1), np.int32))
    return Batch(Inputs.of(tokens[:, :-1]), tokens[:, 1:])


def assert_close(actual, expected, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), actual, expected)


def assert_identical(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


class StopAt(Observer):
    """Stops a run at the first chunk that reaches `step`. Make it a multiple of `log_every` to stop exactly there."""

    def __init__(self, step):
        self.stop_at, self.step = step, 0

    def on_progress(self, step, metrics):
        self.step = step

    def should_stop(self):
        return self.step >= self.stop_at


def on_devices(count, function, *arguments):
    """Calls a module-level function in a new process that has `count` simulated devices."""
    with (
        mock.patch.dict(os.environ, JAX_NUM_CPU_DEVICES=str(count)),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(function, *arguments).result()


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT, **options)


def snapshot(folder):
    """Every file's content and every folder's name."""
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
