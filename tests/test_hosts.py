"""Two real processes on loopback, and how a cluster is recognised."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import socket

import jax
import pytest

import octavo
from lm_core.backend import hosts
from lm_core.mesh import fetch, load_rows
from lm_core.placement import MeshConfig, abstract_variables
from lm_core.runs.checkpoints import find_step, restore_state, saved_steps
from lm_core.runs.folder import read_metrics
from lm_core.storage.files import as_folder
from lm_core.training import chunks, writer
from lm_core.training.state import abstract_state
from lm_core.training.step import compute_gradients
from octavo.training import checked_plan as plan
from tests.helpers import TINY, StopAt, assert_close, assert_identical, init, mlp_config, moe_config, random_batch
from tests.processes import running, status, train_command, wait_for, write_config
from tests.test_stopping import assert_same_run
from tests.test_training import curves

LONGER = {"steps": 200, "eval_every": 50, "checkpoint_every": 20, "sample_every": 100, "model.dropout": 0.0}


@contextlib.contextmanager
def two_hosts(function, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
    with (
        running(function, *arguments, environment=shared | {"JAX_PROCESS_ID": "0"}) as first,
        running(function, *arguments, environment=shared | {"JAX_PROCESS_ID": "1"}) as second,
    ):
        yield first, second


def raw_gradients(settings, variables, batch):
    """Also returns the rows that this host read."""
    config, mesh, read = octavo.Config(model=TINY, data=octavo.DataConfig(path="unused")), settings.build(TINY), []

    def place(array, like):
        return jax.make_array_from_callback(array.shape, like.sharding, array.__getitem__)

    with jax.set_mesh(mesh):
        rows = load_rows(lambda mine: read.extend(mine) or jax.tree.map(lambda x: x[mine], batch), 8, mesh)
        placed = jax.tree.map(place, variables, abstract_variables(TINY, mesh))
        gradients, _, metrics = jax.jit(compute_gradients, static_argnums=0)(config, placed, rows, jax.random.key(0))
        return fetch((gradients, metrics)), read


def work_together(folder, variables, batch, config, names_file):
    hosts.join_hosts()
    me = jax.process_index()
    results = [raw_gradients(MeshConfig(**{axis: 2}), variables, batch) for axis in ("expert", "fsdp")]
    (folder / f"gradients{me}").write_bytes(pickle.dumps(results))

    # Whatever goes wrong on one host is refused on both, and they stay in step.
    with pytest.raises(octavo.UserError, match="different settings"):
        octavo.train(mlp_config(names_file, {"seed": me}), folder / "refused")
    (folder / f"home{me}").mkdir()
    os.chdir(folder / f"home{me}")
    if me == 0:
        (folder / "home0/names.txt").write_bytes(names_file.read_bytes())
    with pytest.raises(octavo.UserError, match=r"names\.txt" if me else r"Host 1 stopped.*names\.txt"):
        octavo.train(mlp_config("names.txt"), folder / "refused")
    writer.PROPAGATION_SECONDS = 0
    with pytest.MonkeyPatch.context() as patch, pytest.raises(octavo.UserError, match="same run folder"):  # noqa: PT012
        patch.setattr(writer, "is_run", lambda _: me == 0)  # As if each host had a disk of its own.
        octavo.train(mlp_config(names_file), folder / "unshared")

    chunks.CHUNK_SECONDS = 10 * me  # Left alone, their chunks would differ.
    octavo.train(config, folder / "unbroken")

    # Each host checks a share of the files, and both must hear of damage in either share.
    files = json.loads((folder / "unbroken/checkpoints/200/receipt.json").read_text())["files"]
    for number, name in enumerate(sorted(filter(lambda name: "variables" in name, files), key=files.get)[-2:]):
        with hosts.together():
            if me == 0:
                path = shutil.copytree(folder / "unbroken", folder / f"damaged{number}") / "checkpoints/200" / name
                path.write_bytes(bytes(files[name]))
        assert find_step(as_folder(folder / f"damaged{number}"), "latest") == 180


@pytest.fixture(scope="module")
def together(tmp_path_factory, text_file, names_file):
    folder, inputs = tmp_path_factory.mktemp("hosts"), jax.device_get((init(TINY), random_batch(8, 8)))
    with two_hosts(work_together, folder, *inputs, moe_config(text_file, LONGER), names_file) as processes:
        assert [status(process) for process in processes] == [0, 0]
    return folder


@pytest.mark.slow
def test_loss_and_raw_gradients_agree_with_one_process(together):
    expected, _ = raw_gradients(MeshConfig(), *jax.device_get((init(TINY), random_batch(8, 8))))
    for host, rows in enumerate(([0, 1, 2, 3], [4, 5, 6, 7])):
        for result, read in pickle.loads((together / f"gradients{host}").read_bytes()):
            assert_close(result, expected)
            assert read == rows


@pytest.mark.slow
def test_killing_one_host_or_stopping_one_gives_the_unbroken_run(together, text_file, tmp_path):
    config, folder = write_config(tmp_path / "config.py", moe_config, text_file, LONGER), as_folder(tmp_path / "run")
    with two_hosts(train_command, config, folder) as (first, second):
        wait_for(lambda: saved_steps(folder), second)
        second.kill()
    killed_at = read_metrics(folder)[-1]["step"]

    with two_hosts(train_command, config, folder) as (first, second):
        wait_for(lambda: (read_metrics(folder) or [{"step": 0}])[-1]["step"] > killed_at, second)
        second.terminate()
        assert [status(first), status(second)] == [128 + signal.SIGTERM] * 2
        assert f"Stopped and saved at step {saved_steps(folder)[-1]} " in first.errors()

    with two_hosts(train_command, config, folder) as (first, second):
        assert [status(first), status(second)] == [0, 0]
        assert ["step 200/200" in process.errors() for process in (first, second)] == [True, False]
    assert_same_run(folder, together / "unbroken")


@pytest.mark.slow
def test_a_run_of_two_hosts_goes_on_with_one(together, text_file, tmp_path):
    config = moe_config(text_file, LONGER | {"init_from": together / "unbroken", "init_step": 180, "init_state": True})
    octavo.train(config, tmp_path)
    for alone, shared in zip(curves(tmp_path), curves(together / "unbroken")[-4:], strict=True):
        assert (alone["step"], alone["train/loss"]) == (shared["step"], pytest.approx(shared["train/loss"], abs=1e-4))


def train_on_devices(count, config, folder, stop):
    jax.config.update("jax_num_cpu_devices", count)
    resumed = plan(config, folder)
    with jax.set_mesh(resumed.mesh):
        (folder.parent / f"first{count}").write_bytes(pickle.dumps(jax.device_get(resumed.first_state())))
    octavo.train(config, folder, observer=StopAt(stop))


def test_saved_on_8_devices_and_resumed_on_2(moe_run, text_file, tmp_path):
    folder, one_device = as_folder(tmp_path / "run"), moe_run.run
    for count, stop in ((8, 5), (2, 10)):
        config = moe_config(text_file, {"mesh.expert": count, "keep_every": 5})
        with running(train_on_devices, count, config, folder, stop) as process:
            assert status(process) == 0
    saved = restore_state(folder, 5, abstract_state(one_device.config, moe_run.mesh))
    assert_identical(pickle.loads((tmp_path / "first2").read_bytes()), saved)
    losses = [[record["train/loss"] for record in curves(run)[:2]] for run in (folder, one_device.folder)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


SLURM = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"}


@pytest.fixture
def find(monkeypatch):
    """What a machine with these variables would join. Nothing is joined."""

    def find_cluster(variables, platforms="cpu"):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            patch.setattr(hosts, "_has_tpu", lambda: "tpu" in platforms)
            return hosts.find_cluster()

    return find_cluster


def test_a_plain_machine_joins_nothing(find):
    assert find({}) is None
    assert find({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8"}) is None, "a batch script without srun"
    assert find(SLURM | {"JAX_NUM_PROCESSES": "1"}) is None
    assert find({"TPU_WORKER_HOSTNAMES": "localhost"}, "tpu") is None
    assert find({"TPU_SKIP_MDS_QUERY": "1"}, "tpu") is None


def test_pods_and_slurm_are_recognised(find):
    assert find({}, "tpu") == {"cluster_detection_method": "gcetpu"}
    assert find({"TPU_WORKER_HOSTNAMES": "a,b"}, "tpu") == {"cluster_detection_method": "gketpu"}
    assert find(SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"})["local_device_ids"] is None
    assert find(SLURM | {"CUDA_VISIBLE_DEVICES": "3"})["local_device_ids"] == [0]
    assert find(SLURM | {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_STEP_NUM_TASKS": "2"})["local_device_ids"] == [0, 1]


@pytest.mark.parametrize("index", [{}, {"JAX_NUM_PROCESSES": "2"}, {"JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "2"}])
def test_half_a_cluster_is_refused(find, index):
    with pytest.raises(octavo.UserError, match="JAX_PROCESS_ID"):
        find({"JAX_COORDINATOR_ADDRESS": "127.0.0.1:1", **index})
