import csv
import json
import shutil

import pytest

import octavo
from lm_core.storage.files import as_folder
from moe_lm import Override
from octavo.comparison.plot import plot
from octavo.comparison.rows import compare
from octavo.config_files import override
from octavo.sweeps.outcome import Outcome
from tests.helpers import snapshot
from tests.test_tasks import write_items


@pytest.fixture
def plant(moe_run, tmp_path):
    """Writes a run's record and metrics: 1,280 tokens in 1 s, then 2,560 in 4 s, unless it stops at step 10."""

    def write(name, loss, changes=None, *, step=30, outcome=None, like=moe_run, **record):
        folder = tmp_path / "runs" / name
        folder.mkdir(parents=True)
        config = override(like.run.config, {"log_every": 10, **(changes or {})})
        record = json.loads((like.run.folder / "config.json").read_text()) | {"config": config.to_json()} | record
        record["parameters"] = {"active": config.model.active_parameters, "total": config.model.total_parameters}
        (folder / "config.json").write_text(json.dumps(record))
        lines = [
            {"step": 10, "validation/loss": 9, "tokens_per_second": 1280},
            {"step": 30, "validation/loss": loss, "validation/bits_per_byte": 9 - loss, "tokens_per_second": 640},
        ]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines if x["step"] <= step))
        if outcome:
            outcome.write(as_folder(folder))

    return write


def test_seeds_are_pooled_and_other_runs_only_counted(plant, command, tmp_path):
    for seed, loss in enumerate([1, 2, 6]):
        plant(f"sweep/sparse{seed}", loss, {"seed": seed}, outcome=Outcome("finished", 30, {"test/loss": loss + 1}))
    plant("sweep/again", 2, {"seed": 1, "data.path": "/moved.txt"})
    plant("sweep/diverged", 0, {"seed": 3}, outcome=Outcome("diverged", 30))
    plant("sweep/stopped", 0, {"seed": 4}, step=10)
    plant("dense", 2.5, {"model.num_experts": 1}, outcome=Outcome("finished", 10, {"test/loss": 7}))
    plant("pruned", 0, {"model.num_experts": 4}, step=10, outcome=Outcome("pruned", 10))
    before = snapshot(tmp_path)
    dense, sparse, pruned = compare([tmp_path / "runs", tmp_path / "runs/dense"])
    assert [row.settings for row in (dense, sparse, pruned)] == [{"model.num_experts": n} for n in (1, 8, 4)]
    assert (sparse.seeds, *map(sparse.count, ["diverged", "unfinished", "repeat"])) == ([0, 1, 2], 1, 1, 1)
    assert sparse.metrics["validation/loss"] == pytest.approx((3, 7**0.5))
    assert sparse.metrics["test/loss"] == pytest.approx((4, 7**0.5))
    assert (dense.metrics["seconds"], len(dense.runs), pruned.metrics) == ((5, None), 1, {})
    assert "test/loss" not in dense.metrics  # That score was of step 10, before the run was given more.
    expert, router = 3 * 16 * 24, 8 * 16
    assert sparse.active_parameters - dense.active_parameters == expert + router
    assert sparse.total_parameters - sparse.active_parameters == 6 * expert

    assert json.loads(command("compare", tmp_path / "runs", "--json")[1]) == [
        r.to_json() for r in (dense, sparse, pruned)
    ]
    output = command("compare", tmp_path / "runs")[1]
    assert all(word in output for word in ("3.0000", "2.6458", "diverged", "unfinished", "pruned"))
    assert snapshot(tmp_path) == before


def test_kinds_of_model_and_changed_data_are_told_apart(plant, tmp_path):
    plant("a", 1)
    plant("b", 2, corpus_fingerprint="0123456789")
    plant("c", 3, {"model": octavo.MLPConfig(vocab_size=16, dtype="float32")})
    rows = compare(tmp_path / "runs")
    assert [row.settings["model"] for row in rows] == ["TransformerConfig", "TransformerConfig", "MLPConfig"]
    assert rows[1].settings["data.content"] == "01234567"
    assert not {"model.dim", "model.context"} & {name for row in rows for name in row.settings}


def test_the_plot_has_dense_beside_sparse_against_size_or_time(plant, tmp_path):
    for experts in (1, 8):
        for dim in (32, 16):
            for seed in (0, 1):
                changes = {"model.num_experts": experts, "model.dim": dim, "seed": seed}
                plant(f"{experts}-{dim}-{seed}", 64 / dim - experts / 8 + seed, changes)
    rows = compare(tmp_path / "runs")
    lines = {line.get_label(): line.get_xydata().T.tolist() for line in plot(rows).axes[0].lines}
    dense = sorted(row.active_parameters for row in rows if row.settings["model.num_experts"] == 1)
    assert (lines["dense"], lines["sparse"][1]) == ([dense, [4.375, 2.375]], [3.5, 1.5])
    assert [line.get_label() for line in plot(rows, x="seconds").axes[0].lines] == ["dense", "sparse"]
    assert plot(rows, x="model.dim").axes[0].lines[0].get_xdata().tolist() == [16, 32]
    with pytest.raises(octavo.UserError, match="Did you mean 'validation/loss'"):
        plot(rows, y="val/loss")


def test_users_text_stays_text_in_the_csv_and_the_plot(plant, command, tmp_path):
    paths = ["=1+1", r"$\nonsense{$,x"]
    for index, path in enumerate(paths):
        outcome = Outcome("finished", 30, {r"@$\bad$/accuracy": 0.5})
        plant(str(index), index - 1, {"data.path": path}, corpus_fingerprint=path, outcome=outcome)
    status, _, errors = command("compare", tmp_path / "runs", f"--out={tmp_path}/out", r"--y=@$\bad$/accuracy")
    assert status == 0
    assert "may not be comparable" in errors
    rows = list(csv.DictReader((tmp_path / "out/comparison.csv").read_text().splitlines()))
    assert [(row["data.path"], row["validation/loss"]) for row in rows] == [("'=1+1", "-1.0"), (paths[1], "0.0")]
    assert r"'@$\bad$/accuracy" in rows[0]
    assert (tmp_path / "out/comparison.png").read_bytes().startswith(b"\x89PNG")
    assert len(json.loads((tmp_path / "out/comparison.json").read_text())) == 2


def test_a_plain_run_is_scored_on_request_and_left_as_it_is(mlp_run, command, tmp_path):
    run = shutil.copytree(mlp_run.run.folder, tmp_path / "a [run]")
    task = write_items(tmp_path / "pairs.jsonl", [{"sentence_good": "bada", "sentence_bad": "kkkk"}])
    before = snapshot(run)
    (row,) = json.loads(command("compare", run, "--test", f"--task={task}", "--json")[1])
    assert row["metrics"]["test/loss"]["mean"] == pytest.approx(octavo.evaluate(mlp_run, "test")["test"].loss)
    assert row["metrics"]["pairs/accuracy"] == {"mean": 1, "std": None}
    assert snapshot(run) == before
    assert command("compare", tmp_path / "nowhere")[0] == 2


def test_different_tokenizers_are_ranked_by_bits_per_byte(plant, command, tmp_path):
    plant("a", 1, {"data.path": "nullable.txt"})
    plant("b", 2, {"data.tokenizer": "bpe"}, tokenizer_fingerprint="other", corpus_fingerprint="other")
    rows = compare(tmp_path / "runs")
    assert [row.settings["data.tokenizer"] for row in rows] == ["bpe", "char"]
    assert plot(rows).axes[0].get_ylabel() == "validation bits per byte"
    output = command("compare", tmp_path / "runs")[1]
    assert ("bits_per_byte" in output, "validation/loss" in output, "nullable.txt" in output) == (True, False, True)


def test_a_setting_that_changes_no_result_splits_rows_only_if_it_was_swept(plant, tmp_path):
    plant("a", 1)
    plant("b", 2, {"seed": 1, "model.remat": True})
    assert [row.seeds for row in compare(tmp_path / "runs")] == [[0, 1]]
    plant("c", 2, {"model.remat": True})
    assert [row.seeds for row in compare(tmp_path / "runs")] == [[0], [0, 1]]


def test_bad_outputs_are_refused_before_scoring_and_users_files_are_kept(plant, command, tmp_path):
    plant("a", 1)  # It has no checkpoint, so scoring would end in another message.
    mine = tmp_path / "comparison.csv"
    mine.write_text("mine")
    mistakes = {f"--out={tmp_path}": "not an earlier", f"--out={mine}/x": "--out", "--metric=test/los": "'test/loss'"}
    mistakes |= {"--y=test/los": "'test/loss'", "--skip_unknown": "--task"}
    for flag, message in mistakes.items():
        status, _, errors = command("compare", tmp_path / "runs", "--test", f"--out={tmp_path}/new", flag)
        assert (status, message in errors) == (2, True), errors
    assert mine.read_text() == "mine"
    for out in ([], [f"--out={tmp_path}/one.csv"]):
        status, _, errors = command("compare", tmp_path / "runs", "--x=seconds", *out)
        assert (status, "axes of the plot" in errors) == (2, True), errors
    for out in ("one.csv", "all") * 2:
        assert command("compare", tmp_path / "runs", f"--out={tmp_path / out}")[0] == 0
    assert (tmp_path / "one.csv").read_bytes() == (tmp_path / "all/comparison.csv").read_bytes()


def test_an_override_that_only_one_row_has_is_a_column(plant, tmp_path):
    plant("plain", 1)
    plant("dense_first", 2, {"model.overrides": [Override(layers=(0,), num_experts=1)]})
    plain, changed = compare(tmp_path / "runs")
    assert changed.settings == {"model.overrides.0.layers": [0], "model.overrides.0.num_experts": 1}
    assert plain.settings == {"model.overrides": []}
