"""Text that a tokenizer cannot spell is refused, or else reported and charged for."""

import dataclasses
import json
import math
import random

import jax
import jax.numpy as jnp
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

import octavo
from lm_core.data import coverage, encode, readers
from lm_core.data.coverage import describe_lost, lost_in_split
from lm_core.data.prepare import open_unsplit
from lm_core.data.tokenizer import END, Tokenizer, byte_pair_tokenizer, character_tokenizer, word_tokenizer
from octavo import DataConfig, UserError
from tests.corpora import SENTENCES, WORDS, corpus_of, json_lines, write
from tests.helpers import mlp_config

LETTERS = [END, *"thecal \n"]
VOCABULARY = {token: index for index, token in enumerate(LETTERS)}


def built(model, normalizer=None, pre_tokenizer=None, decoder=None):
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer, backend.decoder = normalizer, pre_tokenizer, decoder
    return Tokenizer(backend, split_special_tokens=False)


def bytes_with(**steps):
    backend = byte_pair_tokenizer([], 257).backend
    for name, step in steps.items():
        setattr(backend, name, step)
    return Tokenizer(backend)


DROPPERS = {
    "char": lambda: character_tokenizer(LETTERS[1:]),
    "bpe with no unknown token": lambda: built(models.BPE(VOCABULARY, [])),
    "bpe whose unknown token is missing": lambda: built(models.BPE(VOCABULARY, [], unk_token="<unk>")),
    "bpe that falls back on bytes that it lacks": lambda: built(models.BPE(VOCABULARY, [], byte_fallback=True)),
    "unigram": lambda: built(models.Unigram([(token, -1.0) for token in LETTERS], None, False)),
    "words": lambda: built(models.WordLevel({END: 0, "the": 1, "cat": 2}, "<unk>"), None, pre_tokenizers.Whitespace()),
    "a normalizer": lambda: bytes_with(normalizer=normalizers.Replace(tokenizers.Regex("[^\\x00-\\x7f]"), "")),
    "a pre-tokenizer": lambda: bytes_with(
        pre_tokenizer=pre_tokenizers.Sequence([pre_tokenizers.Split("你", "removed"), pre_tokenizers.ByteLevel()])
    ),
}


@pytest.mark.parametrize("kind", DROPPERS)
def test_a_character_that_would_vanish_is_refused_in_a_prompt_and_by_line_in_a_corpus(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "PIECE", 1200)
    monkeypatch.setattr(readers, "BLOCK", 700, raising=False)
    tokenizer, rng = DROPPERS[kind](), random.Random(0)
    assert tokenizer.encode_prompt("the cat")
    with pytest.raises(UserError, match=r"no \['你'\]"):
        tokenizer.encode_prompt("the cat 你")
    for line in (1, 500, *rng.sample(range(1, 500), 4)):
        lines = ["the cat" + " 你" * (number == line) for number in range(1, 501)]
        for name, content in (("a.txt", "\n".join(lines)), ("a.jsonl", json_lines(lines))):
            with pytest.raises(UserError, match=rf"{name}, line {line}: the vocabulary has no \['你'\]"):
                open_unsplit(DataConfig(path=write(tmp_path / name, content)), tokenizer)


def test_a_character_that_is_known_only_inside_a_word_is_refused_only_at_its_end():
    model = models.BPE({END: 0, "a": 1, "b</w>": 2}, [], end_of_word_suffix="</w>")
    tokenizer = built(model, None, pre_tokenizers.WhitespaceSplit())
    assert tokenizer.encode(["aab ab"]) == [[1, 1, 2, 1, 2]]
    with pytest.raises(UserError, match=r"no \['a'\]"):
        tokenizer.encode(["ab aa"])


@pytest.mark.parametrize(
    ("tokenizer", "texts", "lost"),
    [
        (word_tokenizer(["the cat"], 1), ["the cat", "cat"], (0, 0)),
        (word_tokenizer(["the cat"], 1), ["the yak cat", "кошка"], (2, 13)),
        (word_tokenizer(["the cat"], 1), ["the   cat"], (0, 2)),
        (built(models.BPE(VOCABULARY | {"?": 9}, [], unk_token="?")), ["the cat你好"], (2, 6)),
        (built(models.BPE(VOCABULARY | {"?": 9}, [], unk_token="?", fuse_unk=True)), ["the cat你好"], (1, 6)),
        (built(models.Unigram([(t, -1.0) for t in ("?", *LETTERS)], 0, False), decoder=decoders.Fuse()), ["é"], (1, 2)),
        (bytes_with(normalizer=normalizers.Replace(tokenizers.Regex("<.*?>"), "")), ["a<b>c"], (0, 3)),
        (bytes_with(normalizer=normalizers.BertNormalizer()), ["é\u200b1"], (0, 4.125)),
        (bytes_with(normalizer=normalizers.Lowercase()), ["Ab, Cd"], (0, 0.5)),
        (bytes_with(normalizer=normalizers.Strip()), ["a b é🙂"], (0, 0)),
    ],
)
def test_unknown_tokens_and_lost_bytes_have_worked_values(tokenizer, texts, lost, tmp_path):
    split = open_unsplit(DataConfig(path=write(tmp_path / "a.jsonl", json_lines(texts))), tokenizer)
    assert lost_in_split(tokenizer, split) == lost


def test_a_large_split_is_sampled(tmp_path, monkeypatch):
    tokenizer, words = word_tokenizer(WORDS[:100], 1), random.Random(0).choices(WORDS, k=20_000)
    unknown = [word for word in words if word not in WORDS[:100]]
    split = open_unsplit(DataConfig(path=write(tmp_path / "a.txt", " ".join(words))), tokenizer)
    assert lost_in_split(tokenizer, split) == (len(unknown), len("".join(unknown)))
    monkeypatch.setattr(coverage, "BLOCK", 100)
    monkeypatch.setattr(coverage, "BLOCKS", 50)
    assert lost_in_split(tokenizer, split) == pytest.approx((len(unknown), len("".join(unknown))), rel=0.05)


def test_only_a_tokenizer_that_loses_text_is_warned_of(tmp_path):
    text = "\n".join(SENTENCES)
    assert not describe_lost(corpus_of(tmp_path / "a.txt", text, tokenizer="byte"))
    lines = describe_lost(corpus_of(tmp_path / "a.txt", text, tokenizer="word", min_count=2))
    assert [line.partition(":")[0] for line in lines if "unknown words" in line] == ["train", "validation", "test"]


@pytest.fixture(scope="module")
def uniform_words(mlp_run):
    """Three words, the unknown token and the end token, and a model that gives each id the same chance."""
    zeros = jax.tree.map(jnp.zeros_like, mlp_run.variables)
    return dataclasses.replace(mlp_run, tokenizer=word_tokenizer(["the cat sat"], 1), variables=zeros)


def test_an_unknown_word_is_not_credited_with_its_bytes(uniform_words, tmp_path):
    text, bits = "the кошка sat спокойно", 4 * math.log2(uniform_words.config.vocab_size)
    score = octavo.evaluate(uniform_words, data=write(tmp_path / "a.txt", text), format="text")["data"]
    assert score.unknown_share == 0.5
    assert score.bits_per_byte == pytest.approx((bits + 8 * 26) / len(text.encode()))


def test_the_harness_is_not_given_credit_for_an_unknown_word_either(uniform_words):
    pytest.importorskip("lm_eval")
    from tests.test_lm_eval import ask

    token, word = -math.log(uniform_words.config.vocab_size), -10 * math.log(256)
    scores = ask(uniform_words, "loglikelihood", ("the", " cat"), ("the", " кошка"))
    assert scores == [(pytest.approx(token), False), (pytest.approx(token + word), False)]
    assert ask(uniform_words, "loglikelihood_rolling", ("the кошка",)) == pytest.approx([2 * token + word])


def test_training_and_compare_report_unknown_words_and_rank_no_run_by_them(command, text_file, tmp_path, caplog):
    for tokenizer in ("byte", "word"):
        settings = {"data.format": "text", "data.tokenizer": tokenizer, "data.min_count": 3, "steps": 10}
        octavo.train(mlp_config(text_file, settings), tmp_path / tokenizer)
    assert "unknown words" in caplog.text
    byte, word = octavo.compare(tmp_path)
    assert [row.settings["data.tokenizer"] for row in (byte, word)] == ["byte", "word"]
    assert word.metrics["validation/unknown_share"].mean > 0.5
    assert "unknown_share" in command("compare", tmp_path)[1]
    _, output, errors = command("eval", f"--model={tmp_path / 'word'}", "--split=validation")
    assert f"{word.metrics['validation/unknown_share'].mean:.2%}" in output
    assert "unknown words" in errors

    record, metrics = tmp_path / "word/config.json", tmp_path / "word/metrics.jsonl"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 1}))
    metrics.write_text(metrics.read_text().replace("unknown_share", "other"))
    assert "validation/bits_per_byte" not in octavo.compare(tmp_path)[1].metrics


def test_byte_tokens_that_are_never_fallen_back_on_save_nothing():
    vocabulary = {END: 0, "<unk>": 1} | {f"<0x{byte:02X}>": 2 + byte for byte in range(256)}
    for falls_back, lost in {True: 0, False: 6}.items():
        tokenizer = built(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=falls_back))
        assert coverage.lost_in_text(tokenizer, "мир").bytes == lost


def test_white_space_that_an_added_token_swallows_is_lost():
    backend = byte_pair_tokenizer([], 257).backend
    backend.add_tokens([tokenizers.AddedToken("<e>", rstrip=True)])
    assert [coverage.lost_in_text(Tokenizer(backend), text).bytes for text in ("a<e>\n\n  a", "a  a")] == [4, 0]
