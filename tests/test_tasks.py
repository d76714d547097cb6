import dataclasses
import json
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers

from lm_core.data.tokenizer import END, Tokenizer, byte_pair_tokenizer, word_tokenizer
from lm_core.inference.accuracy import known_items
from lm_core.inference.likelihood import Request, encode_request, likelihoods
from lm_core.inference.tasks import read_task, read_tasks
from lm_core.model import Inputs
from octavo import UserError
from octavo.exporting import export
from octavo.tasks import evaluate_tasks
from tests.helpers import logits, made_up_words


def write_items(path, items):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(item) + "\n" for item in items))
    return path


def next_token(model, history):
    """The log-probabilities after `history`, from a forward pass of that alone."""
    lookback = model.config.lookback
    if lookback:
        history = ([model.tokenizer.start_id] * lookback + history)[-lookback - 1 :]
    padded = history + [0] * (lookback + model.seq_len - len(history))
    row = logits(model.config, model.variables, Inputs.of(jnp.array([padded])))[0]
    return np.asarray(jax.nn.log_softmax(row))[len(history) - 1 - lookback]


def plain_likelihood(model, context, continuation):
    """As lm-evaluation-harness scores: what does not fit the window is dropped from the left."""
    tokens = context + continuation
    start = 0 if model.config.lookback else max(0, len(tokens) - 1 - model.seq_len)
    steps = [(next_token(model, tokens[start:at]), tokens[at]) for at in range(len(context), len(tokens))]
    return sum(row[token] for row, token in steps), all(row.argmax() == token for row, token in steps)


@pytest.mark.parametrize(("run", "longest"), [("moe_run", 16), ("mlp_run", 150)])
def test_packed_likelihoods_equal_a_forward_pass_for_each_token(run, longest, request):
    model, rng = request.getfixturevalue(run), random.Random(0)

    def tokens(count):
        return [rng.randrange(1, model.tokenizer.vocab_size) for _ in range(count)]

    lengths = [(rng.randrange(30), rng.randint(1, 8)) for _ in range(30)] + [(0, longest), (40, longest), (3, 0)]
    requests = [Request([model.tokenizer.start_id, *tokens(before)], tokens(after)) for before, after in lengths]
    requests += [Request(r.context, [int(next_token(model, r.context[-16:]).argmax())]) for r in requests[:3]]
    expected, is_greedy = zip(*(plain_likelihood(model, *r) for r in requests), strict=True)
    result = likelihoods(model, requests, check_greedy=True, batch_size=4)
    np.testing.assert_allclose(result.log_probabilities, expected, rtol=1e-5, atol=1e-5)
    assert result.is_greedy.tolist() == list(is_greedy)
    assert 4 <= sum(is_greedy) < len(requests)


def test_a_continuation_longer_than_the_window_keeps_half_a_window_of_context(moe_run):
    context, continuation = encode_request(moe_run.tokenizer, "bada ko", " " + " ".join(made_up_words(9))[:36])
    parts = [(context + continuation[:at], continuation[at : at + 8]) for at in range(0, len(continuation), 8)]
    expected = sum(plain_likelihood(moe_run, *part)[0] for part in parts)
    assert likelihoods(moe_run, [Request(context, continuation)])[0] == pytest.approx([expected], rel=1e-5)


def test_context_and_continuation_are_tokenized_together():
    tokenizer = byte_pair_tokenizer(["the cat sat"] * 9, 300)
    start, (the, cat) = tokenizer.start_id, tokenizer.encode(["the cat"])[0]
    assert encode_request(tokenizer, "the ", "cat") == encode_request(tokenizer, "the", " cat") == ([start, the], [cat])
    assert encode_request(tokenizer, "", "the cat") == ([start], [the, cat])
    assert encode_request(tokenizer, "th", "e") == ([start], [the])


def test_a_tokenizer_that_appends_an_end_token_scores_tasks_as_one_that_does_not(moe_run, tmp_path):
    folder, words = export(moe_run, tmp_path / "model"), sorted(set(made_up_words(60)))
    items = [{"context": word, "choices": ["k" + words[n], "a" + words[n]], "gold": 0} for n, word in enumerate(words)]
    task = write_items(tmp_path / "a.jsonl", items)
    expected = evaluate_tasks(folder, task)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    plain = backend.encode("ba ko").ids
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"{END} $A {END}", special_tokens=[(END, 0)])
    backend.save(str(folder / "tokenizer.json"))
    assert evaluate_tasks(folder, task) == expected
    assert encode_request(Tokenizer.load(folder), "ba", " ko") == (plain[:3], plain[3:])


def test_accuracy_and_its_error_have_worked_values(mlp_run, tmp_path):
    """The model draws "a" half of the time and "o" a quarter, whatever came before."""
    variables, ids = jax.tree.map(jnp.zeros_like, mlp_run.variables), mlp_run.tokenizer.encode(["ao"])[0]
    chances = np.full(mlp_run.tokenizer.vocab_size, 0.25 / (mlp_run.tokenizer.vocab_size - 2), np.float32)
    chances[ids] = 0.5, 0.25
    variables["params"]["head"]["bias"] = jnp.log(chances)
    items = [
        {"context": "b", "choices": ["o", "a"], "gold": 1},  # Right both ways.
        {"context": "b", "choices": ["o", "aaa"], "gold": 1},  # Right only a character at a time.
        {"context": "b", "choices": ["b", "a", "o", "k"], "gold": 0},  # Wrong.
        {"sentence_good": "ao", "sentence_bad": "oa"},  # A tie.
    ]
    model = dataclasses.replace(mlp_run, variables=variables)
    score = evaluate_tasks(model, write_items(tmp_path / "mine.jsonl", items))["mine"]
    error = math.sqrt((0.625**2 + 2 * 0.375**2 + 0.125**2) / 3 / 4)
    assert dataclasses.astuple(score) == pytest.approx((0.375, error, 0.625, error, 0.4375, 4, 0))


def test_public_files_get_the_prompts_of_the_harness(tmp_path):
    write_items(tmp_path / "piqa/valid.jsonl", [{"goal": "Dry it", "sol1": "sun", "sol2": "rain"}] * 2)
    (tmp_path / "piqa/valid-labels.lst").write_bytes(b"\xef\xbb\xbf0\r\n1\r\n\r\n")
    write_items(tmp_path / "arc.jsonl", [{"query": "Question: Why?", "choices": ["a", "b", "c"], "gold": "2"}])
    for name in "ba":
        write_items(tmp_path / f"blimp/{name}.jsonl", [{"sentence_good": name, "sentence_bad": "x", "UID": name}])
    tasks = read_tasks([tmp_path / "piqa/valid.jsonl", tmp_path / "arc.jsonl", tmp_path / "blimp"])
    assert {task.name: [item[:3] for item in task.items] for task in tasks} == {
        "piqa_valid": [("Question: Dry it\nAnswer:", ["sun", "rain"], gold) for gold in (0, 1)],
        "arc": [("Question: Why?\nAnswer:", ["a", "b", "c"], 2)],
        "blimp": [("", ["a", "x"], 0), ("", ["b", "x"], 0)],
    }
    (tmp_path / "piqa/valid-labels.lst").write_text("0\n")
    with pytest.raises(UserError, match=r"1 labels, but valid.jsonl has 2"):
        read_task(tmp_path / "piqa")
    with pytest.raises(UserError, match="Two tasks are named 'arc'"):
        read_tasks([tmp_path / "arc.jsonl"] * 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"context": "a"', "not JSON"),
        ("[1]", "not a JSON object"),
        ('{"text": "a"}', r"has text \(str\)"),
        ('{"context": "a", "choices": ["b", "c"], "gold": 2}', "from 0 to 1, not 2"),
        ('{"context": "a", "choices": ["b", "c"], "gold": -1}', "not -1"),
        ('{"context": "a", "choices": ["b", "c"], "gold": true}', "not True"),
        ('{"context": "a", "choices": ["b"], "gold": 0}', "two choices"),
        ('{"sentence_good": "", "sentence_bad": "a"}', "not empty"),
        ('{"sentence_good": "\\ud83d", "sentence_bad": "a"}', "surrogate"),
    ],
)
def test_a_bad_item_is_named_by_file_and_line(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text('{"sentence_good": "a\u2028", "sentence_bad": "b"}\n\n' + line, "utf-8")
    with pytest.raises(UserError, match=f"a.jsonl, line 3.*{message}"):
        read_task(tmp_path / "a.jsonl")


def test_the_command_refuses_unknown_characters_or_counts_them(command, mlp_run, tmp_path):
    pairs = [{"sentence_good": good, "sentence_bad": "kkkk"} for good in ("bada", "lémo", "nori")]
    first, second = write_items(tmp_path / "a.jsonl", pairs), write_items(tmp_path / "b.jsonl", pairs[:1])
    arguments = "eval", f"--model={mlp_run.run.folder}", f"--task={first}", f"--task={second}"
    status, _, errors = command(*arguments)
    assert status == 2
    assert "a.jsonl, line 2: the vocabulary has no ['é']. 1 of 3 items" in errors
    scores = json.loads(command(*arguments, "--skip_unknown", "--json")[1])
    assert {name: (s["accuracy"], s["items"], s["skipped"]) for name, s in scores.items()} == {
        "a": (1, 2, 1),
        "b": (1, 1, 0),
    }
    output = command(*arguments, "--skip_unknown", "--split=test")[1]
    assert "2 (+1 skipped)" in output
    assert "perplexity" in output


def test_a_choice_with_an_unknown_word_is_never_scored(tmp_path):
    items = [{"context": "rare", "choices": ["the cat", other], "gold": 0} for other in ("cat the", "the yak")]
    task, tokenizer = read_task(write_items(tmp_path / "a.jsonl", items)), word_tokenizer(["the cat"], 1)
    assert known_items(tokenizer, task, skip_unknown=True) == task.items[:1]
    with pytest.raises(UserError, match=r"line 2: the vocabulary has no \['yak'\]"):
        known_items(tokenizer, task, skip_unknown=False)
