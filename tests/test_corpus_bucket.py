import os
from unittest import mock

import pytest

from octavo import UserError, prepare
from tests.corpora import SENTENCES, corpus_at, documents, json_lines, write
from tests.gcs import BUCKET, with_bucket


def use_a_bucket(folder):
    import gcsfs

    storage = gcsfs.GCSFileSystem()
    os.environ["OCTAVO_CACHE"] = str(folder / "first host")
    for name, texts in {"a.jsonl": SENTENCES[:120], "more/b [1].jsonl": SENTENCES[120:]}.items():
        storage.pipe_file(f"{BUCKET}/raw/{name}", write(folder / "raw" / name, json_lines(texts)).read_bytes())
    storage.pipe_file(f"{BUCKET}/raw-not/c.jsonl", b"broken")
    for path in ("raw", "raw/", "raw/a.jsonl", "raw/**/*.jsonl", "raw/*"):
        assert corpus_at(f"{BUCKET}/{path}").fingerprint == corpus_at(folder / path).fingerprint, path
    expected = corpus_at(folder / "raw").fingerprint
    with pytest.raises(UserError, match="Nothing is at"):
        corpus_at(f"{BUCKET}/missing")

    for split, texts in {"train": SENTENCES[:150], "test": SENTENCES[150:]}.items():
        storage.pipe_file(f"{BUCKET}/own/{split}/0.jsonl", json_lines(texts).encode())
    for path in (f"{BUCKET}/own", (f"{BUCKET}/own/train", f"{BUCKET}/own/test/0.jsonl")):
        assert documents(corpus_at(path))["test"] == SENTENCES[150:]

    def interrupt(stage, done, total):
        if stage == "Uploading":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(f"{BUCKET}/raw", f"{BUCKET}/prepared", tokenizer="char", on_progress=interrupt)
    with pytest.raises(UserError, match="did not finish"):
        corpus_at(f"{BUCKET}/prepared")
    for _ in range(2):
        assert prepare(f"{BUCKET}/raw", f"{BUCKET}/prepared", tokenizer="char").fingerprint == expected
    assert corpus_at(folder / "raw", tokenizer=f"{BUCKET}/prepared").fingerprint == expected
    for out in ("prepared", "raw"):
        with pytest.raises(UserError, match="another --out"):
            prepare(f"{BUCKET}/raw", f"{BUCKET}/{out}", tokenizer="byte")

    os.environ["OCTAVO_CACHE"] = str(folder / "second host")
    assert corpus_at(f"{BUCKET}/prepared").fingerprint == corpus_at(f"{BUCKET}/raw").fingerprint == expected
    with mock.patch.object(storage, "get_file", side_effect=AssertionError("Fetched again.")):
        assert corpus_at(f"{BUCKET}/prepared").fingerprint == corpus_at(f"{BUCKET}/raw").fingerprint == expected
    storage.pipe_file(f"{BUCKET}/raw/a.jsonl", json_lines(SENTENCES[:120]).replace("ba", "ab").encode())
    assert corpus_at(f"{BUCKET}/raw").fingerprint != expected


def test_corpora_in_a_bucket_equal_local_ones_and_are_cached_on_each_host(tmp_path):
    with_bucket(use_a_bucket, tmp_path)
