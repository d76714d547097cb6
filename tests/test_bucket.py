"""Run folders in gs://, against an emulator."""

import json
import time
from unittest import mock

import pytest
from etils import epath
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import octavo
from lm_core.runs import checksums, lock
from lm_core.runs.checkpoints import SAVED, find_step, saved_steps
from lm_core.runs.folder import read_metrics, read_record
from lm_core.storage.files import as_folder, filesystem, write_whole
from octavo.training import checked_plan
from tests.gcs import BUCKET, with_bucket
from tests.helpers import StopAt, assert_identical, mlp_config, snapshot
from tests.test_checksums import largest_file, zeroed
from tests.test_training import curves


def train_with_a_break(names_file, copy):
    folder, config = as_folder(f"{BUCKET}/runs/a"), mlp_config(names_file, {"checkpoint_every": 5})
    octavo.train(config, folder, observer=StopAt(15))
    assert [record["step"] for record in read_metrics(folder)] == [5, 10, 15]
    (folder / "checkpoints/15/receipt.json").unlink()  # As if the machine had gone in the middle of that save.
    octavo.train(config, folder)
    assert saved_steps(folder) == [25, 30]
    filesystem(folder).get(str(folder), str(copy), recursive=True)

    damage_and_deletion_are_found(config, copy)
    write_whole(as_folder(f"{BUCKET}/notes/todo.txt"), "keep me")
    with pytest.raises(octavo.UserError, match="not a run"):
        octavo.train(config, f"{BUCKET}/notes")
    with pytest.raises(octavo.UserError, match="bucket exists"):
        octavo.train(config, "gs://no-such-bucket/run")
    claims_expire_and_only_one_holds(as_folder(f"{BUCKET}/runs/b"))
    return octavo.evaluate(f"{BUCKET}/runs/a", "test")["test"].loss


def damage_and_deletion_are_found(config, copy):
    """In a copy that has been to a disk and back."""
    folder = as_folder(f"{BUCKET}/runs/c")
    for path, content in snapshot(copy).items():
        if content is not False:
            write_whole(folder / str(path), content)
    with mock.patch.object(checksums, "_read_checksum", side_effect=AssertionError("The bucket lists them.")):
        assert find_step(folder, "latest", whole_state=True) == 30
        weights = largest_file(copy, 30)
        write_whole(folder / str(weights.relative_to(copy)), zeroed(weights.read_bytes()))
        assert find_step(folder, "latest") == 25
    for step in (25, 30):
        (folder / f"checkpoints/{step}/variables/commit_success.txt").unlink()
    octavo.load(folder, step=25)

    (folder / "checkpoints").rmtree()
    with pytest.raises(octavo.UserError, match="erase its logs"):
        octavo.train(config, folder)
    (folder / SAVED).unlink()  # As if it had been killed before its first save.
    assert checked_plan(config, folder).resumed_at == 0
    write_whole(folder / "config.json", json.dumps(read_record(folder) | {"format_version": 1}))
    with pytest.raises(octavo.UserError, match="erase its logs"):
        octavo.train(config, folder)
    assert len(read_metrics(folder)) == 6


def claims_expire_and_only_one_holds(folder):
    lock.LEASE_SECONDS = 3.0
    with lock.lock(folder), pytest.raises(lock.RunIsLive), lock.lock(folder):
        pass
    assert not folder.exists()

    write_whole(folder / lock.LOCK / "dead", "claim")
    started = time.monotonic()
    with lock.lock(folder) as check:
        assert time.monotonic() - started > lock.LEASE_SECONDS / 2
        [claim] = (folder / lock.LOCK).iterdir()
        with pytest.raises(lock.RunIsLive):  # noqa: PT012
            for _ in range(100):
                claim.unlink(missing_ok=True)  # As another trainer would, had this one been frozen for too long.
                time.sleep(0.1)
                check()


def test_a_run_in_a_bucket_equals_one_on_a_disk(mlp_run, names_file, tmp_path):
    copy = epath.Path(tmp_path / "copy")
    loss = with_bucket(train_with_a_break, names_file, copy)
    assert loss == octavo.evaluate(mlp_run, "test")["test"].loss
    assert_identical(octavo.load(copy).variables, mlp_run.variables)
    assert curves(copy) == curves(mlp_run.run.folder)
    assert [event.step for event in EventAccumulator(str(copy)).Reload().Scalars("train/loss")] == [*range(5, 31, 5)]
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["25", "30"]
    assert (copy / "projector/vectors.tsv").exists()
