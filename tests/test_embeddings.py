import dataclasses
import itertools
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models

import octavo
from lm_core.data.spelling import label, spell
from lm_core.data.tokenizer import Tokenizer, byte_pair_tokenizer, character_tokenizer, word_tokenizer
from mlp_lm.embeddings import Embeddings
from octavo import neighbours, plot_embeddings
from octavo.config_files import override
from tests.helpers import made_up_words, snapshot


def with_table(model, tokenizer, table):
    variables = {"params": {"embedding": np.asarray(table, np.float32)}}
    config = dataclasses.replace(model.config, vocab_size=len(table))
    return dataclasses.replace(model, config=config, tokenizer=tokenizer, variables=variables)


def labels_of(figure):
    return {text.get_text(): text.get_window_extent() for text in figure.axes[0].texts}


def test_tokens_spell_their_text_whatever_the_tokenizer():
    text = "".join(map(chr, range(256))) + " да да да 🙂\ufffd"
    for tokenizer in (character_tokenizer(text), byte_pair_tokenizer([], 257), byte_pair_tokenizer([text] * 3, 300)):
        assert b"".join(spell(tokenizer, token) for token in tokenizer.encode([text])[0]) == text.encode()

    # As Mistral's: a mark for the space, bytes for what the vocabulary lacks, and a decoder that strips.
    entries = ["</s>", "▁the", "▁", "<0xD0>", "<0x0A>", "\u202e"]
    backend = tokenizers.Tokenizer(models.BPE({entry: id_ for id_, entry in enumerate(entries)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    mistral = Tokenizer(backend, "</s>", "</s>")
    assert [label(mistral, token) for token in range(6)] == ["</s>", "␣the", "␣", r"\xd0", r"\n", r"\u202e"]

    words = word_tokenizer(["cat cat dog"], 1)
    assert (label(words, 1), spell(words, 1)) == ("cat", b" cat")


def test_neighbours_go_by_angle_and_leave_out_padding(mlp_run):
    table = [[0, 0], [1, 0], [30, 40], [0.8, 0.6], [-2, 0], [1, 0]]
    model = with_table(mlp_run, character_tokenizer("abcd"), table)
    found = neighbours(model, "a")["a"]
    assert [(other.token, other.id) for other in found] == [("c", 3), ("b", 2), ("<|endoftext|>", 0), ("d", 4)]
    assert [other.similarity for other in found] == pytest.approx([0.8, 0.6, 0, -1])
    assert neighbours(model, [1], count=2) == {"a": found[:2]}


def test_a_token_is_found_as_typed_or_as_labelled(mlp_run):
    tokenizer = byte_pair_tokenizer([" c"] * 99 + [" ca"] * 9 + [" cat"], 260)
    embeddings = Embeddings(with_table(mlp_run, tokenizer, np.ones((260, 2))))
    for typed, texts in {"cat": [" cat"], " cat": [" cat"], "␣cat": [" cat"], r"\n": ["\n"], "c": ["c", " c"]}.items():
        assert [[id_] for id_ in embeddings.find(typed)] == tokenizer.encode(texts)
    with pytest.raises(octavo.UserError, match=r"not one token.*␣cat"):
        embeddings.find("cats")


def test_the_plot_shows_two_dimensions_or_the_principal_components(mlp_run):
    table = np.random.default_rng(0).normal(size=(27, 5)) * [[1, 3, 1, 2, 1]]
    embeddings = Embeddings(with_table(mlp_run, character_tokenizer("abcdefghijklmnopqrstuvwxyz"), table))
    np.testing.assert_allclose(embeddings.project((4, 0)).points, table[:, [4, 0]], rtol=1e-6)
    unit = table / np.linalg.norm(table, axis=1, keepdims=True)
    left, values, _ = np.linalg.svd(unit - unit.mean(axis=0), full_matrices=False)
    projection = embeddings.project()
    np.testing.assert_allclose(abs(projection.points), abs(left * values)[:, :2], atol=1e-4)
    assert f"{values[0] ** 2 / sum(values**2):.0%}" in projection.axes[0]


def test_vowels_cluster_in_makemores_model(tmp_path):
    """On the built-in names, and for a fifth of its steps."""
    changes = {"data.path": "builtin:names", "steps": 40_000, "log_every": 40_000}
    embeddings = Embeddings(octavo.train(override(octavo.load_config("makemore"), changes), tmp_path))
    vowels, others = (
        embeddings.directions[[*map(embeddings.labels.index, letters)]] for letters in ("aeiou", "bcdlmnrst")
    )
    among, across = (vowels @ vowels.T)[np.triu_indices(5, 1)], vowels @ others.T
    assert among.mean() > across.mean() + 0.3


def test_thousands_of_tokens_get_labels_that_do_not_overlap(mlp_run):
    tokenizer = word_tokenizer(made_up_words(6000), 1)
    model = with_table(mlp_run, tokenizer, np.random.default_rng(0).normal(size=(tokenizer.vocab_size, 8)))
    figure = plot_embeddings(model, near=3000, count=3, max_labels=120)
    boxes = labels_of(figure)
    assert len(boxes) == 120
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes.values(), 2))
    ((token, others),) = neighbours(model, 3000, count=3).items()
    assert {token, *(other.token for other in others)} <= boxes.keys()


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_any_token_stays_text_and_a_plot_replaces_an_earlier_one(mlp_run, tmp_path, suffix):
    words = ["$x$", r"$\broken{$", "_under", "--><script>", "да", "\U0010fffd", "𓀀"]
    model = with_table(mlp_run, word_tokenizer(words, 1), np.random.default_rng(0).normal(size=(9, 2)))
    for _ in range(2):
        figure = plot_embeddings(model, tmp_path / f"plot{suffix}", title=r"$\broken{$ 𓀀")
    assert len(labels_of(figure)) == 9
    assert {*words[:5], r"\U0010fffd"} <= labels_of(figure).keys()
    if suffix == ".svg":
        assert not ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}script")


def test_the_command(command, mlp_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = f"--model={mlp_run.run.folder}"
    found = neighbours(mlp_run, ["a", "b"], count=3)
    printed = json.loads(command("embeddings", model, "--near=a", "--near=b", "--count=3", "--json")[1])
    assert printed == {token: [other._asdict() for other in others] for token, others in found.items()}
    assert len(json.loads(command("embeddings", model, "--json")[1])) == mlp_run.tokenizer.vocab_size
    assert f"{found['a'][0].similarity:.3f}" in command("embeddings", model, "--near", "a")[1]
    assert not list(tmp_path.iterdir())
    assert command("embeddings", model, "--dims", "0", "1")[:2] == (0, "")
    assert (tmp_path / "embeddings.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "photo.png").write_bytes(b"\x89PNG mine")
    before = snapshot(tmp_path)
    for flags, message in [
        (["--out=photo.png"], "not an earlier report"),
        (["--out=plot.jpg"], ".png or .svg"),
        (["--dims", "0", "4"], "from 0 to 3"),
        (["--near=ba"], "not one token"),
        (["--near=a", "--count=0"], "count must be positive"),
    ]:
        status, output, errors = command("embeddings", model, *flags)
        assert (status, output, snapshot(tmp_path)) == (2, "", before)
        assert message in errors
