"""The prepared corpus: its format, the cache, and `octavo prepare`."""

import functools
import hashlib
import http.server
import json
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from lm_core.data import files, recipe, store
from lm_core.data.batches import Layout
from lm_core.data.prepare import open_corpus
from octavo import DataConfig, UserError
from octavo.preparation import prepare
from tests.corpora import SENTENCES, WORDS, corpus_at, corpus_of, documents, json_lines, listen, write
from tests.helpers import run_python, snapshot

STORED = Path(__file__).parent / "stored" / "corpus-v1"


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("OCTAVO_CACHE", str(folder))
    return folder


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "a.jsonl", json_lines(SENTENCES))


@pytest.fixture
def prepared(tmp_path):
    return shutil.copytree(STORED, tmp_path / "prepared")


@pytest.mark.parametrize("name", ["corpus-v1", "corpus-v2"])
def test_a_stored_corpus_of_each_format_opens(monkeypatch, name):
    said = listen(monkeypatch)
    corpus = corpus_at(STORED.with_name(name))
    assert "Leaked: 0%" in said[-1]
    assert corpus.fingerprint == json.loads((STORED.with_name(name) / "corpus.json").read_text())["fingerprint"]
    assert documents(corpus) == {"train": ["ada", "grace", "edsger"], "validation": ["alan"], "test": ["zoë"]}
    assert (corpus.documents, corpus.tokens, corpus.sources["corpus"].splits["test"].bytes) == (5, 26, 4)


def test_a_newer_format_is_refused(prepared):
    write(prepared / "corpus.json", json.dumps({"format_version": 3, "all else": "differs"}))
    with pytest.raises(UserError, match=r"format 3.*up to format 2\. Upgrade"):
        corpus_at(prepared)


@pytest.mark.parametrize("name", ["corpus.json", "corpus.train.npy", "tokenizer.json"])
def test_a_copy_that_was_cut_short_is_refused(prepared, name):
    write(prepared / name, (prepared / name).read_bytes()[:-6])
    with pytest.raises(UserError, match=r"prepared.* again"):
        corpus_at(prepared)


def test_a_token_id_past_16_bits_reads_back(tmp_path):
    corpus = corpus_of(tmp_path / "a.txt", "".join(chr(0x10000 + code) for code in range(70_000)), format="text")
    assert corpus.sources["corpus"].splits["test"].stream[-2] == 70_000


def test_an_id_equal_to_the_vocabulary_size_is_refused_at_load_or_in_a_large_split_when_read(prepared, monkeypatch):
    size = corpus_at(prepared).tokenizer.vocab_size
    np.load(prepared / "corpus.train.npy", mmap_mode="r+")[9] = size
    with pytest.raises(UserError, match=f"train.npy holds the id {size}, outside"):
        corpus_at(prepared)
    monkeypatch.setattr(store, "CHECKED_AT_LOAD", 0)
    split, layout = corpus_at(prepared).sources["corpus"].splits["train"], Layout(2, 0, 0, 0)
    assert layout.cut(split, np.array([1])).max() < size
    with pytest.raises(UserError, match=f"holds the id {size}"):
        layout.cut(split, np.array([1, 8]))


def test_the_cache_goes_by_content_and_by_the_settings_that_matter(source, cache):
    first = corpus_at(source, tokenizer="bpe", vocab_size=300)
    moved = shutil.copy(source, source.with_name("b.jsonl"))
    assert corpus_at(moved, tokenizer="bpe", vocab_size=300, seq_len=7).fingerprint == first.fingerprint
    resumed = open_corpus(DataConfig(path=moved, vocab_size=300), first.tokenizer)
    assert resumed.fingerprint == first.fingerprint
    assert len(list((cache / "corpora").iterdir())) == 1
    for change in ({"vocab_size": 301}, {"test_fraction": 0.2}, {"bpe_bytes": 300}):
        assert corpus_at(source, **{"tokenizer": "bpe", "vocab_size": 300} | change).fingerprint != first.fingerprint


def test_hosts_that_prepare_apart_learn_the_same_tokenizer(source, tmp_path):
    assert len({prepare(source, tmp_path / host, bpe_bytes=5000).fingerprint for host in "abc"}) == 1


def test_a_second_start_reads_no_input_yet_sees_an_edit_that_keeps_size_and_time(source, monkeypatch):
    time.sleep(0.1 if source.stat().st_ctime_ns % 10**9 else 2.1)
    first = corpus_at(source)
    with monkeypatch.context() as patch:
        patch.setattr(files, "_file_hash", None)
        patch.setattr(recipe.Recipe, "write", None)
        assert corpus_at(source).fingerprint == first.fingerprint
    before = source.stat()
    write(source, source.read_text().replace("ba", "ab"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert corpus_at(source).fingerprint != first.fingerprint


def test_input_that_changes_meanwhile_is_not_cached_under_its_old_content(source, cache):
    def append(stage, done, total):
        if stage == "Tokenizing" and source.stat().st_size == total:
            with source.open("a") as file:
                file.write(json_lines(["late"]))

    with pytest.raises(UserError, match="changed while being prepared"):
        prepare(source, tokenizer="byte", on_progress=append)
    assert not list((cache / "corpora").iterdir())


def test_concurrent_preparations_do_the_work_once(source, monkeypatch):
    writes, original = [], recipe.Recipe.write

    def slow_write(self, folder):
        writes.append(folder)
        time.sleep(0.2)
        original(self, folder)

    monkeypatch.setattr(recipe.Recipe, "write", slow_write)
    with ThreadPoolExecutor(4) as threads:
        assert len({corpus.fingerprint for corpus in threads.map(corpus_at, [source] * 4)}) == 1
    assert len(writes) == 1


KILLED = """
import os, signal, sys
from octavo.preparation import prepare
die = lambda stage, *_: stage == "Tokenizing" and os.kill(os.getpid(), signal.SIGKILL)
prepare(*sys.argv[1:], tokenizer="byte", on_progress=die)
"""


def test_a_killed_preparation_leaves_no_corpus_and_is_cleared_away(source, tmp_path, cache):
    out = tmp_path / "out"
    for arguments in ([source], [source, out]):
        assert run_python("-c", KILLED, *arguments).returncode == -signal.SIGKILL
    assert [path.suffix for path in (*(cache / "corpora").iterdir(), *tmp_path.glob(".*"))] == [".partial"] * 2
    assert not out.exists()
    assert prepare(source, out, tokenizer="byte").documents == corpus_at(source).documents == 200
    assert not [*tmp_path.glob(".*"), *(cache / "corpora").glob(".*")]


def test_a_preparation_under_way_is_not_taken_for_an_abandoned_one(source):
    def prepare_another(stage, done, total):
        if stage == "Tokenizing":
            corpus_at(source)

    assert prepare(source, tokenizer="byte", on_progress=prepare_another).documents == 200


def test_prepare_counts_what_it_wrote_and_never_writes_over_anything(source, tmp_path, command):
    flags = "prepare", f"--input={source}", "--tokenizer=byte", "--json"
    for _ in range(2):
        status, output, _ = command(*flags, f"--out={tmp_path}/out")
        counts = json.loads(output)
        assert (status, counts["documents"], counts["tokens"]) == (0, 200, sum(len(text) + 1 for text in SENTENCES))
    assert corpus_at(tmp_path / "out").fingerprint == corpus_at(source, tokenizer="byte").fingerprint
    before = snapshot(tmp_path)
    for extra in ([f"--out={tmp_path}/out", "--test_fraction=0.3"], [f"--out={tmp_path}"], [f"--out={source}"]):
        status, output, errors = command(*flags, *extra)
        assert (status, output, "another --out" in errors) == (2, "", True)
    assert snapshot(tmp_path) == before


def test_prepare_with_a_config_fills_the_cache_for_training(source, cache, command):
    assert command("prepare", "--config=mlp", f"--input={source}")[0] == 0
    corpus_at(source, format="list")
    assert len(list((cache / "corpora").iterdir())) == 1


def test_a_download_is_checked_and_cached_and_says_what_to_do_when_it_fails(tmp_path):
    expected = corpus_of(tmp_path / "a.txt", "\n".join(WORDS))
    digest = hashlib.sha256((tmp_path / "a.txt").read_bytes()).hexdigest()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def fetch(name):
            return corpus_at(f"http://127.0.0.1:{server.server_port}/{name}", format="list")

        assert fetch(f"a.txt#sha256={digest}").fingerprint == expected.fingerprint
        for name in (f"a.txt#sha256={'0' * 64}", "missing.txt"):
            with pytest.raises(UserError, match=r"--config\.data\.path=FILE"):
                fetch(name)
        server.shutdown()
    assert fetch(f"a.txt#sha256={digest}").fingerprint == expected.fingerprint
