import csv
import gzip
import io
import json
import lzma
import os
import random
import re
import shutil
import unicodedata
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from lm_core.data import readers, streams
from lm_core.data.prepare import open_unsplit
from lm_core.data.tokenizer import byte_pair_tokenizer, character_tokenizer
from octavo import DataConfig, UserError
from tests.corpora import SENTENCES, WORDS, corpus_of, json_lines, prose, texts_of, write

BYTES = byte_pair_tokenizer([], 257)
TEXTS = ["plain words", "café, déjà vu 🙂", 'she said "hi"; and left', "two\n\nlines", "  indented\tand tabbed"]


def read(path, content=None, **settings):
    if content is not None:
        write(path, content)
    return texts_of(open_unsplit(DataConfig(path=path, **settings), BYTES), BYTES)


def table(texts, **dialect):
    out = io.StringIO()
    csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, **dialect).writerows([("id", "text"), *enumerate(texts)])
    return out.getvalue()


def parquet(**columns):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), out, row_group_size=2)
    return out.getvalue()


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


@pytest.mark.parametrize("format", ["text", "list"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json_lines(TEXTS)),
        ("A.JSONL", "\ufeff" + json_lines([None, *TEXTS, " "]).replace("\n", " \r\n\r\n").rstrip()),
        ("a.json.gz", gzip.compress(json_lines(TEXTS[:2]).encode()) + gzip.compress(json_lines(TEXTS[2:]).encode())),
        ("a.jsonl.zst", zstd(json_lines(TEXTS[:2])) + zstd(json_lines(TEXTS[2:]))),
        ("a.csv", table(TEXTS)),
        ("a.csv", "\ufeffsep=;\nMy title;\n\n" + table(TEXTS, delimiter=";").replace("\r\n", "  \r\n;\r\n")),
        ("a.tsv", table(TEXTS, delimiter="\t").replace("text", " Text ")),
        ("a.parquet", parquet(id=range(6), text=[None, *TEXTS])),
        ("it's [1] *? é=#%20.jsonl", json_lines(TEXTS)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_the_extension_picks_the_reader_whatever_the_config_says_of_txt_files(tmp_path, name, content, format):
    expected = [text.strip() for text in TEXTS] if format == "list" else TEXTS
    assert read(tmp_path / name, content, format=format) == expected


@pytest.mark.parametrize("kind", [pyarrow.large_string(), pyarrow.dictionary(pyarrow.int32(), pyarrow.string())])
def test_parquet_is_read_as_other_programs_write_it(tmp_path, kind):
    columns = {"text_id": range(5), "te": [b"\xff"] * 5, "text": pyarrow.array(TEXTS).cast(kind)}
    assert read(tmp_path / "part-0.snappy.parquet", parquet(**columns)) == TEXTS


def test_a_format_can_be_given_and_forced(tmp_path):
    assert read(tmp_path / "a.dump", json_lines(TEXTS, "body"), format="jsonl", field="body") == TEXTS
    assert read(tmp_path / "a.csv", "ann\nbob", format="list", force_format=True) == ["ann", "bob"]


def test_any_table_that_a_csv_writer_makes_reads_back(tmp_path):
    rng = random.Random(0)
    for delimiter in ",;\t|":
        texts = ["a" + "".join(rng.choices('ab,;\t|"\n é', k=rng.randrange(12))) + "z" for _ in range(200)]
        texts = [text for text in texts if '" ' not in text]
        assert read(tmp_path / "a.csv", table(texts, delimiter=delimiter)) == texts
    assert read(tmp_path / "a.csv", 'text\none, two; three\n"a ""b"""\n') == ["one, two; three", 'a "b"']


def test_a_list_as_people_save_it_gives_the_clean_lists_tokens(tmp_path):
    items = [*WORDS, "Zoë", "St. John"]
    clean = corpus_of(tmp_path / "clean.txt", "\n".join(items) + "\n")
    messy = "\ufeff" + unicodedata.normalize("NFD", "  \r\n\r\n".join(items))
    assert corpus_of(tmp_path / "messy.txt", messy).fingerprint == clean.fingerprint
    assert (
        corpus_of(tmp_path / "wide.txt", messy.encode("utf-16-le"), encoding="utf-16").fingerprint == clean.fingerprint
    )


def test_running_text_loses_only_its_mark_and_carriage_returns(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK", 7)
    text = "\n".join(TEXTS) + " \n\n"
    assert read(tmp_path / "a.txt.gz", gzip.compress(("\ufeff" + text.replace("\n", "\r\n")).encode())) == [text]


def test_a_folder_is_read_in_order_without_what_is_no_data(tmp_path):
    for name, content in {"b/2.txt": "two", "a.txt": "one", ".git/x": "hidden", "c.txt": "", "d.txt": "three"}.items():
        write(tmp_path / name, content)
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert read(tmp_path) == ["one", "two", "three"]
    assert read(tmp_path / "[ad].txt") == read(tmp_path / "*.txt") == ["one", "three"]
    write(tmp_path / "b/README.md", "About the data")
    assert read(write(tmp_path / "b/3.jsonl", json_lines(["record"])).parent / "[23R]*") == ["two", "record"]


def test_runs_and_prepared_corpora_inside_the_data_are_no_data(tmp_path):
    stored = Path(__file__).parent / "stored"
    write(tmp_path / "a.txt", "one")
    shutil.copytree(stored / "corpus-v1", tmp_path / "prepared")
    assert read(tmp_path / "**") == ["one"]
    shutil.copytree(stored / "run-v1", tmp_path / "runs/mlp")
    assert read(tmp_path) == ["one"]


def test_raw_text_named_like_a_manifest_is_never_called_a_damaged_corpus(tmp_path):
    write(tmp_path / "corpus.json", json_lines(TEXTS))
    assert read(tmp_path) == TEXTS
    BYTES.save(tmp_path)
    with pytest.raises(UserError, match=r"tokenizer\.json, line 1: no field 'text'"):
        read(tmp_path)


GOOD = json_lines(["one", "two"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "a.txt is empty"),
        ("a.txt", " \n\n", "a.txt is empty"),
        ("a.csv", "id,text\n", "a.csv is empty"),
        ("a.txt", b"one\ntwo\ncaf\xe9\n", r"a.txt, line 3: .* --encoding or data\.encoding"),
        ("a.jsonl", GOOD.encode() + b'{"text": "caf\xe9"}', r"a.jsonl, line 3: .*--encoding"),
        ("a.txt", "wide".encode("utf-16"), "a.txt, line 1: .*utf-16"),
        ("a.txt", "wide".encode("utf-16-le"), "a.txt, line 1: .*utf-16"),
        ("a.jsonl", GOOD + '\n{"text": "cut sho', "a.jsonl, line 4: broken JSON.*mend or delete"),
        ("a.jsonl", GOOD + "[" * 10**5, "a.jsonl, line 3: broken JSON"),
        ("a.json", '[{"text": "one"},\n{"text": "two"}', "a.json, line 2: broken JSON.*cut short"),
        ("a.json", '[\n {"text": "one"},\n {\n "text": two\n }\n]', "a.json, line 3: broken JSON.*two"),
        ("a.jsonl", '["one", "two"]\n["three"]', "a.jsonl, line 2: a str, not an object"),
        ("a.jsonl", '{"id": 1}', "a.jsonl, line 1: no field 'text'. No other field holds text"),
        ("a.jsonl", GOOD + '{"texts": "x"}', "a.jsonl, line 3: no field 'text'. Did you mean 'texts'.*--field"),
        ("a.jsonl", GOOD + '{"text": ["x"]}', "a.jsonl, line 3: 'text' holds list"),
        ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "a.jsonl, line 3: .*half of a character"),
        ("a.csv", "id;body;kind\n1;one;text\n", "a.csv, line 1: no field 'text'.*id, body, kind"),
        ("a.csv", 'id,text\n1,"two\nlines"\n2,one, two\n', "a.csv, line 4: 3 cells"),
        ("a.csv", 'id,text\n1,one\n2,"never closed\n3,three\n', "a.csv, line 3: broken CSV"),
        ("a.csv", "text,text\none,two\n", "a.csv has several columns"),
        ("a.parquet", parquet(body=["one"]), "a.parquet, row 1: no field 'text'.*body"),
        ("a.parquet", parquet(text=["one"])[:-9], "a.parquet as Parquet"),
        ("a.jsonl.gz", gzip.compress(json_lines(SENTENCES).encode())[:-20], "a.jsonl.gz is damaged"),
        ("a.jsonl.zst", zstd(json_lines(SENTENCES))[:-20], "a.jsonl.zst is damaged"),
        ("a.txt.gz", "not compressed at all", "a.txt.gz is damaged"),
        ("a.jsonl.xz", lzma.compress(GOOD.encode()), "a.jsonl.xz, line 1: .*unpack it"),
        ("a.zip", b"PK\x05\x06" + bytes(18), "a.zip is an archive.*Unpack it"),
        ("missing.txt", None, "missing.txt: no such file"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_bad_input_names_the_file_the_line_and_the_remedy(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


def test_a_pipe_and_an_unknown_encoding_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="Save it to a file"):
        read(tmp_path / "pipe")
    with pytest.raises(UserError, match="No encoding 'utf-9'"):
        read(tmp_path / "a.txt", "text", encoding="utf-9")


def test_a_record_has_a_limit_and_running_text_has_none(tmp_path, monkeypatch):
    book = "word " * 1_000_000
    assert read(tmp_path / "a.csv", table([book + "end"])) == [book + "end"]
    monkeypatch.setattr(streams, "RECORD_LIMIT", 100)
    long = ["short", "x" * 101]
    for name, content in {
        "a.jsonl": json_lines(long),
        "a.txt": "\n".join(long),
        "a.parquet": parquet(text=long),
    }.items():
        with pytest.raises(UserError, match=f"{name}, (line|row) 2: a record of more than 100 characters"):
            read(tmp_path / name, content, format="list")
    assert read(tmp_path / "a.txt") == ["\n".join(long)]


def test_a_character_outside_the_vocabulary_is_refused_with_its_line(tmp_path):
    with pytest.raises(UserError, match=r"a.txt, line 3: the vocabulary has no \['é'\]"):
        open_unsplit(DataConfig(path=write(tmp_path / "a.txt", "a]\n^-\ncafé")), character_tokenizer("acf]^-\\\n"))


def test_scripts_and_notes_beside_records_are_no_data(tmp_path):
    for name in ("download.sh", "README.en.txt", "LICENSE-MIT", "dataset_card.md"):
        write(tmp_path / name, "no data")
    write(tmp_path / "a.jsonl", json_lines(["record"]))
    assert read(tmp_path) == ["record"]


def test_stray_quotes_do_not_merge_tab_separated_rows(tmp_path):
    assert read(tmp_path / "a.tsv", b'id\ttext\n1\t"two\nlines"\n') == ["two\nlines"]
    with pytest.raises(UserError, match=r"line 2: .*joins lines.*--quoting=none"):
        read(tmp_path / "b.tsv", b'id\ttext\n1\t"Stop\n2\the said."\n')
    assert read(tmp_path / "b.tsv", quoting="none") == ['"Stop', 'he said."']
    assert read(tmp_path / "b.tsv", quoting="csv") == ["Stop\n2\the said."]


@pytest.mark.parametrize(
    "cells",
    [
        ['"Hello," she said.'],
        ['"Yes."', "No."],
        ['"Well, yes."', 'He said "no".', '"Why?"'],
        ['"never closed', "plain", 'a 12" record'],
    ],
)
def test_a_tsv_without_quoting_gives_its_cells_as_written(tmp_path, cells):
    assert read(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"7\t{cell}\n" for cell in cells)) == cells
    assert read(tmp_path / "a.tsv", "text\n" + "\n".join(cells)) == cells


def test_a_tsv_is_read_back_whether_or_not_its_writer_quotes(tmp_path):
    rng = random.Random(0)
    for _ in range(40):
        texts = ["".join(rng.choices(['"', "a", "b c", ","], k=rng.randrange(6))) + "z" for _ in range(8)]
        quoted = io.StringIO()
        csv.writer(quoted, delimiter="\t").writerows([("id", "text"), *enumerate(texts)])
        assert read(tmp_path / "a.tsv", quoted.getvalue()) == texts
        assert read(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts


@pytest.mark.parametrize("block", [3, 17, 1 << 20])
def test_a_json_array_is_streamed_however_it_is_laid_out(tmp_path, monkeypatch, block):
    monkeypatch.setattr(readers, "BLOCK", block)
    assert read(tmp_path / "a.json", '[{"text": "a"}, {"text": "b"}]') == ["a", "b"]
    texts = [*TEXTS, '], {"text": "\\']
    records = [{"id": 1.5e3, "tags": [[], None, True], "text": text} for text in texts]
    monkeypatch.setattr(streams, "RECORD_LIMIT", 200)  # Less than the file, so it cannot be held whole.
    for content in (
        json.dumps(records),
        "\ufeff" + json.dumps(records, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
        "\n".join(json.dumps(record, indent=1) for record in records),
        json.dumps([None, *texts]),
    ):
        assert read(tmp_path / "a.json", content) == texts


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("records", "field"),
    [
        ([{"text": {"body": "one", "id": 1}}, {"text": None}, {"text": {"body": "two", "id": 2}}], "text.body"),
        ([{"a.b": {"c": "one"}, "a": 1}, {"a.b": {"c": "two"}, "a": 2}], "a.b.c"),
        ([{"data": [{"text": "one"}, {"text": "two"}]}], "data[].text"),
        ([{"text": ["one", "two"]}], "text[]"),
    ],
)
def test_a_nested_field_is_read_and_is_the_one_that_the_error_offers(tmp_path, name, records, field):
    columns = pyarrow.Table.from_pylist(records).to_pydict()
    write(tmp_path / name, parquet(**columns) if name == "a.parquet" else "\n".join(map(json.dumps, records)))
    assert read(tmp_path / name, field=field) == ["one", "two"]
    with pytest.raises(UserError, match=re.escape(field) + ".*--field"):
        read(tmp_path / name)


@pytest.mark.parametrize("block", [5, 301, 1 << 20])
def test_a_line_with_the_end_marker_ends_a_story(tmp_path, monkeypatch, block):
    monkeypatch.setattr(readers, "BLOCK", block)
    stories = [f"  {prose(1 + 37 * number, number).strip()}\n\nThe end." for number in range(40)]
    for between in ("\n<|endoftext|>\n", "\r\n\r\n <|endoftext|> \r\n<|endoftext|>\r\n"):
        assert read(tmp_path / "a.txt", between.join(stories)) == stories
        assert read(tmp_path / "a.txt", between.lstrip() + between.join(stories) + between) == stories
    for separator, between in {"###": "###", "* * *": "\n* * *\n", r"\n\n\n": "\n\n\n\n"}.items():
        assert read(tmp_path / "a.txt", between.join(stories), separator=separator) == stories


def test_the_end_marker_separates_inside_a_line_only_when_asked(tmp_path):
    def count(**settings):
        return open_unsplit(DataConfig(path=tmp_path / "a.txt", **settings), BYTES).documents

    write(tmp_path / "a.txt", 'END = "<|endoftext|>"\n<|endoftext|>\nmore')
    assert (count(), count(separator="<|endoftext|>"), count(separator="")) == (2, 3, 1)


def test_files_as_people_save_them_give_the_clean_files_corpus_through_the_command(tmp_path, command):
    def fingerprint(name, content, *flags):
        path = write(tmp_path / name, content)
        status, output, errors = command("prepare", f"--input={path}", "--tokenizer=byte", "--json", *flags)
        assert status == 0, errors
        return json.loads(output)["fingerprint"]

    texts = [f'"Well," {text}' for text in SENTENCES]
    nested = [{"post": {"body": text}} for text in texts]
    clean = fingerprint("clean.jsonl", json_lines(texts))
    assert fingerprint("a.json", "\ufeff" + json.dumps([{"text": text} for text in texts], indent=2)) == clean
    assert fingerprint("a.tsv", "\r\n1\t".join(["id\ttext", *texts])) == clean
    assert fingerprint("b.json", json.dumps(nested), "--field=post.body") == clean
    assert fingerprint("a.txt", "\r\n* * *\r\n".join(texts), "--separator=* * *") == clean
