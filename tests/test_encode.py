import random

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from lm_core.data import encode, readers
from lm_core.data.prepare import open_unsplit
from lm_core.data.tokenizer import END, Tokenizer, byte_pair_tokenizer, character_tokenizer, word_tokenizer
from lm_core.data.vocabulary import _sample
from octavo import DataConfig, UserError
from tests.corpora import SENTENCES, WORDS, corpus_of, documents, json_lines, write

RNG = random.Random(0)
GAPS = [" "] * 8 + ["\n", "\n\n", ".\n    ", "  ", " \n", ", ", "'s ", " 12345678 ", "é", "🙂", "。", "\t"]
PROSE = "".join(RNG.choice(WORDS) + RNG.choice(GAPS) for _ in range(5000))
UNSPACED = "".join(RNG.choices(WORDS, k=1000))


def trained(model, trainer, normalizer=None, pre_tokenizer=None):
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    lines = [PROSE[start : start + 200] for start in range(0, 10_000, 200)]
    backend.train_from_iterator(lines, trainer(vocab_size=300, special_tokens=[END], show_progress=False))
    return Tokenizer(backend)


TOKENIZERS = {
    "char": lambda: character_tokenizer(PROSE),
    "byte": lambda: byte_pair_tokenizer([], 257),
    "word": lambda: word_tokenizer([PROSE], 2),
    "bpe": lambda: byte_pair_tokenizer([PROSE], 500),
    "merges across spaces, and a marked start": lambda: trained(
        models.BPE(),
        trainers.BpeTrainer,
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
    ),
    "unigram": lambda: trained(models.Unigram(), trainers.UnigramTrainer, None, pre_tokenizers.Metaspace()),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_text_encoded_in_pieces_has_the_ids_of_the_whole(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(encode, "PIECE", 1200)
    monkeypatch.setattr(encode, "BATCH", 100)
    monkeypatch.setattr(readers, "BLOCK", 5000)
    tokenizer, texts = TOKENIZERS[kind](), [PROSE, "ba", UNSPACED]
    wholes = [[*tokenizer.backend.encode(text, add_special_tokens=False).ids, tokenizer.end_id] for text in texts]

    running = open_unsplit(DataConfig(path=write(tmp_path / "a.txt", PROSE)), tokenizer)
    assert running.stream.tolist() == wholes[0]
    assert (running.tokens, running.bytes, running.documents) == (len(wholes[0]) - 1, len(PROSE.encode()), 1)
    records = open_unsplit(DataConfig(path=write(tmp_path / "a.jsonl", json_lines(texts))), tokenizer)
    assert records.stream.tolist() == [id_ for ids in wholes for id_ in ids]
    assert (records.tokens, records.documents) == (len(records.stream), 3)


def test_the_byte_table_agrees_with_the_library_on_every_byte(tmp_path):
    text = "".join(map(chr, [*range(0x800), 0x800, *range(0x1000, 0x110000, 0x1000 + 0x1000 // 7)]))
    text, tokenizer = text.encode(errors="ignore").decode(), byte_pair_tokenizer([], 257)
    split = open_unsplit(DataConfig(path=write(tmp_path / "a.jsonl", json_lines([text]))), tokenizer)
    assert split.stream[:-1].tolist() == tokenizer.backend.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
def test_any_text_round_trips_and_none_is_a_boundary(tmp_path, tokenizer):
    odd = f"st. john é🙂 {END}"
    corpus = corpus_of(tmp_path / "a.txt", "\n".join([*WORDS, odd]), tokenizer=tokenizer, vocab_size=280)
    assert sorted(text for texts in documents(corpus).values() for text in texts) == sorted([*WORDS, odd])
    sizes = {"char": len({*"".join(WORDS), *odd}) + 1, "byte": 257, "bpe": 280}
    assert corpus.tokenizer.vocab_size == sizes[tokenizer]


@pytest.mark.parametrize("tokenizer", ["word", "bpe"])
def test_words_and_merges_come_from_the_training_split_alone(tmp_path, tokenizer):
    held_out = write(tmp_path / "held.txt", "zzzz " * 500)
    corpus = corpus_of(tmp_path / "a.txt", "\n".join(SENTENCES), tokenizer=tokenizer, validation_path=held_out)
    vocabulary = corpus.tokenizer.backend.get_vocab()
    assert len(vocabulary) > 500
    assert not [token for token in vocabulary if "zz" in token]


def test_bpe_learns_from_an_even_sample_of_bounded_size():
    sample = [int(text) for text in _sample((f"{number:84}" for number in range(10_000)), budget=100_000)]
    assert len(set(sample)) == 1000
    assert [sum(number // 2500 == quarter for number in sample) for quarter in range(4)] == pytest.approx(
        [250] * 4, 0.2
    )


def test_bpe_learns_from_less_of_a_text_without_spaces_and_in_short_words():
    sample = list(_sample(["ACGT" * 250] * 1000, budget=100_000))
    assert (sum(map(len, sample)), max(map(len, sample))) == (19_000, 256)


def test_a_tokenizer_may_be_a_file_or_a_folder(tmp_path):
    tokenizer = byte_pair_tokenizer(SENTENCES, 300)
    tokenizer.save(tmp_path)
    renamed = write(tmp_path / "other/mine.json", (tmp_path / "tokenizer.json").read_bytes())
    for name in (tmp_path, tmp_path / "tokenizer.json", renamed):
        assert (
            corpus_of(tmp_path / "a.txt", "\n".join(WORDS), tokenizer=name).tokenizer.fingerprint
            == tokenizer.fingerprint
        )
    with pytest.raises(UserError, match="no tokenizer at"):
        corpus_of(tmp_path / "a.txt", "\n".join(WORDS), tokenizer=tmp_path / "missing.json")


def test_a_tokenizer_may_be_a_hub_id(tmp_path, monkeypatch):
    def snapshot_download(repository, allow_patterns):
        if repository != "someone/model":
            raise OSError("404: no such repository")
        assert "tokenizer.json" in allow_patterns
        byte_pair_tokenizer(SENTENCES, 300).save(tmp_path)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert corpus_of(tmp_path / "a.txt", "\n".join(WORDS), tokenizer="someone/model").tokenizer.vocab_size == 300
    with pytest.raises(UserError, match="404"):
        corpus_of(tmp_path / "a.txt", "\n".join(WORDS), tokenizer="other/model")
    with pytest.raises(UserError, match=r"no tokenizer 'chars'. Did you mean 'char'"):
        corpus_of(tmp_path / "a.txt", "\n".join(WORDS), tokenizer="chars")
