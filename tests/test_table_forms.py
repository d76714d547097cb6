"""Tables as pandas writes them, and with stray quotes, through the command line."""

import json

import pytest

from tests.helpers import made_up_words

TEXTS = [" ".join(made_up_words(6, seed)) for seed in range(200)]
FORMS = {
    "columns": {"text": dict(enumerate(TEXTS)), "label": dict.fromkeys(range(200), 1)},
    "index": {number: {"text": text} for number, text in enumerate(TEXTS)},
    "empty cell": [{"text": text} for text in [*TEXTS, float("nan")]],
}


def fingerprint(command, path, *flags):
    status, output, errors = command("prepare", "--tokenizer=byte", "--json", f"--input={path}", *flags)
    assert status == 0, errors
    return json.loads(output)["fingerprint"]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_pandas_json_gives_the_corpus_of_its_records(form, command, tmp_path):
    (tmp_path / "clean.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    (tmp_path / "frame.json").write_text(json.dumps(form))
    assert fingerprint(command, tmp_path / "frame.json") == fingerprint(command, tmp_path / "clean.jsonl")


def test_stray_quotes_that_swallow_rows_are_refused_with_a_remedy_that_works(command, tmp_path):
    texts = [*TEXTS[:9], f'"{TEXTS[9]}', *TEXTS[10:40], f'{TEXTS[40]} 12"', *TEXTS[41:]]
    (tmp_path / "a.csv").write_text("id,text\n" + "".join(f"{number},{text}\n" for number, text in enumerate(texts)))
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    status, _, errors = command("prepare", "--tokenizer=byte", f"--input={tmp_path}/a.csv")
    assert (status, "line 11" in errors, "--quoting=none" in errors) == (2, True, True)
    assert fingerprint(command, tmp_path / "a.csv", "--quoting=none") == fingerprint(command, tmp_path / "a.jsonl")
