"""A checkpoint is whole, or is known not to be."""

import json
import random
import shutil
from pathlib import Path

import pytest

import octavo
from lm_core.runs import checksums
from lm_core.runs.checkpoints import find_step
from lm_core.storage.files import as_folder
from tests.helpers import ROOT, StopAt, assert_identical, mlp_config, snapshot


def largest_file(run, step, item="variables"):
    files = filter(Path.is_file, Path(run, f"checkpoints/{step}/{item}/ocdbt.process_0").rglob("*"))
    return max(files, key=lambda path: path.stat().st_size)


def zeroed(content):
    third = len(content) // 3
    return content[:third] + bytes(third) + content[2 * third :]


def damage(run, step, item="variables"):
    path = largest_file(run, step, item)
    path.write_bytes(zeroed(path.read_bytes()))


def crc32c(content):
    """RFC 3720, bit by bit."""
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


@pytest.fixture
def finished(mlp_run, tmp_path):
    return as_folder(shutil.copytree(mlp_run.run.folder, tmp_path / "run"))


@pytest.mark.parametrize("hosts", [1, 3])
def test_the_hosts_together_record_the_crc32c_of_every_file(tmp_path, monkeypatch, hosts):
    rng = random.Random(0)
    contents = {f"variables/{size}": rng.randbytes(size) for size in (0, 1, 2**16, 2**16 + 1, 2**17 + 5)}
    (tmp_path / "variables").mkdir()
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(checksums, "WINDOW", 2**16)
    monkeypatch.setattr("jax.process_count", lambda: hosts)

    def on_host(host, function, *arguments):
        monkeypatch.setattr("jax.process_index", lambda: host)
        return function(as_folder(tmp_path), *arguments)

    for host in {1: [0], 3: [1, 0]}[hosts]:  # The third is late.
        receipt = on_host(host, checksums.record_files)
    assert receipt["checksums"] == {name: crc32c(content) for name, content in contents.items()}
    for name in list(contents)[1:]:
        (tmp_path / name).write_bytes(bytes(len(contents[name])))
        found = [on_host(host, checksums.find_damage, receipt, "") for host in range(hosts)]
        assert list(filter(None, found)) == [f"{name} fails its checksum"]
        (tmp_path / name).write_bytes(contents[name])


def test_one_flipped_bit_in_any_file_is_found(finished):
    rng, folder = random.Random(0), Path(finished, "checkpoints/30")
    for path in filter(Path.is_file, folder.glob("*/**/*")):
        if path.name != "commit_success.txt":
            whole, flipped = path.read_bytes(), bytearray(path.read_bytes())
            assert find_step(finished, "latest", whole_state=True) == 30
            flipped[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
            path.unlink()
            path.write_bytes(flipped)
            assert find_step(finished, "latest", whole_state=True) == 20, path
            path.write_bytes(whole)


def test_zeroed_weights_are_never_scored_or_inherited(command, mlp_run, finished, names_file, tmp_path):
    damage(finished, 30)
    status, output, errors = command("eval", f"--model={finished}", "--split=test", "--json")
    assert status == 0
    assert "step 30" in errors
    assert "fails its checksum" in errors
    earlier = octavo.load(mlp_run.run.folder, step=20)
    assert json.loads(output)["test"]["loss"] == octavo.evaluate(earlier, "test")["test"].loss
    assert command("sample", f"--model={finished}", "--step=30")[0] == 2
    for state in (False, True):
        child = {"init_from": finished, "init_step": 30, "init_state": state, "steps": 40}
        with pytest.raises(octavo.UserError, match="fails its checksum"):
            octavo.train(mlp_config(names_file, child), tmp_path / "child")


def test_the_expert_cache_reads_no_damaged_weights(moe_run, tmp_path):
    damage(shutil.copytree(moe_run.run.folder, tmp_path / "run"), 30)
    with pytest.raises(octavo.UserError, match="fails its checksum"):
        octavo.load(tmp_path / "run", step=30, expert_cache=2)


@pytest.mark.parametrize("item", ["variables", "optimizer"])
def test_a_resume_passes_over_zeroed_bytes(mlp_run, names_file, tmp_path, item):
    octavo.train(mlp_config(names_file), tmp_path, observer=StopAt(20))
    damage(tmp_path, 20, item)
    assert_identical(octavo.train(mlp_config(names_file), tmp_path).variables, mlp_run.variables)


@pytest.mark.parametrize("steps", [30, 60])
@pytest.mark.parametrize("receipt", [None, b'{"is_k', b"[]"])
def test_a_damaged_step_that_is_kept_for_good_is_never_replaced(finished, names_file, steps, receipt):
    (finished / "checkpoints/30/receipt.json").write_bytes(receipt) if receipt else damage(finished, 30)
    before = snapshot(finished)
    with pytest.raises(octavo.UserError, match=r"Step 30 .* kept for good"):
        octavo.train(mlp_config(names_file, {"steps": steps}), finished)
    assert snapshot(finished) == before


def test_a_copy_without_orbaxs_marks_is_whole(mlp_run, names_file, tmp_path):
    without = shutil.ignore_patterns("commit_success.txt", ".*")
    copy = shutil.copytree(mlp_run.run.folder, tmp_path / "run", ignore=without)
    assert_identical(octavo.load(copy).variables, mlp_run.variables)
    final = snapshot(copy / "checkpoints/30")
    octavo.train(mlp_config(names_file, {"steps": 60}), copy, observer=StopAt(35))
    assert snapshot(copy / "checkpoints/30") == final
    assert find_step(as_folder(copy), "latest") == 35
    octavo.load(shutil.copytree(ROOT / "tests/stored/run-v1", tmp_path / "old", ignore=without))


def test_format_1_that_cannot_be_read_is_a_short_message(tmp_path):
    path = shutil.copytree(ROOT / "tests/stored/run-v1", tmp_path / "old") / "checkpoints/10/variables/_METADATA"
    path.write_bytes(zeroed(path.read_bytes()))
    with pytest.raises(octavo.UserError, match=r"Cannot read .*checkpoints/10"):
        octavo.load(tmp_path / "old")


def test_a_last_step_without_its_receipt_is_named_and_never_replaced(mlp_run, command, tmp_path):
    run = shutil.copytree(mlp_run.run.folder, tmp_path / "run")
    (run / "checkpoints/30/receipt.json").unlink()
    status, _, errors = command("sample", f"--model={run}", "--max_tokens=2")
    assert (status, "step 30" in errors, "Using the one before" in errors) == (0, True, True)
    with pytest.raises(octavo.UserError, match=r"Step 30 .* is kept for good"):
        octavo.train(mlp_run.run.config, run)
    assert (run / "checkpoints/30/variables").exists()


def test_a_checkpoint_under_another_number_is_damaged(mlp_run, tmp_path):
    run = shutil.copytree(mlp_run.run.folder, tmp_path / "run")
    shutil.copytree(run / "checkpoints/30", run / "checkpoints/40")
    with pytest.raises(octavo.UserError, match="a copy of step 30"):
        octavo.load(run, step=40)
