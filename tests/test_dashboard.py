"""The dashboards, read back from the server that `tensorboard --logdir` starts."""

import io
import json
import re
import shutil
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest
from PIL import Image

from lm_core.runs.dashboard import load_picture, scalars_and_pictures
from lm_core.runs.folder import read_metrics


@pytest.fixture(scope="module")
def ask(mlp_run, moe_run, tmp_path_factory):
    logdir = tmp_path_factory.mktemp("logs")
    shutil.copytree(mlp_run.run.folder, logdir / "mlp")
    shutil.copytree(moe_run.run.folder, logdir / "moe")
    flags = [f"--logdir={logdir}", "--host=127.0.0.1", "--port=0", "--load_fast=false"]
    with subprocess.Popen(
        [sys.executable, "-m", "tensorboard.main", *flags], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))

            def get(path, body=None):
                headers = {"Content-Type": "text/plain"}
                request = urllib.request.Request(
                    f"{address}/data/plugin/{path}", body and json.dumps(body).encode(), headers
                )
                with urllib.request.urlopen(request, timeout=60) as reply:
                    return json.load(reply) if "json" in reply.headers["Content-Type"] else reply.read().decode()

            deadline = time.monotonic() + 60
            while not all(
                len(get(f"scalars/scalars?tag=tokens&run={run}") if run in get("scalars/tags") else ()) == 6
                for run in ("mlp", "moe")
            ):
                assert time.monotonic() < deadline
                time.sleep(0.2)
            yield get
        finally:
            server.kill()


def test_hparams_has_the_columns_of_both_models_and_their_final_metrics(ask, moe_run):
    experiment = ask("hparams/experiment", {"experimentName": ""})
    assert {"model.hidden_dim", "model.num_experts"} <= {column["name"] for column in experiment["hparamInfos"]}
    query = {"experimentName": "", "allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 10}
    rows = {row["name"]: row for row in ask("hparams/session_groups", query)["sessionGroups"]}
    final = {metric["name"]["tag"]: metric["value"] for metric in rows["moe"]["metricValues"]}
    assert final["validation/loss"] == pytest.approx(read_metrics(moe_run.run.folder)[-1]["validation/loss"])


def test_the_first_group_and_the_first_chart_show_both_losses(ask):
    assert sorted(ask("scalars/tags")["moe"])[:2] == ["at a glance/1. train loss", "at a glance/2. validation loss"]
    assert list(ask("images/tags")["moe"]) == ["at a glance/9. expert load"]
    chart = ask("custom_scalars/layout")["category"][0]["chart"][0]
    assert chart["multiline"]["tag"] == ["train/loss$", "validation/loss$"]


def test_the_projector_has_a_label_for_each_vector(ask, moe_run):
    [embedding] = ask("projector/info?run=moe")["embeddings"]
    labels = ask("projector/metadata?run=moe&name=tokens").splitlines()
    assert embedding["tensorShape"] == [len(labels), 16] == [moe_run.tokenizer.vocab_size, 16]
    assert labels[1:3] == ["␣", "a"]


@pytest.mark.filterwarnings("ignore:html5lib:DeprecationWarning")
def test_samples_stay_text():
    from tensorboard.plugins.text.text_plugin import text_array_to_html

    [value] = scalars_and_pictures({"samples": ["**a**\n\n<img src=x>\r![b](c)", "# d"]}).value
    html = text_array_to_html(np.array(value.tensor.string_val[0]), enable_markdown=True)
    assert set(re.findall(r"<(\w+)", html)) == {"pre", "code", "hr"}


def test_the_load_picture_is_white_when_even_red_when_busy_and_black_when_dead():
    picture = load_picture(np.array([[0.25, 0.25, 0.25, 0.25], [1, 0, 0, 0]]))
    image = Image.open(io.BytesIO(picture.encoded_image_string))
    corners = [image.getpixel(corner) for corner in ((0, 0), (0, -1), (-1, -1))]
    assert corners == [(255, 255, 255), (214, 96, 77), (0, 0, 0)]
