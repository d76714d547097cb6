"""Held-out text that also occurs in training."""

import itertools
import json
import random
import tracemalloc

import numpy as np
import pytest

from lm_core.data import leaks, mixing, readers
from lm_core.data.files import File
from lm_core.data.readers import Passage
from octavo import UserError, prepare
from tests.corpora import corpus_at, documents, json_lines, listen, prose, write

BOOK = prose(40_000)
LICENCE = prose(3000, seed=1)


def grams(texts, length=64):
    """The oracle: every passage of `length` characters, white space aside."""
    skeletons = ["".join(text.split()) for text in texts]
    return {text[start : start + length] for text in skeletons for start in range(len(text) - length + 1)}


def shared(corpus):
    splits = [documents(corpus, source) for source in corpus.sources]
    held_out = [text for each in splits for name, texts in each.items() if name != "train" for text in texts]
    return grams(held_out) & grams(text for each in splits for text in each["train"])


def test_one_book_twice_in_a_file_is_refused_with_a_remedy_that_works(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"100\.0% of the validation text .*data\.keep_leaks"):
        corpus_at(write(tmp_path / "a.txt", BOOK + BOOK))
    said = listen(monkeypatch)
    assert documents(corpus_at(tmp_path / "a.txt", keep_leaks=True))["test"] == [BOOK[-4000:]]
    assert "100.0% of the validation text" in said[-1]
    assert "flatters" in said[-1]


@pytest.mark.parametrize("copy", [BOOK, BOOK.replace(" ", " \n")], ids=["same", "wrapped anew"])
def test_a_copy_with_a_licence_added_is_cut_from_the_score_and_its_share_is_said(tmp_path, monkeypatch, copy):
    write(tmp_path / "raw/a.txt", BOOK)
    write(tmp_path / "raw/b.txt", copy + LICENCE[:1000])
    kept = corpus_at(tmp_path / "raw", keep_leaks=True)
    before, training = documents(kept)["validation"], grams(documents(kept)["train"])
    share = sum(len(grams([text]) & training) for text in before) / sum(len(grams([text])) for text in before)
    assert share > 0.15
    prepare(tmp_path / "raw", tmp_path / "prepared", tokenizer="char")
    for path in ("raw", "raw", "prepared"):
        said = listen(monkeypatch)
        corpus = corpus_at(tmp_path / path)
        reported = corpus.reports["corpus"]["leaks"]["validation"]["share"]
        assert reported == pytest.approx(share, abs=0.04)
        assert f"{reported:.1%} of the validation text" in said[-1]
        assert not shared(corpus)
        assert documents(corpus)["train"] == documents(kept)["train"]
        left = corpus.sources["corpus"].splits["validation"].bytes
        assert left == pytest.approx(len("".join(before)) * (1 - reported))


@pytest.mark.parametrize("alphabet", ["abcdefghij   ", "абвгдежзик   ", "ACGT"])
@pytest.mark.parametrize("is_cramped", [False, True])
def test_every_long_passage_is_found_and_little_else_is_lost(tmp_path, monkeypatch, alphabet, is_cramped):
    if is_cramped:
        for name, value in {"BLOCK": 100, "HELD": 200, "PARTITION": 5000}.items():
            monkeypatch.setattr(leaks, name, value)
        monkeypatch.setattr(readers, "BLOCK", 64)
    rng = random.Random(0)

    def text(length):
        return "".join(rng.choices(alphabet, k=length))

    training = text(20_000)
    letters = [index for index, char in enumerate(training) if char != " "]

    def passage(length):
        first = rng.randrange(len(letters) - length)
        return training[letters[first] : letters[first + length - 1] + 1]

    own = [text(300) for _ in range(41)]
    lengths = [64] * 30 + [rng.randrange(64, 600) for _ in range(10)]
    write(tmp_path / "train.txt", training)
    write(tmp_path / "valid.txt", "".join(a + passage(n) for a, n in zip(own, lengths, strict=False)) + own[-1])
    write(tmp_path / "test.txt", innocent := "".join(f"{text(60)}#{passage(49)}#" for _ in range(40)))
    found = documents(corpus_at(tmp_path))
    assert not grams(found["validation"], 24) & grams([training], 24)
    assert all(part[55:-55] in found["validation"][0] for part in own)
    assert found["test"] == [innocent]


def test_a_record_inside_another_sources_book_goes_and_its_neighbours_stay_whole(tmp_path):
    records = [prose(200, seed).strip() for seed in range(6)]
    write(tmp_path / "book.txt", BOOK[:9000] + records[2] + BOOK[9000:])
    write(tmp_path / "a/train.jsonl", json_lines(records[4:]))
    write(tmp_path / "a/dev.jsonl", json_lines([*records[:2], f"7. {records[2]}", records[3]]))
    corpus = corpus_at((f"a={tmp_path}/a", f"b={tmp_path}/book.txt"))
    assert documents(corpus, "a")["validation"] == [*records[:2], records[3]]


def test_a_cut_in_text_without_spaces_leaves_whole_characters(tmp_path):
    rng = random.Random(0)
    first, second, copied = ("".join(chr(0x4E00 + rng.randrange(900)) for _ in range(400)) for _ in range(3))
    write(tmp_path / "train.txt", copied * 3)
    write(tmp_path / "val.txt", first + copied + second)
    [left] = documents(corpus_at(tmp_path, test_fraction=0))["validation"]
    assert any(
        left == first + copied[:a] + copied[400 - b :] + second for a, b in itertools.product(range(8), repeat=2)
    )


def test_corpora_prepared_apart_are_searched_for_each_others_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mixing, "DECODED", 501)
    book = BOOK.replace("a", "ä")
    prepare(write(tmp_path / "a.txt", book), "a", tokenizer="byte")
    prepare(write(tmp_path / "b.txt", book[36_500:37_500] + prose(20_000, seed=2)), "b", tokenizer="byte")
    assert shared(corpus_at(("x=a", "y=b"), keep_leaks=True))
    for path in (("x=a", "y=b"), ("x=a", "y=b.txt")):
        corpus = corpus_at(path)
        assert not shared(corpus)
        assert corpus.reports["x"]["leaks"]["validation"]["share"] == pytest.approx(0.5, abs=0.03)
        [left] = documents(corpus, "x")["validation"]
        assert (left[:450], left[-450:]) == (book[36_000:36_450], book[37_550:38_000])


def test_a_new_run_searches_a_corpus_of_format_1_and_a_stored_run_does_not(tmp_path):
    text = BOOK[:36_500] + BOOK[:1000] + BOOK[37_500:]
    kept = prepare(write(tmp_path / "a.txt", text), tmp_path / "old", tokenizer="byte", revision=1)
    manifest = json.loads((tmp_path / "old/corpus.json").read_text()) | {"format_version": 1}
    del manifest["sources"]["corpus"]["report"]
    write(tmp_path / "old/corpus.json", json.dumps(manifest))
    assert shared(kept)
    assert corpus_at(tmp_path / "old", revision=1).fingerprint == kept.fingerprint
    assert not shared(corpus_at(tmp_path / "old"))


@pytest.mark.parametrize("count", [60, 500])
def test_a_template_stays_and_a_copied_record_in_it_goes(tmp_path, count):
    rng, template = random.Random(0), prose(120, seed=5)
    sums = [f"{template}\nQ: {n}+{rng.randrange(999)}\nA: {rng.randrange(999)}" for n in range(count + count // 10)]
    copy = f"{template}\nQ: {prose(200, seed=6)}"
    write(tmp_path / "train.jsonl", json_lines([*sums[:count], copy]))
    write(tmp_path / "val.jsonl", json_lines([*sums[count:], f"{copy} 7"]))
    corpus = corpus_at(tmp_path, test_fraction=0)
    assert documents(corpus)["validation"] == sums[count:]
    assert corpus.reports["corpus"]["leaks"]["validation"]["templates"] > 0.5


def test_a_chapter_that_is_copied_many_times_is_no_template(tmp_path):
    with pytest.raises(UserError, match="of the validation text"):
        corpus_at(write(tmp_path / "a.jsonl", json_lines(f"{number} {BOOK[:6000]}" for number in range(200))))


@pytest.mark.parametrize("length", [8, 42])
def test_short_lines_are_cut_where_most_of_a_file_is_copied(tmp_path, monkeypatch, length):
    monkeypatch.setattr(leaks, "BLOCK", 500)
    lines = [f"{number}{prose(length, number)}\n" for number in range(800)]
    copied = random.Random(0).sample(lines[:600], 200)
    write(tmp_path / "train.txt", "".join(lines[:600]))
    write(tmp_path / "valid.txt", "".join(copied + lines[600:650]))
    write(tmp_path / "test.txt", mostly_new := "".join(copied[:1] + lines[650:]))
    found = documents(corpus_at(tmp_path))
    assert found["validation"][0].split() == "".join(lines[600:650]).split()
    assert found["test"] == [mostly_new]


def test_case_and_punctuation_hide_no_copy_and_a_test_split_of_scraps_is_refused(tmp_path):
    write(tmp_path / "train.txt", BOOK)
    write(tmp_path / "test.txt", BOOK[:9000].upper().replace(" ", ", ") + prose(90, seed=2))
    with pytest.raises(UserError, match=r"of the test text .*data\.test_path"):
        corpus_at(tmp_path)


def test_the_search_takes_no_more_memory_for_more_text(tmp_path, monkeypatch):
    for name, value in {"BLOCK": 1 << 13, "HELD": 1 << 13, "PARTITION": 1 << 18}.items():
        monkeypatch.setattr(leaks, name, value)

    def peak(count):
        rng, file = np.random.default_rng(0), File("", 0, "jsonl")
        texts = (rng.bytes(5000).hex() for _ in range(count))
        passages = zip(itertools.cycle(("train", "test")), (Passage(text, file, 1) for text in texts), strict=False)
        (tmp_path / str(count)).mkdir()
        tracemalloc.start()
        try:
            leaks.Leaks({"corpus": passages}, count * 10_000, tmp_path / str(count))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(800) < 1.5 * peak(50)
