"""Signals, kills and full disks. `python -m tests.test_stopping FOLDER` is the long form: twenty kills."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import octavo
from lm_core.runs import checksums
from lm_core.runs.checkpoints import RECEIPT, saved_steps
from lm_core.runs.folder import read_metrics
from lm_core.storage.files import as_folder, entries
from lm_core.training import reports
from tests.gcs import in_namespace
from tests.helpers import StopAt, assert_identical, made_up_words, mlp_config, moe_config
from tests.processes import running, status, train_command, wait_for, write_config
from tests.test_training import curves


def assert_same_run(folder, unbroken):
    assert_identical(octavo.load(folder).variables, octavo.load(unbroken).variables)
    assert curves(folder) == curves(unbroken)
    shown = [EventAccumulator(str(run)).Reload().Scalars("train/loss") for run in (folder, unbroken)]
    assert [(event.step, event.value) for event in shown[0]] == [(event.step, event.value) for event in shown[1]]
    assert saved_steps(as_folder(folder)) == saved_steps(as_folder(unbroken))


def unfinished_saves(folder):
    return {path.name for path in entries(folder / "checkpoints") if not (path / RECEIPT).exists()}


def survive_kills(config_file, folder, kills, seconds):
    """Kills in turn at a save, in training and in start-up. Returns how many left a checkpoint half made."""
    rng, halves = random.Random(0), 0
    for kill in range(kills):
        saved, left = saved_steps(folder), unfinished_saves(folder)
        with running(train_command, config_file, folder) as process:
            if kill % 3 == 0:
                wait_for(lambda left=left: unfinished_saves(folder) - left, process)
                time.sleep(rng.uniform(0, 0.02))
            elif kill % 3 == 1:
                wait_for(lambda saved=saved: saved_steps(folder) != saved, process)
                time.sleep(rng.uniform(0, seconds))
            else:
                time.sleep(rng.uniform(0, 10 * seconds))
        assert process.exitcode == -signal.SIGKILL
        halves += bool(unfinished_saves(folder) - left)
    return halves


@pytest.mark.slow
def test_kills_at_random_moments_end_in_the_unbroken_run(names_file, tmp_path):
    overrides = {"steps": 1000, "log_every": 7, "eval_every": 60, "checkpoint_every": 20}
    config, folder = mlp_config(names_file, overrides), as_folder(tmp_path / "killed")
    octavo.train(config, tmp_path / "unbroken")
    survive_kills(write_config(tmp_path / "config.py", mlp_config, names_file, overrides), folder, 5, seconds=0.1)
    octavo.train(config, folder)
    assert_same_run(folder, tmp_path / "unbroken")


def train_and_die_saving_step_20(config, folder):
    def die(path):
        if "20" in path.parts:
            os.kill(os.getpid(), signal.SIGKILL)

    checksums.make_durable = die
    octavo.train(config, folder)


@pytest.mark.slow
def test_a_kill_while_step_20_is_saved_resumes_from_10_and_then_saves_20(mlp_run, names_file, tmp_path):
    folder = as_folder(tmp_path)
    with running(train_and_die_saving_step_20, mlp_config(names_file), folder) as process:
        assert status(process) == -signal.SIGKILL
    assert (saved_steps(folder), unfinished_saves(folder)) == ([10], {"20"})
    octavo.train(mlp_config(names_file), folder)
    assert saved_steps(folder) == [20, 30]
    assert_same_run(folder, mlp_run.run.folder)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits_and_frees_the_folder(command, names_file, tmp_path, number):
    config = write_config(tmp_path / "config.py", mlp_config, names_file, {"steps": 10**9, "eval_every": 10**9})
    folder = as_folder(tmp_path / "run")
    with running(train_command, config, folder) as process:
        wait_for(lambda: len(read_metrics(folder)) > 1, process)
        refused, _, errors = command("train", f"--config={config}", f"--workdir={folder}")
        assert (refused, "Another trainer" in errors) == (2, True)
        os.kill(process.pid, number)
        os.kill(process.pid, number)  # As when a launcher passes on what the whole group got.
        assert status(process) == 128 + number
        [step] = saved_steps(folder)
        assert f"Stopped and saved at step {step:,} " in process.errors()
    assert read_metrics(folder)[-1]["step"] == step // 5 * 5


def train_with_an_endless_compilation(config_file, folder):
    def warm_up(*_):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # As deaf as native code.
        (folder / "compiling").touch()
        time.sleep(3600)

    reports.Reports.warm_up = warm_up
    train_command(config_file, folder)


def test_a_signal_does_not_wait_for_a_compilation(names_file, tmp_path):
    config, folder = write_config(tmp_path / "config.py", mlp_config, names_file, {}), tmp_path / "run"
    with running(train_with_an_endless_compilation, config, folder) as process:
        wait_for((folder / "compiling").exists, process)
        process.terminate()
        assert status(process) == 143
        assert "nothing to save" in process.errors()


def train_on_a_disk_that_fills(config, disk):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], check=True)
    folder, page = as_folder(disk / "run"), os.statvfs(disk).f_bsize
    octavo.train(config, folder, observer=StopAt(10))
    for free_pages in (0, 6, 20):  # None for the log, then none for the arrays, then too few.

        class FillsTheDisk(StopAt):
            def on_progress(self, step, metrics, free_pages=free_pages):
                if step == 15:
                    (disk / "filler").write_bytes(bytes((os.statvfs(disk).f_bavail - free_pages) * page))

        with pytest.raises(octavo.UserError, match=r"No space left on device.*same command"):
            octavo.train(config, folder, observer=FillsTheDisk(99))
        assert saved_steps(folder) == [10]
        (disk / "filler").unlink()
    octavo.train(config, folder)
    return curves(folder)


def test_a_full_disk_is_explained_and_loses_no_checkpoint(mlp_run, names_file, tmp_path):
    assert in_namespace(train_on_a_disk_that_fills, mlp_config(names_file), tmp_path) == curves(mlp_run.run.folder)


if __name__ == "__main__":
    scratch = Path(sys.argv[1])
    scratch.mkdir()
    (scratch / "text.txt").write_text(" ".join(made_up_words(5000)))
    changes = {"steps": 3000, "log_every": 7, "eval_every": 300, "checkpoint_every": 40, "sample_every": 600}
    file = write_config(scratch / "config.py", moe_config, scratch / "text.txt", changes)
    for name, count in (("unbroken", 0), ("killed", 20)):
        half_made = survive_kills(file, as_folder(scratch / name), count, seconds=0.3)
        with running(train_command, file, scratch / name) as last:
            assert status(last) == 0
    assert_same_run(scratch / "killed", scratch / "unbroken")
    print(f"{count} kills, {half_made} of them during a save: the same weights and curves, bit for bit.")  # noqa: T201
