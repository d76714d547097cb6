import dataclasses
import json
import random

import pytest

import octavo
from lm_core.inference import decoding, sampling
from octavo.tasks import evaluate_tasks
from tests.helpers import made_up_words
from tests.test_tasks import plain_likelihood, write_items

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance

from octavo.lm_eval import OctavoLM


def ask(model, kind, *arguments):
    return getattr(OctavoLM(model), kind)([Instance(kind, {}, args, index) for index, args in enumerate(arguments)])


@pytest.mark.slow
def test_the_harness_command_agrees_with_eval(command, moe_run, tmp_path, monkeypatch):
    rng, words = random.Random(0), sorted(set(made_up_words(200)))
    items = [{"context": word, "choices": rng.sample(words, 3), "gold": rng.randrange(3)} for word in words[:40]]
    path = write_items(tmp_path / "words.jsonl", items)
    task = {
        "task": "words",
        "custom_dataset": "LOADER",
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{context}}",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "words.yaml").write_text(json.dumps(task).replace('"LOADER"', "!function words.load"))
    loader = f"import datasets\ndef load(**_):\n    return {{'test': datasets.Dataset.from_list({items})}}\n"
    (tmp_path / "words.py").write_text(loader)
    monkeypatch.chdir(tmp_path)
    flags = [f"--model_args=model={moe_run.run.folder}", "--tasks=words.yaml", "--output_path=out"]
    status, _, errors = command("lm_eval", "--model=octavo", *flags)
    assert status == 0, errors
    theirs = json.loads(next(tmp_path.glob("out/**/results*.json")).read_text())["results"]["words"]
    ours = evaluate_tasks(moe_run, path)["words"]
    assert [theirs[f"{name},none"] for name in ("acc", "acc_stderr", "acc_norm")] == pytest.approx(
        [ours.accuracy, ours.standard_error, ours.normalised_accuracy]
    )


def test_likelihoods_come_with_whether_they_are_greedy(moe_run):
    greedy = moe_run.sample("ba", max_tokens=12, temperature=0).samples[0].text
    answers = ask(moe_run, "loglikelihood", ("ba", greedy), ("ba", "kk"))
    tokenizer = moe_run.tokenizer
    expected = [
        plain_likelihood(moe_run, tokenizer.encode_prompt("ba"), ids) for ids in tokenizer.encode([greedy, "kk"])
    ]
    assert answers == [
        (pytest.approx(score, rel=1e-5), wanted) for (score, _), wanted in zip(expected, (1, 0), strict=True)
    ]


def test_rolling_likelihood_is_the_loss_of_eval(moe_run, tmp_path):
    text = " ".join(made_up_words(20))[:48]
    (tmp_path / "a.txt").write_text(text)
    nats = octavo.evaluate(moe_run, data=tmp_path / "a.txt")["data"].nats
    assert ask(moe_run, "loglikelihood_rolling", ("",), (text,)) == pytest.approx([0, -nats], rel=1e-5)


def test_generation_is_greedy_and_ends_before_the_first_stop(moe_run):
    text = moe_run.sample("ba", max_tokens=12, temperature=0).samples[0].text
    stops = [text[5:], text[3:5]]
    options = {"max_gen_toks": 12, "do_sample": False}
    answers = ask(moe_run, "generate_until", ("ba", options), ("ba", options | {"until": stops}))
    assert answers == [text, text[: min(map(text.index, stops))]]


@pytest.mark.parametrize("name", ["max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens"])
def test_every_name_of_the_token_limit_is_accepted(moe_run, name):
    expected = moe_run.sample("ba", max_tokens=3, temperature=0).samples[0].text
    assert ask(moe_run, "generate_until", ("ba", {name: 3})) == [expected]


def test_until_stops_the_model_and_not_only_its_text(moe_run, monkeypatch):
    endless, drawn = dataclasses.replace(moe_run, stop_ids=(99,)), []
    text = endless.sample("ba", max_tokens=6, temperature=0).samples[0].text

    def counting(*arguments, **options):
        for tokens in decoding.decode(*arguments, **options):
            drawn.append(tokens.shape[1])
            yield tokens

    monkeypatch.setattr(sampling, "decode", counting)
    answers = ask(endless, "generate_until", ("ba", {"until": [text[2:]], "max_tokens": 200}))
    assert answers == [text.partition(text[2:])[0]]
    assert sum(drawn) <= 6 + sampling.STREAMING_CHUNK
