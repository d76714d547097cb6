"""A comparison on disk."""

import io
import json
from collections.abc import Sequence

from etils import epath

from lm_core.errors import require
from lm_core.runs.storage import as_folder, write_whole
from octavo.comparison.plot import plot
from octavo.comparison.rows import Row
from octavo.comparison.table import to_csv
from octavo.model import PathLike


def save_comparison(
    rows: Sequence[Row], out: PathLike, y: str = "validation/loss", x: str = "active_parameters"
) -> list[epath.Path]:
    """Writes the CSV, the JSON and, if any run has finished, the plot into the folder `out`."""
    files = {
        "comparison.csv": to_csv(rows).encode(),
        "comparison.json": json.dumps([row.to_json() for row in rows], indent=2).encode(),
    }
    if any(row.metrics for row in rows):
        picture = io.BytesIO()
        plot(rows, y, x).savefig(picture, format="png")
        files["comparison.png"] = picture.getvalue()
    folder = as_folder(out)
    require(not folder.is_file(), f"{folder} is a file. --out takes a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_whole(folder / name, content)
    return [folder / name for name in files]
