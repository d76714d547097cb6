"""`octavo routing` from text files to the page. test_routing_page.py opens it in a browser."""

import dataclasses
import html
import json
import os
from dataclasses import dataclass
from html.parser import HTMLParser

import jax.numpy as jnp
import numpy as np
import pytest

import octavo
from lm_core.data.prepare import prepare_corpus
from lm_core.data.tokenizer import byte_pair_tokenizer
from lm_core.model import NO_DOMAIN
from moe_lm.analysis import RoutingReport
from moe_lm.analysis.routes import Routes
from moe_lm.analysis.statistics import routing_figures
from moe_lm.routers import Router, Routing
from octavo import routing_report
from octavo.commands.routing import name_domains
from octavo.config_files import override
from tests.helpers import init, snapshot, tiny

BYTES = byte_pair_tokenizer([], 257)
MARKUP = '</script><!--<img src=x onerror="document.title=1">{{ 7*7 }}'
NAMES = [MARKUP, "$x$", "_hidden", "Русский 🙂", "items"]
TEXT = f"é🙂 да\n{MARKUP}\t&amp;"


@dataclass(frozen=True, kw_only=True)
class Planted(Router):
    """Layer 0 routes by the token, layer 1 by the domain, and layer 2 by the position. k is 3, whatever top_k is."""

    def route(self, layer, x, inputs, mode):
        by = {"layer_0": inputs.tokens, "layer_1": inputs.domains[:, None], "layer_2": inputs.positions // 2}
        first = jnp.broadcast_to(by[layer.path[0]], inputs.tokens.shape)
        experts = jnp.stack([first, first + 1, first + 2], axis=-1) % layer.num_experts
        return Routing(experts, jnp.broadcast_to(jnp.array([0.5, 0.3, 0.2]), experts.shape), jnp.zeros(()), {})


@pytest.fixture(scope="module")
def planted(moe_run):
    """A byte-level model of planted routers, as if trained on a mixture of `left` and `right`."""
    config = tiny(router=Planted(), num_layers=3, vocab_size=257)
    model = dataclasses.replace(moe_run, config=config, variables=init(config), tokenizer=BYTES)
    return trained_on(model, ("left=gone.txt", "right=gone.txt"))


def trained_on(model, path):
    run = dataclasses.replace(model.run, config=override(model.run.config, {"data.path": path}))
    return dataclasses.replace(model, run=run)


def write(folder, texts):
    paths = {name: folder / f"{number}.txt" for number, name in enumerate(texts)}
    for name, path in paths.items():
        path.write_text(texts[name], encoding="utf-8")
    return paths


def test_planted_routers_give_the_worked_figures(planted, tmp_path):
    text = "abcdefgh" * 400
    figures = routing_report(planted, write(tmp_path, {"right": text, "left": text})).figures
    assert figures["top_k"] == 3
    assert figures["domains"]["right"] == {"tokens": 3200, "available_tokens": 3200, "id": 1}
    by_token, by_domain, by_position = figures["layers"]
    for layer, expected in ((by_token, [3, 0]), (by_domain, [0, 1])):
        assert [layer["information"][name]["bits"] for name in ("token", "domain_given_token")] == expected
    assert by_domain["shares"]["any_choice"]["right"] == [0, 1 / 3, 1 / 3, 1 / 3, 0, 0, 0, 0]
    assert by_token["characteristic_tokens"][BYTES.encode(["c"])[0][0] % 8][0]["token"] == "c"
    # A window of 16 has 15 pairs, and 8 agree. The first window opens with the start token, which is no text.
    assert by_position["repeats"]["first_choice"]["rate"] == (200 * 8 - 1) / (200 * 15 - 1)


def test_neighbours_never_span_two_documents_and_a_new_domain_has_no_id(planted, tmp_path):
    path = write(tmp_path, {"new": "a\nbb\n" * 50})["new"]
    figures = routing_report(planted, {"new": f"{path},format=list"}).figures
    assert figures["domains"]["new"] == {"tokens": 150, "available_tokens": 150, "id": NO_DOMAIN}
    assert figures["layers"][0]["repeats"]["first_choice"]["rate"] == 1


def test_a_domain_is_read_as_its_source_was_and_keeps_its_id_in_a_prepared_mixture(planted, text_file, tmp_path):
    path = tmp_path / "maths.jsonl"
    path.write_text('{"question": "Why?", "answer": "So."}\n' * 3)
    model = trained_on(planted, (f"left={text_file}", f"maths={path},field=answer"))
    domains = routing_report(model, {"maths": path, "asked": f"{path},field=question"}).figures["domains"]
    assert [(domain["tokens"], domain["id"]) for domain in domains.values()] == [(9, 1), (12, NO_DOMAIN)]

    mixture = octavo.DataConfig(path=(f"left={text_file}", f"right={text_file}"), tokenizer="byte")
    prepare_corpus(mixture, str(tmp_path / "corpus"))
    figures = routing_report(trained_on(planted, tmp_path / "corpus"), {"right": text_file}).figures
    assert figures["layers"][1]["load"][1] == 1


def test_the_cap_samples_the_whole_text_at_any_batch_size(planted, tmp_path):
    data = write(tmp_path, {"long": "a" * 8000 + "b" * 8000})
    figures = routing_report(planted, data, max_tokens=320).figures
    assert 300 < figures["domains"]["long"]["tokens"] <= 320
    assert sorted(figures["layers"][0]["load"])[-2:] == pytest.approx([0.5, 0.5], abs=0.01)
    assert routing_report(planted, data, max_tokens=320, batch_size=3).figures == figures


def test_the_excerpt_is_the_text_in_whole_characters(planted, tmp_path):
    report = routing_report(planted, write(tmp_path, {"short": TEXT + "\x1b", "long": "🙂" * 999}), layers=[-1, 0])
    assert report.layers == [0, 2]
    pieces = report.excerpts["short"]
    assert "".join(piece["text"] for piece in pieces).rstrip("\n") == TEXT + r"\x1b"
    assert [token["label"] for token in pieces[1]["tokens"]] == [r"\xf0", r"\x9f", r"\x99", r"\x82"]
    assert {(piece["text"], len(piece["tokens"])) for piece in report.excerpts["long"]} == {("🙂", 4)}
    quiet = routing_report(planted, write(tmp_path, {"short": "secret"}), excerpt_tokens=0)
    assert quiet.excerpts == {"short": []}


def test_the_command_reads_the_validation_text_and_prints_the_same_figures(command, moe_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, before = f"--model={moe_run.run.folder}", snapshot(moe_run.run.folder)
    figures = json.loads(command("routing", model, "--json")[1])
    assert figures == routing_report(moe_run).figures
    assert figures["domains"]["validation"]["tokens"] == octavo.evaluate(moe_run, "validation")["validation"].tokens
    assert not list(tmp_path.iterdir())

    for _ in range(2):  # The second report replaces the first.
        status, output, _ = command("routing", model, "--layers", "all")
        assert status == 0
    assert f"{figures['layers'][0]['information']['token']['excess']:.3f}" in output
    assert os.listdir("routing") == ["index.html"]
    page = (tmp_path / "routing/index.html").read_text(encoding="utf-8")
    assert "It takes two domains" in page
    assert str(moe_run.run.folder.parent) not in page
    assert snapshot(moe_run.run.folder) == before


def test_domains_are_named_by_the_user_or_after_their_files():
    entries = ["a=x=y.txt", "data/b.txt", "c.jsonl,field=q", "year=2020/d.txt", "e/f=g.txt"]
    assert name_domains(entries) == {
        "a": "x=y.txt",
        "b": "data/b.txt",
        "c": "c.jsonl,field=q",
        "year": "2020/d.txt",
        "f=g": "e/f=g.txt",
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out=."], "not an earlier report"),
        (["--out=mine.txt"], "not a folder"),
        (["--out=page.png"], "Pass a folder or a .html"),
        (["--layers", "1"], "no layer 1"),
        (["--max_tokens=0"], "max_tokens"),
        (["--data", "a=mine.txt", "--data", "a=mine.txt"], "two domains named 'a'"),
        (["--data", "a="], "NAME=PATH"),
        (["--data", "a=nowhere.txt"], "nowhere.txt"),
    ],
)
def test_a_mistake_exits_with_2_and_changes_nothing(command, moe_run, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("index.html", "mine.txt"):
        (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    status, output, errors = command("routing", f"--model={moe_run.run.folder}", *flags)
    assert (status, output, snapshot(tmp_path)) == (2, "", before)
    assert message in errors


def test_a_model_without_experts_or_without_text_is_refused(mlp_run, moe_run):
    for model, message in [
        (mlp_run, "not a transformer"),
        (dataclasses.replace(moe_run, config=tiny(num_experts=1)), "dense"),
        (dataclasses.replace(moe_run, run=None), "--data"),
    ]:
        with pytest.raises(octavo.UserError, match=message):
            routing_report(model)


def test_a_page_of_64_experts_and_32_layers_is_small_and_keeps_names_as_text():
    rng = np.random.default_rng(0)
    tokens, choices = rng.integers(64, size=500), np.arange(8) * 8 + np.arange(32)[:, None]
    experts = ((tokens[:, None, None] + choices) % 64).astype(np.uint8)
    routes = Routes(tokens, np.ones(500, bool), experts, np.ones(experts.shape))
    sizes = {name: {"tokens": 500, "available_tokens": 500} for name in NAMES}
    figures = routing_figures(dict.fromkeys(NAMES, routes), 64, lambda token: MARKUP) | {"domains": sizes}
    page = RoutingReport(figures, [0, 15, 31], {}).html(MARKUP)
    assert len(page) < 400_000

    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(page)
    assert (tags.count("script"), tags.count("img")) == (1, 0)
    assert all(f"<bdi>{name}</bdi>" in html.unescape(page) for name in NAMES)
    assert 'class="heat"' in page
