"""The dashboards, read back from the server that `tensorboard --logdir` starts."""

import dataclasses
import io
import itertools
import json
import re
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import numpy as np
import pytest
from etils import epath
from PIL import Image, ImageDraw
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from lm_core.runs import load_picture as picture
from lm_core.runs.dashboard import opening, scalars_and_pictures
from lm_core.runs.folder import read_metrics
from lm_core.runs.summaries import Summaries
from tests.browser import LAPTOP, chromium

IN_USE = "at a glance/1b. % of experts in use, worst layer"


@pytest.fixture(scope="module")
def address(mlp_run, moe_run, tmp_path_factory):
    """A server of three runs. In `collapsed`, the last of 48 layers sends all tokens to 8 of its 128 experts."""
    logdir = tmp_path_factory.mktemp("logs")
    shutil.copytree(mlp_run.run.folder, logdir / "mlp")
    shutil.copytree(moe_run.run.folder, logdir / "moe")
    (logdir / "collapsed").mkdir()
    config = dataclasses.replace(moe_run.run.config, eval_every=7, log_every=3, checkpoint_seconds=1.0)
    summaries = Summaries(epath.Path(logdir / "collapsed"), config.to_json(), 0, lambda: None)
    load = [[1 / 128] * 128] * 47 + [[1 / 8] * 8 + [0] * 120]
    for record in read_metrics(moe_run.run.folder):
        more = {"experts/load": load, "experts/layers": [*range(48)], "attention/max_logit/layer_2": 5.0}
        summaries.write(record["step"], record | more)
    summaries.close()

    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen([*command, "--load_fast=false"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
            deadline = time.monotonic() + 60
            while not all(
                run in ask(url, "scalars/tags") and len(ask(url, f"scalars/scalars?tag=tokens&run={run}")) == 6
                for run in ("mlp", "moe", "collapsed")
            ):
                assert time.monotonic() < deadline
                time.sleep(0.2)
            yield url
        finally:
            server.kill()


def ask(address, path, body=None):
    headers = {"Content-Type": "text/plain"}
    request = urllib.request.Request(f"{address}/data/plugin/{path}", body and json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=60) as reply:
        return json.load(reply) if "json" in reply.headers["Content-Type"] else reply.read().decode()


def test_hparams_opens_on_the_settings_and_losses_that_matter(address):
    experiment = ask(address, "hparams/experiment", {"experimentName": ""})
    settings = [column["name"] for column in experiment["hparamInfos"]]
    assert settings[:4] == ["1. model.type", "4. optimizer.learning_rate", "6. batch_size", "7. data.path"]
    assert {"model.hidden_dim", "3. model.num_experts"} <= set(settings)
    assert not {"eval_every", "log_every", "checkpoint_seconds"} & set(settings)
    metrics = [metric["name"]["tag"] for metric in experiment["metricInfos"]]
    assert metrics[:3] == ["at a glance/1. train loss", IN_USE, "at a glance/2. validation loss"]


def test_hparams_has_the_final_metrics_and_repeats_only_the_losses(address, moe_run):
    query = {"experimentName": "", "allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 10}
    rows = {row["name"]: row for row in ask(address, "hparams/session_groups", query)["sessionGroups"]}
    final = {metric["name"]["tag"]: metric["value"] for metric in rows["moe"]["metricValues"]}
    last = read_metrics(moe_run.run.folder)[-1]
    logged = {name: value for name, value in last.items() if np.isscalar(value) and name not in ("step", "time")}
    first = {"at a glance/1. train loss": last["train/loss"], "at a glance/2. validation loss": last["validation/loss"]}
    assert 0 < final.pop(IN_USE) <= 100
    assert final == pytest.approx(logged | first)


def test_a_list_of_parts_is_one_column_and_its_settings_have_their_own():
    part = {"type": "ZLoss", "coefficient": 0.5, "unset": None}
    override = {"type": "Override", "layers": [0, 2], "expert": {"type": "ReLU2"}}
    hparams = opening({"losses": [part], "model": {"overrides": [override]}, "none": []}).value[0]
    columns = parse_session_start_info_plugin_data(hparams.metadata.plugin_data.content).hparams
    assert {name: value.string_value or value.number_value for name, value in columns.items()} == {
        "losses": "[ZLoss(coefficient=0.5)]",
        "losses.0.type": "ZLoss",
        "losses.0.coefficient": 0.5,
        "model.overrides": "[Override(layers=[0, 2], expert=ReLU2())]",
        "model.overrides.0.type": "Override",
        "model.overrides.0.layers": "[0, 2]",
        "model.overrides.0.expert.type": "ReLU2",
        "none": "[]",
    }


def test_every_chart_finds_its_curves(address):
    for chart in ask(address, "custom_scalars/layout")["category"][0]["chart"]:
        for pattern in chart["multiline"]["tag"]:
            found = ask(address, "custom_scalars/scalars?" + urllib.parse.urlencode({"run": "moe", "tag": pattern}))
            assert len(found["tag_to_events"]) == 1, pattern
    assert list(ask(address, "images/tags")["moe"]) == ["at a glance/3. expert load"]
    assert "attention/max_logit/layer_2" in ask(address, "scalars/tags")["collapsed"]


@pytest.mark.slow
def test_a_collapsed_router_is_on_a_laptops_first_screen(address):
    with chromium() as browser:
        page = browser.new_page(viewport=LAPTOP)
        page.goto(address, timeout=120_000)
        card = page.locator("card-view", has_text="experts in use")
        card.get_by_text("6.25").first.wait_for(timeout=120_000)  # 8 of 128 experts, in the table under the chart.
        for chart in (card, page.locator("card-view", has_text="train loss")):
            box = chart.locator("line-chart").bounding_box()
            assert box["y"] + box["height"] <= LAPTOP["height"]
            assert box["x"] + box["width"] <= LAPTOP["width"]


@pytest.mark.parametrize("seed", range(5))
def test_experts_in_use_counts_those_that_share_the_load_in_the_worst_layer(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(2, 40, size=4)
    used = rng.integers(1, counts + 1)
    load = [
        [*rng.permutation([1 / m] * m + [0] * (n - m)), *[-1] * (40 - n)] for m, n in zip(used, counts, strict=True)
    ]
    [value] = scalars_and_pictures({"experts/load": load}).value
    assert (value.tag, value.simple_value) == (IN_USE, pytest.approx(100 * min(used / counts)))


def test_the_projector_has_a_label_for_each_vector(address, moe_run):
    [embedding] = ask(address, "projector/info?run=moe")["embeddings"]
    labels = ask(address, "projector/metadata?run=moe&name=tokens").splitlines()
    assert embedding["tensorShape"] == [len(labels), 16] == [moe_run.tokenizer.vocab_size, 16]
    assert labels[1:3] == ["␣", "a"]


@pytest.mark.filterwarnings("ignore:html5lib:DeprecationWarning")
def test_samples_stay_text():
    from tensorboard.plugins.text.text_plugin import text_array_to_html

    [value] = scalars_and_pictures({"samples": ["**a**\n\n<img src=x>\r![b](c)", "# d"]}).value
    html = text_array_to_html(np.array(value.tensor.string_val[0]), enable_markdown=True)
    assert set(re.findall(r"<(\w+)", html)) == {"pre", "code", "hr"}


@pytest.fixture
def draw(monkeypatch):
    """Returns a record's load picture, and the box of each text that was written on it."""
    written, write = [], ImageDraw.ImageDraw.text

    def spy(self, position, text, fill, font, anchor):
        written.append((text, self.textbbox(position, text, font, anchor)))
        write(self, position, text, fill, font, anchor)

    def draw(record):
        image = scalars_and_pictures(record | {"validation/loss": 1.0}).value[-1].image
        return Image.open(io.BytesIO(image.encoded_image_string)), written[::2]  # Bold text is written twice.

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", spy)
    return draw


def middle(box):
    return (box[0] + box[2]) // 2, (box[1] + box[3]) // 2


def test_a_cell_lies_under_its_layers_and_experts_numbers_and_has_its_colour_in_the_key(draw):
    load = [[1 / 4] * 4 + [-1] * 4, [0, 1, 0, 0, 0, 0, 0, 0], [1 / 16] * 4 + [1 / 4] * 2 + [1 / 8] * 2]
    image, texts = draw({"experts/load": load, "experts/layers": [1.0, 2.9999998, 7.0]})
    rows = {text: middle(box)[1] for text, box in texts if box[2] < picture.LEFT and text.isdigit()}
    columns = {text: middle(box)[0] for text, box in texts if box[3] < picture.TOP and text.isdigit()}
    key = {text: image.getpixel((middle(box)[0], box[1] - 20)) for text, box in texts[-7:]}
    assert (list(rows), list(columns), len(set(key.values()))) == (["1", "3", "7"], list("01234567"), 7)

    def colour(layer, expert):
        return image.getpixel((columns[str(expert)], rows[str(layer)] - 25))

    cells = {(1, 0): "even", (3, 0): "none", (3, 1): "8x", (7, 0): "1/2", (7, 4): "2x", (7, 7): "even"}
    assert [colour(*cell) for cell in cells] == [key[name] for name in cells.values()]
    assert colour(1, 5) == (255, 255, 255)  # That layer has no such expert.


@pytest.mark.parametrize(("layers", "experts"), [(1, 2), (12, 8), (32, 11), (48, 128), (94, 512)])
def test_the_pictures_labels_fit_and_do_not_touch(draw, layers, experts):
    image, texts = draw({"experts/load": np.eye(experts)[np.zeros(layers, int)].tolist()})
    assert {"layer", "expert", "0", "none", "even"} <= {text for text, _ in texts}
    for text, (left, top, right, bottom) in texts:
        assert 0 <= left < right < image.width, text
        assert 0 <= top < bottom < image.height, text
    for (first, a), (second, b) in itertools.combinations(texts, 2):
        assert max(a[0] - b[2], b[0] - a[2], a[1] - b[3], b[1] - a[3]) > 1, (first, second)
