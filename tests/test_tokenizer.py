import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from lm_core.data.tokenizer import END, Tokenizer, byte_pair_tokenizer, character_tokenizer, word_tokenizer
from octavo import UserError
from tests.helpers import made_up_words

TEXT = " ".join(made_up_words(300))


def llama_like():
    """Marks the start of the text with a space, has no pre-tokenizer, and puts <s> before a prompt."""
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([*TEXT.split(), "<s/>\n"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


def saved(folder, backend, **files):
    backend.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Tokenizer.load(folder)


@pytest.mark.parametrize(
    ("files", "ids"),
    [
        ({"tokenizer_config": {"bos_token": "<s>", "eos_token": "<unk>"}, "config": {"eos_token_id": 2}}, (1, 0)),
        ({"tokenizer_config": {"bos_token": {"content": "<s>"}, "eos_token": {"content": "<unk>"}}}, (1, 0)),
        ({"tokenizer_config": {}, "special_tokens_map": {"bos_token": "<s>", "eos_token": "<unk>"}}, (1, 0)),
        ({"config": {"bos_token_id": 0, "eos_token_id": [1, 2]}}, (0, 1)),
        ({"tokenizer_config": {"bos_token": None, "eos_token": "<s>"}, "config": {"bos_token_id": 999}}, (1, 1)),
        ({}, (2, 2)),
    ],
)
def test_start_and_end_are_found_however_a_folder_spells_them(tmp_path, files, ids):
    tokenizer = saved(tmp_path, llama_like(), **files)
    assert (tokenizer.start_id, tokenizer.end_id) == ids


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    backend = llama_like()
    expected = [backend.encode(text, add_special_tokens=False).ids for text in (TEXT, "ba")]
    backend.enable_truncation(8)
    backend.enable_padding()
    assert saved(tmp_path, backend).encode([TEXT, "ba"]) == expected


def test_the_vocabulary_size_covers_ids_with_gaps(tmp_path):
    tokenizer = saved(tmp_path, tokenizers.Tokenizer(models.WordLevel({"a": 0, "</s>": 1, "b": 70_000}, "a")))
    assert (tokenizer.vocab_size, tokenizer.encode(["b"])) == (70_001, [[70_000]])


def test_a_folder_with_no_usable_tokenizer_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        Tokenizer.load(tmp_path)
    with pytest.raises(UserError, match="eos_token"):
        saved(tmp_path, tokenizers.Tokenizer(models.WordLevel({"a": 0}, "a")))
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="Cannot read the tokenizer"):
        Tokenizer.load(tmp_path)


def test_a_continuation_keeps_its_leading_space(tmp_path):
    for tokenizer in (saved(tmp_path, llama_like()), word_tokenizer(["ba di"], 1)):
        prompt, whole = tokenizer.encode_prompt("ba"), tokenizer.encode_prompt("ba di")
        assert tokenizer.decode(whole[len(prompt) :], after=prompt) == " di"
        assert tokenizer.decode(whole[1:], after=tokenizer.encode_prompt("")) == "ba di"


def test_a_corpus_cannot_spell_the_end_token_even_where_it_is_an_ordinary_piece(tmp_path):
    backend = tokenizers.Tokenizer(models.Unigram([("</s>", 0.0), *((char, -1.0) for char in "a</s>")], None, False))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert saved(tmp_path, backend).encode(["a </s> a"]) == [[1, 2, 3, 4, 5, 1]]


def test_rare_words_and_the_end_tokens_spelling_are_unknown():
    tokenizer = word_tokenizer([f"to be or not\nto be {END} {END}"], min_count=2)
    assert tokenizer.vocab_size == 4
    assert tokenizer.decode(*tokenizer.encode([f"to  be or {END}"])) == "to be <unk> <unk>"


def test_a_prompt_outside_the_vocabulary_is_refused():
    with pytest.raises(UserError, match=r"no \['é'\].*byte"):
        character_tokenizer("acf").encode_prompt("café")


def test_transformers_encodes_a_saved_tokenizer_identically(tmp_path):
    auto = pytest.importorskip("transformers").AutoTokenizer
    prompt = f"ba  di</s>\n{END} ku"
    imported = saved(tmp_path, llama_like(), tokenizer_config={"bos_token": "<s>", "eos_token": "</s>"})
    assert imported.end_id in imported.encode_prompt(prompt)
    assert imported.end_id not in imported.encode([prompt])[0]
    for tokenizer in (
        imported,
        character_tokenizer(prompt),
        byte_pair_tokenizer([TEXT], 300),
        word_tokenizer([TEXT], 1),
    ):
        tokenizer.save(tmp_path)
        theirs = auto.from_pretrained(tmp_path)
        assert theirs(prompt).input_ids == tokenizer.encode_prompt(prompt)
        assert Tokenizer.load(tmp_path).encode_prompt(prompt) == tokenizer.encode_prompt(prompt)
        assert (theirs.bos_token_id, theirs.eos_token_id) == (tokenizer.start_id, tokenizer.end_id)


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"legacy": False, "add_prefix_space": False}])
def test_a_llama_tokenizer_marks_spaces_as_transformers_does(settings, tmp_path):
    transformers = pytest.importorskip("transformers")
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], unk_token="<unk>"))
    normalizers = tokenizers.normalizers
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    named = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(named | settings))
    ours, theirs = Tokenizer.load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ("a b", " a b", "a</s>b"):
        assert ours.encode_prompt(text) == theirs(text).input_ids
