"""Splits and mixtures."""

import itertools
import random
import zipfile

import pytest

from lm_core.data import readers, splits
from lm_core.data.config import PATH_SETTINGS
from octavo import DataConfig, UserError, prepare
from tests.corpora import SENTENCES, WORDS, corpus_at, corpus_of, documents, json_lines, listen, prose, write


def assert_apart(corpus):
    seen = {"train": set(), "validation": set(), "test": set()}
    for source in corpus.sources:
        for split, texts in documents(corpus, source).items():
            seen[split].update(text.strip() for text in texts)
    assert all(seen.values())
    assert not any(first & second for first, second in itertools.combinations(seen.values(), 2))


def test_copies_of_a_name_land_in_one_split(tmp_path):
    corpus = corpus_of(tmp_path / "a.txt", "\n".join(WORDS + ["zoe"] * 50))
    assert sorted(texts.count("zoe") for texts in documents(corpus).values()) == [0, 0, 50]


def test_documents_that_differ_in_white_space_are_equal(tmp_path):
    assert_apart(corpus_at(write(tmp_path / "a.jsonl", json_lines([*SENTENCES, *(f" {s}\n" for s in SENTENCES)]))))


def test_the_makemore_split_is_the_articles_shuffle_and_says_that_it_leaks(tmp_path, monkeypatch):
    said = listen(monkeypatch)
    fractions = {"validation_fraction": 0.1, "test_fraction": 0.1}
    corpus = corpus_of(tmp_path / "a.txt", "\n".join(WORDS), split="makemore", **fractions)
    words = list(WORDS)
    random.seed(42)
    random.shuffle(words)
    assert documents(corpus) == {"train": words[:160], "validation": words[160:180], "test": words[180:]}
    assert f"{sum(word in words[:160] for word in words[160:180])} of 20 validation items" in said[-1]
    said.clear()
    corpus_at(tmp_path / "a.txt", format="list", split="makemore", **fractions)
    assert "flatters" in said[-1], "From the cache too."


def test_the_bengio_split_counts_words_and_its_vocabulary_covers_all_of_brown(tmp_path, monkeypatch):
    said = listen(monkeypatch)
    monkeypatch.setattr(splits, "BENGIO_WORDS", {"train": slice(4), "validation": slice(4, 6), "test": slice(6, None)})
    with zipfile.ZipFile(tmp_path / "brown.zip", "w") as archive:
        archive.writestr("brown/cb01", "\n\tjury/nn 1/2/cd ./.\n")
        archive.writestr("brown/README", "The the the the")
        archive.writestr("brown/ca01", "\n\n\tThe/at jury/nn said/vbd ./.\n\n\t1/2/cd rare/jj\n")
    corpus = corpus_at(tmp_path / "brown.zip", split="bengio", tokenizer="word", min_count=2)
    assert documents(corpus) == {"train": ["<unk> jury <unk> ."], "validation": ["1/2 <unk>"], "test": ["jury 1/2 ."]}
    assert "Leaked: the vocabulary" in said[-1]


def test_running_text_is_split_by_position_in_characters(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK", 100)
    text = "é\n".join(WORDS)[:1000]
    corpus = corpus_of(tmp_path / "a.txt", text, format="text", validation_fraction=0.1, test_fraction=0)
    assert documents(corpus) == {"train": [text[:900]], "validation": [text[900:]]}
    assert [split.tokens for split in corpus.sources["corpus"].splits.values()] == [900, 100]


def test_each_of_a_few_books_is_cut_and_each_of_many_notes_stays_whole(tmp_path):
    books = [" ".join(SENTENCES[start::3])[:2000] for start in range(3)]
    for index, text in enumerate([*books, *SENTENCES]):
        write(tmp_path / ("books" if index < 3 else "notes") / f"{index}.txt", text)
    cut = {"train": slice(1800), "validation": slice(1800, 1900), "test": slice(1900, None)}
    cut = {split: [book[part] for book in books] for split, part in cut.items()}
    assert documents(corpus_at(tmp_path / "books")) == cut
    notes = documents(corpus_at(tmp_path / "notes"))
    assert sorted(itertools.chain(*notes.values())) == sorted(SENTENCES)
    assert documents(corpus_at(tmp_path)) == {split: cut[split] + notes[split] for split in cut}


def test_a_folder_of_any_number_of_files_has_something_to_validate_on(tmp_path):
    for count in (1, 2, 39, 41, 45, 60):
        for index, text in enumerate(SENTENCES[count : 2 * count]):
            write(tmp_path / str(count) / f"{index}.txt", text)
        assert documents(corpus_at(tmp_path / str(count)))["validation"]


def test_a_book_in_one_record_is_cut_too(tmp_path):
    book = prose(10_000)
    corpus = corpus_at(write(tmp_path / "a.jsonl", json_lines([book])))
    assert documents(corpus) == {"train": [book[:9000]], "validation": [book[9000:9500]], "test": [book[9500:]]}


def test_a_corpus_too_small_to_split_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.txt is too small to split.*Add text"):
        corpus_of(tmp_path / "a.txt", "solo")


def test_a_users_own_held_out_files_are_kept_whole_and_never_trained_on(tmp_path):
    own = {
        "validation_path": write(tmp_path / "validation.jsonl", json_lines(SENTENCES[:20])),
        "test_path": write(tmp_path / "test.jsonl", json_lines(SENTENCES[15:30])),
    }
    write(tmp_path / "train.jsonl", json_lines(SENTENCES[10:]))
    expected = {"train": SENTENCES[30:], "validation": SENTENCES[:15], "test": SENTENCES[15:30]}
    assert documents(corpus_at(tmp_path / "train.jsonl", **own)) == expected
    assert documents(corpus_at(tmp_path / "*.jsonl", **own)) == expected
    with pytest.raises(UserError, match="leaves nothing for train"):
        corpus_at(own["test_path"], **own)


def test_running_text_with_its_own_validation_file_trains_on_all_but_the_test_share(tmp_path):
    text = " ".join(SENTENCES)[:1000]
    corpus = corpus_at(write(tmp_path / "a.txt", text), validation_path=write(tmp_path / "b.txt", "held out"))
    assert documents(corpus) == {"train": [text[:950]], "validation": ["held out"], "test": [text[950:]]}


def test_a_mixture_has_named_sources_with_weights_and_settings_of_their_own(tmp_path):
    write(tmp_path / "a,b=c.txt", "\n".join(WORDS))
    write(tmp_path / "b.jsonl", json_lines(SENTENCES, "question"))
    path = f"names={tmp_path}/a,b=c.txt,format=list", f"maths={tmp_path}/b.jsonl,field=question"
    corpus = corpus_at(path, weights=(3, 1))
    assert {name: source.weight for name, source in corpus.sources.items()} == {"names": 3, "maths": 1}
    assert sorted(itertools.chain(*documents(corpus, "maths").values())) == sorted(SENTENCES)
    assert corpus.sources["names"].splits["train"].documents > 150
    with pytest.raises(UserError, match="one for each source: names, maths"):
        corpus_at(path, weights=(1,))
    with pytest.raises(UserError, match="needs a name"):
        corpus_at((path[0], tmp_path / "b.jsonl"))


@pytest.mark.parametrize("own", ["", ",validation_path=own.jsonl", ",test_path=own.jsonl"])
def test_documents_shared_by_two_sources_do_not_leak(tmp_path, monkeypatch, own):
    monkeypatch.chdir(tmp_path)
    book = " ".join(reversed(SENTENCES))
    write(tmp_path / "a.jsonl", json_lines([*SENTENCES, book]))
    write(tmp_path / "own.jsonl", json_lines(SENTENCES[:9]))
    write(tmp_path / "b/book.txt", book)
    write(tmp_path / "b/notes.jsonl", json_lines(SENTENCES[5:]))
    corpus = corpus_at((f"a=a.jsonl{own}", "b=b"))
    assert_apart(corpus)
    assert not any(book[-600:-300] in text or book[-300:] in text for text in documents(corpus, "a")["train"])


def test_prepared_corpora_mix_if_they_were_made_alike(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.jsonl", json_lines(SENTENCES[:150]))
    write(tmp_path / "b.jsonl", json_lines(SENTENCES[50:]))
    together = corpus_at(("x=a.jsonl", "y=b.jsonl"), tokenizer="byte")
    prepare("a.jsonl", "a", tokenizer="byte")
    prepare("b.jsonl", "b", tokenizer="a")
    prepare(("x=a.jsonl", "y=b.jsonl"), "both", tokenizer="byte")
    for path in (("x=a", "y=b"), ("x=a.jsonl", "y=b"), "both"):
        assert corpus_at(path).fingerprint == together.fingerprint
    prepare("b.jsonl", "other-share", tokenizer="byte", test_fraction=0.3)
    with pytest.raises(UserError, match="not split alike"):
        corpus_at(("x=a", "y=other-share"))
    prepare("b.jsonl", "other-ids", tokenizer="char")
    with pytest.raises(UserError, match="another tokenizer"):
        corpus_at(("x=a", "y=other-ids"))


def test_absolute_paths_mean_the_same_from_another_folder(tmp_path, monkeypatch):
    home = write(tmp_path / "[odd] name/a.jsonl", json_lines(SENTENCES)).parent
    write(home / "held.txt", "ba di")
    monkeypatch.chdir(home)
    configs = [
        DataConfig(path="*.jsonl", validation_path="held.txt", tokenizer="char"),
        DataConfig(path=("x=a.jsonl,test_path=held.txt,field=text", "y=a.*"), tokenizer="char"),
    ]
    expected, moved = [prepare(config).fingerprint for config in configs], [config.absolute() for config in configs]
    monkeypatch.chdir(tmp_path)
    assert [prepare(config).fingerprint for config in moved] == expected
    assert {name for name, value in vars(moved[0]).items() if value != getattr(configs[0], name)} <= set(PATH_SETTINGS)
    for path in ("builtin:names", "gs://bucket/a", "https://example.org/a.txt"):
        assert DataConfig(path=path).absolute() == DataConfig(path=path)
