"""Which files of a folder are read, for which split, and what is said about the others."""

import json

import pytest

from lm_core.data.naming import kind_of, own_splits
from octavo import UserError
from octavo.commands.routing import name_domains
from tests.corpora import SENTENCES, corpus_at, documents, json_lines, listen, prose, write

OWN = {"train": SENTENCES[:150], "validation": SENTENCES[150:170], "test": SENTENCES[170:]}


def all_text(corpus):
    return "".join(text for texts in documents(corpus).values() for text in texts)


@pytest.fixture
def dataset(tmp_path):
    for split, texts in OWN.items():
        write(tmp_path / "raw" / f"{split}.jsonl", json_lines(texts))
    return tmp_path / "raw"


def test_a_datasets_own_files_are_its_splits_and_the_command_says_so(dataset, tmp_path, command):
    for given in ([dataset], [dataset / "*.jsonl"], sorted(dataset.iterdir())):
        assert documents(corpus_at(tuple(given))) == OWN
    status, _, errors = command("prepare", "--input", dataset, "--tokenizer=char", f"--out={tmp_path}/out")
    assert status == 0
    assert all(f"Read for the {split} split: {split}.jsonl" in errors for split in OWN)


def test_own_splits_give_way_to_settings(dataset, tmp_path, monkeypatch):
    said = listen(monkeypatch)
    other = write(tmp_path / "other.jsonl", json_lines(["other"]))
    assert documents(corpus_at(dataset, validation_path=other)) == OWN | {"validation": ["other"]}
    assert any("Left out (replaced by data.validation_path)" in line and "validation.jsonl" in line for line in said)
    assert set(documents(corpus_at(dataset, pool_splits=True))["train"]) & set(OWN["test"])
    assert documents(corpus_at(dataset, split="makemore")) == OWN


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("data/train-00000-of-00002.parquet", "data/validation-00000-of-00001.parquet", "data/test-0-of-1.parquet"),
        ("en/train/0000.parquet de/partial-train/0.parquet", "en/validation/0000.parquet", "de/test/0000.parquet"),
        ("split=train/part-0.parquet", "split=val/part-0.parquet", "split=test/part-0.parquet"),
        ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz", ""),
        ("train/00.jsonl.zst train/01.jsonl.zst", "val.jsonl.zst", "test.jsonl.zst"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
        ("ptb.train", "ptb.valid", "ptb.test"),
        ("TinyStoriesV2-GPT4-train.txt TinyStories-train.txt", "TinyStories-valid.txt", ""),
        ("train_sft-0.parquet extra.parquet", "", "test_sft-0.parquet"),
        ("train.jsonl", "validation_matched.jsonl validation_mismatched.jsonl", "test_hard.jsonl"),
        ("Training Set.CSV", "devset.csv", "TestData.csv hold-out.csv"),
        ("train-v1.1.json", "dev-v1.1.json", "eval.json"),
        ("train/pos/1.txt train/test.txt", "", "test/neg/2.txt test/train/3.txt"),
        ("news-train/space/49960 about.txt", "", "news-test/cars/53068"),
        ("corpus.jsonl", "", "test.jsonl"),
        ("en/data.jsonl de/data.jsonl", "en/dev.jsonl", "de/test/0.parquet"),
        ("corpus.jsonl", "corpus_dev.jsonl", ""),
        ("train/a.py train/test_b.py", "valid/c.py", ""),
        ("train.txt run.py", "valid.txt", ""),
        ("training_data_train.jsonl README.md", "training_data_val.jsonl", "training_data_test.jsonl"),
        ("train_val/train.jsonl", "train_val/val.jsonl", "test/0.jsonl"),
        ("train/a.py README.md", "", "test/b.py"),
        ("py/train/a.py java/train/a.java", "", "py/test/b.py java/test/b.java"),
        ("eng.train", "eng.testa", "eng.testb"),
        ("train.en", "newsdev2014.en", "newstest2014.en"),
        ("train/a.txt", "dev/a.txt", "devtest/a.txt"),
        ("trn.jsonl", "development.jsonl validate.jsonl", "tst.jsonl tests.jsonl"),
        ("train.md", "valid.md", "test.md"),
        ("train/a.html", "", "test/b.html"),
        # No splits:
        ("a.py b.py requirements.txt requirements-dev.txt Dockerfile Dockerfile.dev pins.txt pins-dev.txt", "", ""),
        ("index.md training.md evaluation.md dev-setup.md", "", ""),
        ("training.md evaluation.md", "", ""),
        ("model.py test_model.py train.py eval.py test.py test/test_a.py test/data.txt README.md", "", ""),
        ("the_great_train_robbery.txt the_acid_test.txt emma.txt", "", ""),
        ("contest.txt latest.txt trainee.txt valley.txt prévalence.txt", "", ""),
        ("dev/setup.md test.md notes/dev/a.txt index.md", "", ""),
        ("wikipedia_valid.txt wikipedia_test.txt moby.txt", "", ""),
        ("test-0.jsonl test-1.jsonl", "", ""),
        ("results.csv test_results_old.csv", "", ""),
    ],
)
def test_splits_are_known_however_they_are_named_and_nested(train, validation, test):
    expected = {"train": train, "validation": validation, "test": test}
    expected = {f"/home/dev/test/{name}": split for split, names in expected.items() for name in _names(names)}
    found = own_splits({path: (kind_of(path), 1000) for path in expected})
    assert {path: found.get(path, "train") for path in expected} == expected


def _names(names):
    return [names] if names.startswith("Training ") else names.split()


def test_a_stray_table_among_texts_is_refused_with_both_readings(tmp_path, command):
    write(tmp_path / "notes.md", prose(9000))
    write(tmp_path / "code.py", prose(7000, seed=1))
    rows = write(tmp_path / "todo.csv", "id,text\n" + "".join(f"1,{text}\n" for text in SENTENCES[:60]))
    status, _, errors = command("prepare", f"--input={tmp_path}")
    assert status == 2
    assert "include=text reads code.py, notes.md (16,000 bytes)" in errors
    assert f"include=records reads todo.csv ({rows.stat().st_size:,} bytes)" in errors
    records = len("".join(SENTENCES[:60]))
    for include, size in {"text": 16_000, "records": records, "all": 16_000 + records}.items():
        _, output, errors = command(
            "prepare", f"--input={tmp_path}", "--tokenizer=char", f"--include={include}", "--json"
        )
        assert sum(split["bytes"] for split in json.loads(output)["splits"].values()) == size
        assert ("Left out" in errors) == (include != "all")


@pytest.mark.parametrize(
    ("data", "strays"),
    [
        ("a.jsonl", {"requirements.txt": "NUMPY", "download.sh": "CURL", "load.py": "IMPORT", "README.md": "ABOUT"}),
        ("a.jsonl", {"dataset_infos.json": '{"A": 1}', "stats.json": '{"ROWS": 1}', "files.csv": "NAME\nA"}),
        ("a.jsonl", {"vocab.txt": "WORD", "labels.json": '["A"]', "classes.json": '["A"]', "stop.txt": "THE"}),
        ("a.txt", {"download.sh": "CURL", "requirements.txt": "NUMPY", "model.pt": b"PK\0"}),
        ("a.txt", {"__pycache__/a.cpython-311.pyc": b"\xa7\r\0", "logo.svg": "<SVG/>", "model.bin": b"\xff\0A"}),
        ("a.txt", {"package.json": '{"NAME": "A"}', ".hidden": "HIDDEN", "paper.pdf": "%PDF"}),
        ("train.txt", {"valid.txt": prose(200, seed=1), "README": "ABOUT", "get.sh": "CURL", "split.py": "IMPORT"}),
    ],
)
def test_what_is_no_data_is_left_out_and_listed_at_every_start(tmp_path, monkeypatch, data, strays):
    for name, content in {data: json_lines(SENTENCES) if "json" in data else prose(9000), **strays}.items():
        write(tmp_path / name, content)
    for _ in range(2):
        said = listen(monkeypatch)
        assert all_text(corpus_at(tmp_path)).islower()
        left_out = " ".join(line for line in said if line.startswith("Left out"))
        assert [name for name in strays if name.partition("/")[0] not in left_out] in ([], ["valid.txt"])


def folder_of(path, files):
    for name, content in files.items():
        write(path / name, content)
    return path


def test_a_tiny_file_with_a_splits_name_is_refused_with_settings_that_work(tmp_path):
    folder_of(tmp_path, {"a.txt": prose(9000), "dev.txt": "todo: mend"})
    with pytest.raises(UserError, match=r"dev\.txt.*tiny.*data\.pool_splits.*data\.validation_path"):
        corpus_at(tmp_path)
    assert documents(corpus_at(tmp_path, pool_splits=True))["validation"][0] in prose(9000)
    assert documents(corpus_at(tmp_path, validation_path=tmp_path / "dev.txt"))["validation"] == ["todo: mend"]


def test_held_out_files_alone_are_not_trained_on_unasked(dataset):
    (dataset / "train.jsonl").unlink()
    write(dataset / "README.md", "About")
    with pytest.raises(UserError, match=r"all held out.*data\.pool_splits"):
        corpus_at(dataset)
    assert corpus_at(dataset, pool_splits=True).documents == 50


def test_a_validation_file_that_equals_the_test_file_is_refused_with_a_setting_that_works(dataset):
    write(dataset / "validation.jsonl", json_lines(OWN["test"]))
    with pytest.raises(UserError, match=r"also in a test file.*data\.test_path"):
        corpus_at(dataset)
    assert documents(corpus_at(dataset / "train.jsonl", test_path=dataset / "test.jsonl"))["test"] == OWN["test"]


def test_splits_that_only_a_datasets_card_declares_are_honoured(tmp_path):
    files = "[{split: train, path: a.jsonl}, {split: validation, path: [b.jsonl]}, {split: test, path: 'c/*'}]"
    folder_of(tmp_path, dict(zip(("a.jsonl", "b.jsonl", "c/0.jsonl"), map(json_lines, OWN.values()), strict=True)))
    write(tmp_path / "README.md", f"---\nconfigs:\n- config_name: default\n  data_files: {files}\n---\nAbout")
    assert documents(corpus_at(tmp_path)) == OWN
    write(tmp_path / "README.md", "---\nconfigs: [data_files: {\n---\n")
    with pytest.raises(UserError, match=r"README\.md.*YAML"):
        corpus_at(tmp_path)


@pytest.mark.parametrize("ending", ["pl", "cs", "pt"])
def test_a_languages_code_is_no_sign_of_a_program(tmp_path, ending):
    texts = {split: [prose(3000, seed)] for seed, split in enumerate(OWN)}
    folder_of(tmp_path, {f"{split}.{ending}": text for split, [text] in texts.items()})
    write(tmp_path / "tokenize.pl", "#!/usr/bin/perl\n")
    assert documents(corpus_at(tmp_path)) == texts


@pytest.mark.parametrize("name", ["a.log", "a.yaml", "a.sh", "a.ipynb", "a.bib"])
def test_a_stray_table_does_not_displace_a_corpus_of_scripts(tmp_path, name):
    with pytest.raises(UserError, match="both text files and records"):
        corpus_at(folder_of(tmp_path, {name: prose(9000), "todo.csv": "id,text\n1,mend\n"}))


def test_a_file_without_the_field_beside_own_splits_is_left_out(tmp_path, monkeypatch):
    said = listen(monkeypatch)
    folder_of(tmp_path, {f"{split}.csv": "\n".join(["text", *texts]) for split, texts in OWN.items()})
    folder_of(tmp_path, {"sample_submission.csv": "id,target\n1,0\n", "test_labels.csv": "id,target\n1,0\n"})
    assert documents(corpus_at(tmp_path)) == OWN
    assert any("no field 'text'): sample_submission.csv, test_labels.csv" in line for line in said)


@pytest.mark.parametrize("format_", ["jsonl", "csv"])
def test_records_in_a_file_named_as_text_are_refused_with_both_readings(tmp_path, format_):
    content = json_lines(SENTENCES) if format_ == "jsonl" else "\n1\t".join(["id\ttext", *SENTENCES])
    with pytest.raises(UserError, match=rf"data\.format={format_}.*data\.force_format"):
        corpus_at(write(tmp_path / "a.txt", content))
    assert corpus_at(tmp_path, format=format_).documents == 200
    assert all_text(corpus_at(tmp_path, force_format=True)) == content


def test_a_git_lfs_pointer_is_refused(tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
    with pytest.raises(UserError, match="git lfs pull"):
        corpus_at(folder_of(tmp_path, {"a.txt": prose(9000), "b.txt": pointer}))


def test_a_separator_takes_escapes_and_must_occur(tmp_path):
    for separator, between in {r"\r\n\r\n": "\r\n\r\n", r"\f": "\f", None: "<|endoftext|>\n"}.items():
        assert corpus_at(write(tmp_path / "a.txt", between.join(SENTENCES)), separator=separator).documents == 200
    with pytest.raises(UserError, match="separator '###' is in none"):
        corpus_at(tmp_path, separator="###")


def test_records_that_all_hash_to_training_still_give_one_to_validate_on(tmp_path):
    unlucky = documents(corpus_at(write(tmp_path / "a.jsonl", json_lines(SENTENCES))))["train"]
    found = documents(corpus_at(write(tmp_path / "a.jsonl", json_lines(unlucky))))
    assert (len(found["train"]), len(found["validation"])) == (len(unlucky) - 1, 1)


def test_whoever_asks_for_such_files_alone_gets_them(tmp_path):
    write(tmp_path / "a.svg", prose(2000))
    write(tmp_path / "b.txt", "OTHER")
    assert all_text(corpus_at(tmp_path / "*.svg")) == prose(2000)


def test_a_readme_beside_an_archive_is_not_taken_for_the_corpus(tmp_path):
    write(tmp_path / "README.md", prose(2000))
    write(tmp_path / "a.jsonl.xz", bytes(3000))
    with pytest.raises(UserError, match=r"a\.jsonl\.xz.*Unpack.*include=all"):
        corpus_at(tmp_path)
    assert all_text(corpus_at(tmp_path, include="all")) == prose(2000)


def test_a_text_file_in_another_encoding_is_refused_and_not_left_out(tmp_path):
    write(tmp_path / "a.txt", prose(2000))
    write(tmp_path / "b.txt", "wide".encode("utf-16"))
    with pytest.raises(UserError, match=r"b\.txt.*--encoding"):
        corpus_at(tmp_path)


def test_what_a_tokenizer_drops_is_said_too(tmp_path, command):
    _, _, errors = command("prepare", "--input", write(tmp_path / "a.txt", prose(4000)), "--tokenizer=word")
    assert "validation: " in errors
    assert "unknown words" in errors


def test_end_markers_that_separate_nothing_are_counted_with_a_remedy(tmp_path, monkeypatch):
    said = listen(monkeypatch)
    corpus_at(write(tmp_path / "a.txt", "<|endoftext|>".join(SENTENCES)))
    assert any(line.startswith("199 <|endoftext|> markers") and "data.separator" in line for line in said)
    assert corpus_at(tmp_path / "a.txt", separator="<|endoftext|>").documents == 200


def test_blank_records_are_counted(tmp_path, monkeypatch):
    said = listen(monkeypatch)
    corpus_at(write(tmp_path / "a.jsonl", json_lines([None, *SENTENCES, " "])))
    assert "Left out 2 records whose text is blank or null." in said


@pytest.mark.parametrize("count", [3, 12, 200])
def test_stories_in_one_text_file_are_split_as_whole_documents(tmp_path, count):
    stories = SENTENCES[:count]
    corpus = corpus_at(write(tmp_path / "a.txt", "".join(f"{story}\n<|endoftext|>\n" for story in stories)))
    assert sorted(text for texts in documents(corpus).values() for text in texts) == sorted(stories)
    assert corpus.tokens == sum(len(story) + 1 for story in stories)


def test_a_domains_name_may_hold_anything_and_a_path_may_hold_an_equals_sign(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "lang=en/a.txt", "text")
    write(tmp_path / "code.txt", "code")
    entries = ["C/C++=code.txt", "lang=en/a.txt", "b.jsonl,field=body", "x, y=c.csv,field=q", "https://host/d.txt?v=1"]
    assert name_domains(entries) == {
        "C/C++": "code.txt",
        "a": "lang=en/a.txt",
        "b": "b.jsonl,field=body",
        "x, y": "c.csv,field=q",
        "d": "https://host/d.txt?v=1",
    }
