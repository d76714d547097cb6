"""Whatever a user gets wrong is a short message with exit status 2."""

import pytest

PART = """\
from dataclasses import dataclass
from moe_lm.routers import TopK
from tests.helpers import moe_config

@dataclass(frozen=True, kw_only=True)
class Mistaken(TopK):
    def route(self, layer, x, inputs, mode):
        {line}

def get_config():
    return moe_config({path!r}, {{"model.router": Mistaken()}})
"""


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        ("import octavo\ndef get_config(:\n", 2, "SyntaxError"),
        ("def get_config():\nreturn 1\n", 2, "IndentationError"),
        ("\n\nimport no_such_package\n", 3, "ModuleNotFoundError"),
        ("def get_config():\n    return confg\n", 2, "NameError"),
        ("import json\ndef get_config():\n    json.loads('{')\n", 3, "JSONDecodeError"),
        ("import octavo\ndef get_config():\n    return octavo.Config()\n", 3, "'model' and 'data'"),
        ("import octavo\ndef get_config():\n    octavo.load_config('moe').steps = 3\n", 3, "dataclasses.replace"),
        ("import octavo\ndef get_config():\n    octavo.MLPConfig(contxt=3)\n", 3, "Did you mean 'context'"),
        ("def get_config(size):\n    pass\n", None, "missing 1 required"),
        ("x = '\0'\n", None, "null bytes"),
    ],
)
@pytest.mark.parametrize(
    "arguments",
    [
        ["train"],
        ["train", "--dry_run"],
        ["check"],
        ["sweep", "--grid=seed=0,1"],
        ["eval", "--model=run"],
        ["sample", "--model=run"],
        ["export", "--model=run", "--out=out"],
        ["routing", "--model=run"],
    ],
    ids=" ".join,
)
def test_a_broken_config_file_shows_its_own_line(command, tmp_path, monkeypatch, arguments, source, line, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(source)
    status, output, errors = command(*arguments, "--config=mine.py")
    assert (status, output) == (2, "")
    assert message in errors
    assert (f"mine.py, line {line}:\n    {source.splitlines()[line - 1].strip()}\n" if line else "mine.py") in errors
    assert len(errors.splitlines()) <= 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("return x @ x.T", "mine.py, line 8:\n    return x @ x.T\n"),
        ("return 1 if x.sum() > 0 else 2", "mine.py, line 8:"),
        ("return layer.no_such_field", "AttributeError"),
        ("return None", "Mistaken"),
    ],
)
def test_a_broken_part_shows_its_own_line(command, text_file, tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PART.format(line=line, path=str(text_file)))
    status, _, errors = command("train", "--config=mine.py")
    assert status == 2
    assert message in errors
    assert len(errors.splitlines()) < 12
    assert not (tmp_path / "runs").exists()


def test_the_traceback_can_be_asked_for(command, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("1 / 0")
    monkeypatch.setenv("OCTAVO_TRACEBACK", "1")
    with pytest.raises(ValueError, match="ZeroDivisionError") as raised:
        command("train", f"--config={tmp_path}/mine.py")
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
