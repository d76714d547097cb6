"""A chat model as a parent: its tokens mean the same in training as in prompts, and a child keeps what it had."""

import itertools
import json
import shutil

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models

import octavo
from lm_core.data import encode, mixing
from lm_core.data.batches import Layout, scoring_windows
from lm_core.data.prepare import open_unsplit
from lm_core.data.store import SPLITS, read_corpus
from lm_core.data.tokenizer import Tokenizer
from lm_core.runs.folder import read_metrics
from lm_core.storage.files import as_folder
from lm_core.storage.meter import Meter
from lm_core.storage.paths import cache_folder
from octavo.config_files import override
from octavo.exporting import export
from tests.corpora import WORDS, json_lines, write
from tests.helpers import ROOT, StopAt, moe_config
from tests.test_huggingface import edit_json, from_the_hub, load_peer, save_peer, torch, transformers

SPECIAL = ["<|pad|>", "<|im_start|>", "<|im_end|>", "<|unused|>", "<|eot|>"]
TEMPLATE = "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}"
CHATS = [f"<|im_start|>{a}<|im_end|><|im_start|>{b}<|im_end|>" for a, b in itertools.pairwise(WORDS)]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    settings = {"max_position_embeddings": 512, "sliding_window": None, "num_hidden_layers": 1}
    save_peer(folder, "mistral", settings | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0})
    edit_json(folder / "generation_config.json", eos_token_id=[2, 4], do_sample=True, temperature=0.6)
    backend = tokenizers.Tokenizer(models.BPE({t: n for n, t in enumerate([*SPECIAL, *"bdklmnrstaeiou "])}, []))
    backend.decoder = decoders.Fuse()
    names = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=False))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, additional_special_tokens=SPECIAL[3:], chat_template=TEMPLATE, **names
    ).save_pretrained(folder)
    return folder


def tuning(parent, path, **changes):
    settings = {"model": octavo.load(parent).config, "init_from": parent, "steps": 10, "data.seq_len": 32}
    return override(moe_config(path, settings), changes)


def test_a_child_keeps_what_its_parent_had_through_a_resume_a_branch_and_more_tuning(parent, tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_CACHE", str(tmp_path / "cache"))  # Tests in other processes add to the shared one.
    data, copy = write(tmp_path / "a.jsonl", json_lines(CHATS)), shutil.copytree(parent, tmp_path / "parent")
    config = tuning(copy, data)
    octavo.train(config, tmp_path / "child", observer=StopAt(5))
    shutil.rmtree(copy)
    corpora = set(cache_folder("corpora").iterdir())
    child = octavo.train(config, tmp_path / "child")
    assert set(cache_folder("corpora").iterdir()) == corpora
    changes = {"init_from": tmp_path / "child", "init_state": True, "steps": 11}
    branch = octavo.train(override(config, changes), tmp_path / "branch")

    # This corpus has the parent's ids, and none of its other settings.
    bare = Tokenizer(child.tokenizer.backend, *SPECIAL[1:3], split_special_tokens=False)
    bare.save(write(tmp_path / "bare/tokenizer.json", "").parent)
    octavo.prepare(data, tmp_path / "corpus", tokenizer=tmp_path / "bare")
    changes = {"init_from": tmp_path / "branch", "data.path": tmp_path / "corpus", "steps": 1}
    octavo.train(override(config, changes), tmp_path / "grandchild")

    theirs = transformers.AutoTokenizer.from_pretrained(parent)
    for number, model in enumerate([octavo.load(parent), child, branch, octavo.load(tmp_path / "grandchild")]):
        assert (model.stop_ids, model.context_length) == ((2, 4), 512)
        out = export(model, tmp_path / f"export{number}")
        peer, ours = load_peer(out), transformers.AutoTokenizer.from_pretrained(out)
        assert (peer.config.max_position_embeddings, peer.config.sliding_window or 512) == (512, 512)
        generation = peer.generation_config
        assert (generation.eos_token_id, generation.pad_token_id, generation.temperature) == ([2, 4], 0, 0.6)
        assert (ours.chat_template, ours.special_tokens_map) == (TEMPLATE, theirs.special_tokens_map)
        assert ours.all_special_tokens == theirs.all_special_tokens
        assert ours(CHATS[0]) == theirs(CHATS[0])


def test_a_run_that_borrows_only_the_tokenizer_claims_no_context_but_its_own(parent, tmp_path):
    data = write(tmp_path / "a.jsonl", json_lines(CHATS))
    octavo.train(tuning(parent, data, steps=1), tmp_path / "child")
    config = tuning(parent, data, steps=1, init_from=None, **{"data.tokenizer": tmp_path / "child"})
    out = export(octavo.train(config, tmp_path / "fresh"), tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["max_position_embeddings"] == 32


def transformers_loss(folder, text):
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids])
    return ids.shape[1] - 1, pytest.approx(
        load_peer(folder, dtype=torch.float32)(ids, labels=ids).loss.item(), abs=1e-4
    )


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_special_tokens_in_a_corpus_have_the_ids_and_the_loss_of_transformers(parent, name, tmp_path):
    text = "<|im_start|>ba<|eot|> ko<|im_end|><|im_start|>mi<|im_end|>"
    path = write(tmp_path / name, text if name == "a.txt" else json_lines([text]))
    score = octavo.evaluate(octavo.load(parent, seq_len=32), data=path)["data"]
    assert (score.tokens, score.loss) == transformers_loss(parent, text)


def test_training_sees_a_conversation_whole_in_any_kind_of_corpus(parent, tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "BATCH", 100)
    chats, theirs = sorted(set(CHATS)), transformers.AutoTokenizer.from_pretrained(parent)
    data, tokenizer = write(tmp_path / "a.jsonl", json_lines(chats)), Tokenizer.load(parent)
    corpus = octavo.prepare(data, tmp_path / "corpus", tokenizer=parent, keep_leaks=True)

    def documents(split):
        """What the model reads and predicts of each, in one window over the whole split."""
        layout = Layout(len(split.stream), 0, tokenizer.start_id, tokenizer.end_id)
        inputs, targets = layout.batch(scoring_windows(split, layout, np.array([0]), 0))
        starts = np.flatnonzero(inputs.positions[0] == 0)[1:]
        read, predicted = (np.split(np.asarray(ids[0]), starts) for ids in (inputs.tokens, targets))
        return [(a.tolist(), b.tolist()) for a, b in zip(read, predicted, strict=True)]

    expected = sorted((ids[:-1], ids[1:]) for ids in theirs(chats).input_ids)
    splits = corpus.sources["corpus"].splits.values()
    assert sorted(document for split in splits for document in documents(split)) == expected
    for path in (data, tmp_path / "corpus"):
        assert sorted(documents(open_unsplit(octavo.DataConfig(path=path), tokenizer))) == expected

    # A mixture of prepared corpora turns their ids back into text, to search it for leaks.
    texts = [passage.text for _, passage in mixing._decoded(corpus.sources["corpus"], SPLITS, tokenizer, Meter())]
    assert sorted("<|im_start|>" + text + "<|im_end|>" for text in texts) == chats

    (tmp_path / "corpus/corpus.train.inner_ends.npy").unlink()
    with pytest.raises(octavo.UserError, match="damaged"):
        read_corpus(tmp_path / "corpus")


@pytest.mark.slow
def test_smollm2_instruct_scores_its_own_chat_format_as_transformers_does(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = from_the_hub(name)
    messages = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Blue."}]
    text = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(messages, tokenize=False)
    score = octavo.evaluate(model, data=write(tmp_path / "a.txt", text))["data"]
    assert (score.tokens, score.loss) == transformers_loss(name, text)


def test_a_stored_run_of_format_1_resumes_on_special_tokens_that_are_spelt_out(tmp_path):
    """Its text also has a character that its tokenizer drops. The losses are those of an unbroken run of format 1."""
    folder = as_folder(shutil.copytree(ROOT / "tests/stored/run-v1-special", tmp_path / "run"))
    config = override(octavo.load(folder).run.config, {"data.path": ROOT / "tests/stored/run-v1-special.txt"})
    model = octavo.train(config, folder)
    losses = {r["step"]: r["validation/loss"] for r in read_metrics(folder) if "validation/loss" in r}
    assert losses == pytest.approx({10: 3.13249, 20: 3.10019}, abs=1e-4)
    assert octavo.evaluate(folder, data=write(tmp_path / "a.txt", "ba<s>ba"), format="text")["data"].tokens == 5
    assert model.tokenizer.encode_prompt("<s>b") == [0, 3]
