"""What TensorBoard shows of a run. All but the projector is drawn from `config.json` and `metrics.jsonl`."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict
from jaxtyping import Float
from PIL import Image, ImageDraw
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import metadata as custom_scalars
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.util.tensor_util import make_tensor_proto

GLANCE = {
    "train/loss": "train loss",
    "validation/loss": "validation loss",
    "train/learning_rate": "learning rate",
    "train/gradient_norm": "gradient norm",
    "tokens_per_second": "tokens per second",
    "mfu": "MFU",
    "router/entropy": "router entropy",
    "experts/dead": "dead experts",
    "experts/load": "expert load",
}
"""TensorBoard sorts its cards by name. These are shown again, numbered, in a group that sorts first."""

CHARTS = {
    "Loss": ["train/loss", "validation/loss"],
    "Learning rate": ["train/learning_rate"],
    "Gradient norm": ["train/gradient_norm"],
    "Tokens a second": ["tokens_per_second"],
    "MFU": ["mfu"],
    "Router entropy": ["router/entropy"],
    "Busiest and idlest expert (1 is even)": ["experts/max_load", "experts/min_load"],
    "Dead experts": ["experts/dead"],
}
"""The Custom Scalars tab, which can draw several curves in one chart."""

PROJECTOR_TOKENS = 10_000
"""The projector samples down to about this many points anyway."""


def opening(config: dict[str, Any]) -> Summary:
    """The chart layout and the run's row in HParams, from `Config.to_json()`."""
    charts = [
        layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=[f"{tag}$" for tag in tags]))
        for title, tags in CHARTS.items()
    ]
    layout = layout_pb2.Layout(category=[layout_pb2.Category(title="Health", chart=charts)])
    settings = {
        name: value if isinstance(value, int | float | str) else str(value)
        for name, value in flatten_dict(config, sep=".").items()
        if value is not None and (not name.endswith("type") or name.startswith("model."))
    }
    # No experiment is declared, since TensorBoard would show the first run's columns alone. It infers them all.
    summary = hparams_pb(settings, trial_id="")  # With no id, a row takes the name of its folder.
    summary.value.add(
        tag=custom_scalars.CONFIG_SUMMARY_TAG,
        metadata=custom_scalars.create_summary_metadata(),
        tensor=make_tensor_proto(layout.SerializeToString()),
    )
    return summary


def scalars_and_pictures(record: dict[str, Any]) -> Summary:
    """One line of `metrics.jsonl` as TensorBoard shows it."""
    summary = Summary()
    glance = {name: f"at a glance/{place}. {title}" for place, (name, title) in enumerate(GLANCE.items(), start=1)}
    for name, value in record.items():
        if isinstance(value, int | float) and name not in ("step", "time"):
            for tag in filter(None, (name, glance.get(name))):
                summary.value.add(tag=tag, simple_value=value)
    if "experts/load" in record and "validation/loss" in record:
        about = "A row a layer, a column an expert. White is an even share, red more, blue less, and black none."
        picture = load_picture(np.array(record["experts/load"]))
        summary.value.add(
            tag=glance["experts/load"], image=picture, metadata=SummaryMetadata(summary_description=about)
        )
    if "samples" in record:
        # Indented, so that Markdown and HTML in a sample stay text.
        blocks = (textwrap.indent("\n".join(text.splitlines()), "    ") for text in record["samples"])
        summary.MergeFrom(text_pb("samples", "\n\n---\n\n".join(blocks)))
    return summary


def load_picture(load: Float[np.ndarray, "layers experts"]) -> Summary.Image:
    layers, experts = load.shape
    width, height = max(2, 384 // experts), min(32, max(4, 384 // layers))
    # -1 is a quarter of an even share, and 1 is four times that share.
    excess = np.clip(np.log2(np.maximum(load * experts, 1e-9)) / 2, -1, 1)[..., None]
    colours = 255 + np.abs(excess) * (np.where(excess > 0, [214, 96, 77], [67, 147, 195]) - 255)
    colours[load == 0] = 0
    image = Image.fromarray(colours.astype(np.uint8).repeat(height, axis=0).repeat(width, axis=1))
    if width >= 24 and height >= 12:
        draw = ImageDraw.Draw(image)
        for (layer, expert), share in np.ndenumerate(load):
            draw.text(((expert + 0.5) * width, (layer + 0.5) * height), f"{share:.0%}", fill="black", anchor="mm")
    image.save(png := io.BytesIO(), "PNG")
    return Summary.Image(height=image.height, width=image.width, encoded_image_string=png.getvalue())


def write_projector(folder: epath.Path, embedding: Float[np.ndarray, "vocab dim"], labels: Sequence[str]) -> None:
    """The embedding projector's files, for the tokens that have labels. No label may hold white space."""
    np.savetxt(vectors := io.StringIO(), np.asarray(embedding[: len(labels)], np.float32), "%.4g", "\t")
    (folder / "projector").mkdir(exist_ok=True)
    (folder / "projector" / "vectors.tsv").write_text(vectors.getvalue())
    lines = "".join((label or "∅") + "\n" for label in labels)
    (folder / "projector" / "tokens.tsv").write_bytes(lines.encode())
    paths = 'tensor_path: "projector/vectors.tsv" metadata_path: "projector/tokens.tsv"'
    (folder / "projector_config.pbtxt").write_text(f'embeddings {{ tensor_name: "tokens" {paths} }}\n')
