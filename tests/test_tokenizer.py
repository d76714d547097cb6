import json
import random

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors, trainers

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


@pytest.mark.parametrize("model_type", ["llama", "mistral", "mixtral"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"legacy": False, "add_prefix_space": False}])
def test_a_llama_tokenizer_marks_spaces_as_transformers_does(settings, model_type, tmp_path):
    transformers = pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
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


def test_saved_dropout_is_ignored(tmp_path):
    backend = llama_like()
    expected = backend.encode(TEXT, add_special_tokens=False).ids
    backend.model.dropout = 1.0  # A lower rate often changes nothing in a text that is one word.
    assert backend.encode(TEXT, add_special_tokens=False).ids != expected
    saved(tmp_path, backend).save(tmp_path)
    assert Tokenizer.load(tmp_path).encode([TEXT]) == [expected]
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids[1:] == expected


SPECIAL = [("<s>", 1), ("</s>", 2)]


@pytest.mark.parametrize(
    ("processor", "before"),
    [
        (processors.TemplateProcessing("<s> $A </s>", special_tokens=SPECIAL), [1]),
        (processors.TemplateProcessing("$A </s>", special_tokens=SPECIAL), []),
        (processors.RobertaProcessing(*SPECIAL[::-1]), [1]),
        (processors.Sequence([processors.ByteLevel(), processors.BertProcessing(*SPECIAL[::-1])]), [1]),
    ],
)
def test_no_end_token_follows_a_prompt_here_or_in_transformers(processor, before, tmp_path):
    auto, backend = pytest.importorskip("transformers").AutoTokenizer, llama_like()
    backend.post_processor = processor
    expected = before + backend.encode("ba di", add_special_tokens=False).ids
    tokenizer = saved(tmp_path, backend, tokenizer_config={"bos_token": "<s>", "add_eos_token": True})
    tokenizer.save(tmp_path)
    assert tokenizer.encode_prompt("ba di") == auto.from_pretrained(tmp_path)("ba di").input_ids == expected


def test_a_text_that_spells_the_start_token_gets_no_second_one(tmp_path):
    tokenizer = saved(tmp_path, llama_like(), tokenizer_config={"bos_token": "<s>"})
    plain = tokenizer.backend.encode("ba").ids
    assert tokenizer.encode_prompt("<s>ba") == tokenizer.encode_document("<s>ba") == plain
    assert plain.count(1) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"pad_token": "ba"},
        {"additional_special_tokens": ["ba"]},
        {"extra_special_tokens": {"image_token": "ba"}},
        {"added_tokens_decoder": {"90": {"content": "kuba", "special": True, "normalized": False}}},
        {"split_special_tokens": True},
    ],
)
def test_tokens_that_only_the_settings_name_are_matched_as_transformers_does(settings, tmp_path):
    auto, rng = pytest.importorskip("transformers").AutoTokenizer, random.Random(0)
    backend, named = llama_like(), {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    piece = next(token for token in sorted(backend.get_vocab()) if len(token) == 2 and token.isalpha())
    settings = json.loads(json.dumps(settings).replace('"ba"', f'"{piece}"'))
    ours, theirs = saved(tmp_path, backend, tokenizer_config=named | settings), auto.from_pretrained(tmp_path)
    texts = ["".join(rng.choices([piece, "kuba", " ", "</s>", "<s>", "di"], k=8)) for _ in range(30)]
    expected = theirs(texts, add_special_tokens=False).input_ids
    assert ours.encode(texts) == expected != [each.ids for each in backend.encode_batch(texts, False, False)]
    ours.save(tmp_path)
    assert auto.from_pretrained(tmp_path)(texts, add_special_tokens=False).input_ids == expected


def test_chat_templates_in_files_of_their_own_are_kept(tmp_path):
    auto = pytest.importorskip("transformers").AutoTokenizer
    saved(tmp_path, llama_like(), tokenizer_config={"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"})
    for templates in ("é {{ bos_token }}", {"default": "é", "tool_use": "b"}):
        theirs = auto.from_pretrained(tmp_path)
        theirs.chat_template = templates
        theirs.save_pretrained(tmp_path / "theirs")
        (tmp_path / "ours").mkdir(exist_ok=True)
        Tokenizer.load(tmp_path / "theirs").save(tmp_path / "ours")
        assert auto.from_pretrained(tmp_path / "ours").chat_template == templates


@pytest.mark.parametrize(
    "settings", [[1], {"added_tokens_decoder": {"x": 1}}, {"additional_special_tokens": [1]}, {"octavo": 1}]
)
def test_damaged_settings_are_refused(settings, tmp_path):
    with pytest.raises(UserError, match="Cannot read the tokenizer"):
        saved(tmp_path, llama_like(), tokenizer_config=settings)
