"""A flag that is accepted does something."""

import json

import pytest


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
