"""`octavo train --dry_run`"""

from rich.filesize import decimal

from lm_core.config import Config
from octavo.commands import terminal
from octavo.sizing import dry_run


def report(config: Config, as_json: bool) -> None:
    sizes = dry_run(config)
    if as_json:
        terminal.print_json(sizes.to_json())
        return
    labels = {"activations": "activations (estimate)"}
    rows = {
        "Parameters": f"{sizes.total_parameters:,}",
        "Active parameters": f"{sizes.active_parameters:,}",
        "FLOPs per token": f"{sizes.flops_per_token:,}",
        "Tokens in the run": f"{sizes.tokens:,}",
        "FLOPs in the run": f"{sizes.tokens * sizes.flops_per_token:.2e}",
        "Mesh": " ".join(f"{axis}={size}" for axis, size in sizes.mesh.items()),
        "Memory per device": decimal(sizes.bytes_per_device),
        **{f"  {labels.get(part, part)}": decimal(size) for part, size in sizes.memory.items()},
    }
    terminal.print_table(("Dry run", ""), rows.items())
    for note in sizes.notes:
        terminal.say(note, style="yellow")
