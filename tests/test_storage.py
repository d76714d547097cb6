"""Writing whole or not at all, and going on without a cache."""

import errno
import os
import subprocess

import pytest

from lm_core.backend import hardware
from lm_core.storage import atomic
from octavo import UserError, prepare
from tests.corpora import SENTENCES, corpus_at, json_lines, write
from tests.gcs import in_namespace
from tests.helpers import run_python, snapshot


def test_a_folder_is_filled_in_place_with_its_marker_last_or_not_at_all(tmp_path, monkeypatch):
    def fill(fails):
        with atomic.filling(tmp_path / "out", last="b") as partial:
            for name in "abc":
                write(partial / name, name)
            if fails:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fill(fails=True)
    assert not snapshot(tmp_path)
    moved, replace = [], type(tmp_path).replace
    monkeypatch.setattr(type(tmp_path), "replace", lambda path, to: moved.append(replace(path, to).name))
    fill(fails=False)
    assert (sorted(os.listdir(tmp_path / "out")), moved[-1]) == (["a", "b", "c"], "b")


@pytest.mark.parametrize("damage", ["", "1e", "null", "0.0", b"\xff\0"])
def test_a_damaged_peak_is_measured_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("OCTAVO_CACHE", str(tmp_path))
    speeds = iter([1e9, 2e9])
    monkeypatch.setattr(hardware, "_time_matmul", lambda dtype: next(speeds))
    monkeypatch.setattr(hardware, "_measured_peak", hardware._measured_peak.__wrapped__)
    assert hardware.peak_flops("float32") == 1e9
    write(*(tmp_path / "peaks").iterdir(), damage)
    assert hardware.peak_flops("float32") == hardware.peak_flops("float32") == 2e9


def test_preparing_needs_no_cache(tmp_path, monkeypatch):
    source = write(tmp_path / "a.jsonl", json_lines(SENTENCES))
    expected = corpus_at(source).fingerprint
    monkeypatch.setenv("OCTAVO_CACHE", str(source / "cache"))  # Not even root can make a folder inside a file.
    assert corpus_at(source).fingerprint == prepare(source, tmp_path / "out", tokenizer="char").fingerprint == expected


def test_no_room_anywhere_is_a_short_error(tmp_path, monkeypatch):
    def fail(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(atomic, "flush", fail)
    source = write(tmp_path / "a.jsonl", json_lines(SENTENCES[3:]))
    for out, remedy in ((None, "OCTAVO_CACHE"), (tmp_path / "out", "another --out")):
        with pytest.raises(UserError, match=f"No space left.*{remedy}"):
            prepare(source, out, tokenizer="char")


def train_with_a_cache_on(options, folder):
    (folder / "cache").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder / "cache"], check=True)
    os.environ["OCTAVO_CACHE"] = str(folder / "cache")
    del os.environ["JAX_COMPILATION_CACHE_DIR"]
    flags = "--config=mlp", "--config.steps=2", "--config.sample_every=None", f"--workdir={folder}/run"
    finished = run_python("-m", "octavo", "train", *flags)
    return finished.returncode, finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize("options", ["ro", "size=8k"])
def test_a_run_goes_on_with_a_cache_that_is_read_only_or_full(tmp_path, options):
    status, errors = in_namespace(train_with_a_cache_on, options, tmp_path)
    assert (status, errors.count("Cannot write to the cache"), "Warning" in errors) == (0, 1, False), errors
