"""Saving a comparison as CSV, JSON and a plot."""

import io
import json
from collections.abc import Sequence
from pathlib import Path

from lm_core.errors import require
from lm_core.storage.paths import PathLike
from octavo.comparison.plot import PlotAxes, plot
from octavo.comparison.rows import Row
from octavo.comparison.table import to_csv
from octavo.outputs import FILE_SUFFIXES, OutputFile

SIGNATURES = {
    ".csv": "active_parameters,total_parameters,seeds,",
    ".json": '\n    "active_parameters": ',
    ".png": "Octavo's comparison",
}


def output_files(out: PathLike) -> list[OutputFile]:
    """The one file that `out` names, or all three in a folder. Refuses to replace anything but a comparison."""
    suffix = Path(out).suffix.lower()
    suffixes = [suffix] if suffix in FILE_SUFFIXES else list(SIGNATURES)
    require(suffixes[0] in SIGNATURES, f"Cannot write {out}. Pass a folder or a {' or '.join(SIGNATURES)} file.")
    for parent in Path(out).parents:
        require(not parent.is_file(), f"{parent} is not a folder. Pass another --out.")
    return [OutputFile(out, f"comparison{suffix}", (suffix,), SIGNATURES[suffix]) for suffix in suffixes]


def save_comparison(rows: Sequence[Row], out: PathLike, y: str | None = PlotAxes.y, x: str = PlotAxes.x) -> None:
    """Writes the CSV, the JSON and the plot into the folder `out`, or the one of them that `out` names."""
    files = output_files(out)
    for file in files:
        if file.suffix == ".csv":
            file.write(to_csv(rows).encode())
        elif file.suffix == ".json":
            file.write(json.dumps([row.to_json() for row in rows], indent=2).encode())
        elif len(files) == 1 or any(row.metrics for row in rows):
            image = io.BytesIO()
            plot(rows, y, x).savefig(image, format="png", metadata={"Software": SIGNATURES[".png"]})
            file.write(image.getvalue())
