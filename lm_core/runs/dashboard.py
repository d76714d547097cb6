"""What TensorBoard shows of a run. All but the projector is drawn from `config.json` and `metrics.jsonl`."""

import io
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import metadata as custom_scalars
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.util.tensor_util import make_tensor_proto

from lm_core.runs.load_picture import load_picture

# TensorBoard sorts cards and HParams' metrics by name, and this group sorts first. A laptop's first screen has room for
# two cards. Runs share a chart only if they use the same name, so a change here parts new runs from old ones.
IN_USE = "at a glance/1b. % of experts in use, worst layer"
LOAD = "at a glance/3. expert load"
LOSSES = {"train/loss": "at a glance/1. train loss", "validation/loss": "at a glance/2. validation loss"}
"""The only figures that are written twice: scripts read them under their own names, which sort last."""

KEY_SETTINGS = [
    "model.type",
    "model.dim",
    "model.num_experts",
    "optimizer.learning_rate",
    "steps",
    "batch_size",
    "data.path",
]
"""HParams opens on five settings: those that differ between runs, and then the first by name. These are numbered."""

HIDDEN_SETTINGS = re.compile(r"((data|mesh)\.)?type|(log|eval|sample|keep)_every|checkpoint_\w+|profile_step")
"""They cannot change what a run learns, and would push aside those that can."""

CHARTS = {
    "Loss": ["train/loss", "validation/loss"],
    "Experts in use in the worst layer (%)": [IN_USE],
    "Busiest and idlest expert (1 is even)": ["experts/max_load", "experts/min_load"],
    "Learning rate": ["train/learning_rate"],
    "Gradient norm": ["train/gradient_norm"],
    "Tokens per second": ["tokens_per_second"],
    "Dead experts": ["experts/dead"],
    "Router entropy": ["router/entropy"],
    "MFU": ["mfu"],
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
    numbered = {name: f"{place}. {name}" for place, name in enumerate(KEY_SETTINGS, start=1)}
    settings = {numbered.get(name, name): x for name, x in _columns(config) if not HIDDEN_SETTINGS.fullmatch(name)}
    # No experiment is declared, since TensorBoard would show the first run's columns alone. It infers them all.
    summary = hparams_pb(settings, trial_id="")  # With no id, a row takes the name of its folder.
    summary.value.add(
        tag=custom_scalars.CONFIG_SUMMARY_TAG,
        metadata=custom_scalars.create_summary_metadata(),
        tensor=make_tensor_proto(layout.SerializeToString()),
    )
    return summary


def _columns(settings: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, float | str]]:
    """Nested settings under dotted names. A list is one column of text, and its parts' settings have columns too."""
    for key, value in settings.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _columns(value, f"{name}.")
        elif isinstance(value, list | tuple):
            yield name, _as_text(value)
            yield from _columns({place: part for place, part in enumerate(value) if isinstance(part, dict)}, f"{name}.")
        elif value is not None:
            yield name, value if isinstance(value, int | float) else str(value)


def _as_text(value: Any) -> str:
    """A setting as a config file would spell it: `[ZLoss(coefficient=0.001)]`."""
    if isinstance(value, dict):
        fields = (f"{name}={_as_text(field)}" for name, field in value.items() if name != "type" and field is not None)
        return f"{value.get('type', '')}({', '.join(fields)})"
    return f"[{', '.join(map(_as_text, value))}]" if isinstance(value, list | tuple) else repr(value)


def scalars_and_pictures(record: dict[str, Any]) -> Summary:
    """One line of `metrics.jsonl` as TensorBoard shows it."""
    summary = Summary()
    if loads := _loads(record):
        record = {**record, IN_USE: 100 * min(map(_share_in_use, loads.values()))}
    for name, value in record.items():
        if isinstance(value, int | float) and name not in ("step", "time"):
            for tag in filter(None, (name, LOSSES.get(name))):
                summary.value.add(tag=tag, simple_value=value)
        elif isinstance(value, list) and name not in ("samples", "experts/load", "experts/layers"):
            for index, number in np.ndenumerate(value):  # Such as a router's statistic per expert.
                summary.value.add(tag="/".join([name, *map(str, index)]), simple_value=number)
    if loads and "validation/loss" in record:
        image = load_picture(loads)
        image.save(png := io.BytesIO(), "PNG")
        picture = Summary.Image(height=image.height, width=image.width, encoded_image_string=png.getvalue())
        summary.value.add(tag=LOAD, image=picture)
    if "samples" in record:
        # Indented, so that Markdown and HTML in a sample stay text.
        blocks = (textwrap.indent("\n".join(text.splitlines()), "    ") for text in record["samples"])
        summary.MergeFrom(text_pb("samples", "\n\n---\n\n".join(blocks)))
    return summary


def _loads(record: dict[str, Any]) -> dict[int, Float[np.ndarray, " experts"]]:
    """Each sparse layer's load, by the model's number for the layer. Rows with fewer experts are padded with -1."""
    rows = np.nan_to_num(np.array(record.get("experts/load", ()), float))
    layers = record.get("experts/layers", range(len(rows)))
    return {round(layer): row[row >= 0] for layer, row in zip(layers, rows, strict=True)}


def _share_in_use(load: Float[np.ndarray, " experts"]) -> float:
    """The load's perplexity over the number of experts. It is m / n if m of n experts share all tokens evenly."""
    used = load[load > 0] / (load.sum() or 1)
    return float(np.exp(-np.sum(used * np.log(used))) / len(load))


def write_projector(folder: epath.Path, embedding: Float[np.ndarray, "vocab dim"], labels: Sequence[str]) -> None:
    """The embedding projector's files, for the tokens that have labels. A label must not contain white space."""
    np.savetxt(vectors := io.StringIO(), np.asarray(embedding[: len(labels)], np.float32), "%.4g", "\t")
    (folder / "projector").mkdir(exist_ok=True)
    (folder / "projector" / "vectors.tsv").write_text(vectors.getvalue())
    lines = "".join((label or "∅") + "\n" for label in labels)
    (folder / "projector" / "tokens.tsv").write_bytes(lines.encode())
    paths = 'tensor_path: "projector/vectors.tsv" metadata_path: "projector/tokens.tsv"'
    (folder / "projector_config.pbtxt").write_text(f'embeddings {{ tensor_name: "tokens" {paths} }}\n')
