import functools
import hashlib
import http.server
import random
import threading

import pytest

from lm_core.data.prepare import open_corpus
from lm_core.data.tokenizer import END
from octavo import DataConfig, UserError
from tests.helpers import made_up_words

WORDS = made_up_words(200)


def corpus_of(path, content, **settings):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return open_corpus(DataConfig(path=path, **{"tokenizer": "char", "format": "list", **settings}))


def documents(corpus, name):
    [source] = corpus.sources.values()
    texts = corpus.tokenizer.backend.decode(source.splits[name].stream.tolist(), skip_special_tokens=False)
    return texts.split(END)[:-1]


def test_copies_of_a_name_land_in_one_split(tmp_path):
    corpus = corpus_of(tmp_path / "a.txt", "\n".join(WORDS + ["zoe"] * 50))
    assert sorted(documents(corpus, name).count("zoe") for name in ("train", "validation", "test")) == [0, 0, 50]


def test_the_makemore_split_is_the_articles_shuffle(tmp_path):
    corpus = corpus_of(
        tmp_path / "a.txt", "\n".join(WORDS), split="makemore", validation_fraction=0.1, test_fraction=0.1
    )
    words = list(WORDS)
    random.seed(42)
    random.shuffle(words)
    assert [documents(corpus, name) for name in ("train", "validation", "test")] == [
        words[:160],
        words[160:180],
        words[180:],
    ]


def test_running_text_is_split_by_position(tmp_path):
    text = "\n".join(WORDS)[:1000]
    corpus = corpus_of(tmp_path / "a.txt", text, format="text", validation_fraction=0.1, test_fraction=0)
    assert documents(corpus, "train") + documents(corpus, "validation") == [text[:900], text[900:]]


def test_a_list_as_people_save_it_gives_the_clean_lists_tokens(tmp_path):
    clean = corpus_of(tmp_path / "clean.txt", "\n".join(WORDS) + "\n")
    assert corpus_of(tmp_path / "messy.txt", "\ufeff" + "  \r\n\r\n".join(WORDS)).fingerprint == clean.fingerprint


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
def test_any_text_round_trips_and_none_is_a_boundary(tmp_path, tokenizer):
    odd = f"st. john é🙂 {END}"
    loaded = corpus_of(tmp_path / "a.txt", "\n".join([*WORDS, odd]), tokenizer=tokenizer, vocab_size=280).tokenizer
    [ids] = loaded.encode([odd])
    assert loaded.end_id not in ids
    assert loaded.decode(ids) == odd
    assert loaded.vocab_size == {"char": len({*"".join(WORDS), *odd}) + 1, "byte": 257, "bpe": 280}[tokenizer]


def test_a_token_id_past_16_bits_reads_back(tmp_path):
    characters = "".join(chr(0x10000 + code) for code in range(70_000))
    corpus = corpus_of(tmp_path / "a.txt", characters, format="text")
    assert corpus.sources["corpus"].splits["test"].stream[-2] == 70_000


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "a.txt is empty"), (b"caf\xe9\n", r"a.txt.*data\.encoding"), (b"solo", "too small")]
)
def test_bad_files_are_refused_by_name(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        corpus_of(tmp_path / "a.txt", content)


def test_a_download_is_checked_and_cached_and_says_what_to_do_when_it_fails(tmp_path):
    expected = corpus_of(tmp_path / "a.txt", "\n".join(WORDS))
    digest = hashlib.sha256((tmp_path / "a.txt").read_bytes()).hexdigest()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def fetch(name):
            return open_corpus(
                DataConfig(path=f"http://127.0.0.1:{server.server_port}/{name}", format="list", tokenizer="char")
            )

        assert fetch(f"a.txt#sha256={digest}").fingerprint == expected.fingerprint
        for name in (f"a.txt#sha256={'0' * 64}", "missing.txt"):
            with pytest.raises(UserError, match=r"--config\.data\.path=FILE"):
                fetch(name)
        server.shutdown()
    assert fetch(f"a.txt#sha256={digest}").fingerprint == expected.fingerprint
