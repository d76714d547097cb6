"""A flag that is accepted does something."""

import json

import pytest

from octavo.commands import COMMANDS


def test_an_export_records_the_context_length_that_it_is_given(moe_run, command, tmp_path):
    source = moe_run.run.folder
    for length in (8, 64):  # From a run with a longer window, and then from that export.
        out = tmp_path / str(length)
        assert command("export", f"--model={source}", f"--out={out}", f"--seq_len={length}")[0] == 0
        assert json.loads((out / "config.json").read_text())["max_position_embeddings"] == length
        source = out


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--near=a", "--dims", "0", "1"], "--out=plot.png"),
        (["--json", "--max_labels=3"], "--out=plot.png"),
        (["--count=3"], "--near=a"),
    ],
)
def test_embeddings_refuses_a_flag_that_would_do_nothing(mlp_run, command, tmp_path, monkeypatch, flags, remedy):
    monkeypatch.chdir(tmp_path)
    arguments = ["embeddings", f"--model={mlp_run.run.folder}", *flags]
    status, _, errors = command(*arguments)
    assert (status, remedy.partition("=")[0] in errors) == (2, True)
    assert command(*arguments, remedy)[0] == 0


def test_eval_scores_every_split_that_is_named_with_or_without_an_expert_cache(moe_run, command):
    arguments = ["eval", f"--model={moe_run.run.folder}", "--step=30", "--split=validation", "--split=test", "--json"]
    whole, cached = (json.loads(command(*arguments, *more)[1]) for more in ([], ["--expert_cache=2"]))
    assert list(whole) == ["validation", "test"]
    assert cached["test"]["loss"] == pytest.approx(whole["test"]["loss"], rel=1e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        ["sample", "--seq_len=8"],
        ["embeddings", "--seq_len=8"],
        ["embeddings", "--expert_cache=2"],
        ["routing", "--expert_cache=2"],
        ["export", "--out=unused", "--expert_cache=2"],
        ["eval", "--skip_unknown"],
        ["eval", "--field=text"],
        ["eval", "--seq_len=0"],
    ],
)
def test_a_flag_that_a_command_cannot_use_is_refused_before_loading(command, arguments):
    status, _, errors = command(*arguments, "--model=./nowhere")
    assert status == 2
    assert arguments[-1][2:].partition("=")[0] in errors


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"lm_eval", "train", "sweep", "check"}))
def test_every_flag_has_a_type_that_can_be_parsed(command, name):
    """tyro lists any other as "fixed". Those that take a config have such settings: its parts."""
    status, output, _ = command(name, "--help")
    assert (status, "--json" in output, "{fixed}" in output) == (0, True, False)
