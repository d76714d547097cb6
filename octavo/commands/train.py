"""`octavo train`"""

import json
import logging
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from lm_core.backend import hosts
from lm_core.errors import require
from lm_core.runs.folder import read_metrics
from lm_core.settings import OWN
from lm_core.storage.files import as_folder
from octavo.commands import terminal
from octavo.commands.flags import ConfigFlags, parse, pop_config
from octavo.commands.progress import TrainingDisplay
from octavo.commands.sample import join_samples
from octavo.config_files import bundled_configs, load_config
from octavo.training import default_workdir, train


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Train the config that --config=FILE or --config=NAME gives. The same command again resumes the run."""

    config: ConfigFlags
    workdir: str
    """The run folder, or a gs:// address."""
    dry_run: bool = False
    """Train nothing: print the parameters, the FLOPs per token and the memory per device."""
    json: bool = False
    """Print one JSON value: the dry run's figures, or the last step's metrics."""


def main(arguments: list[str]) -> None:
    name, arguments = pop_config(arguments)
    require(
        name or {"-h", "--help"} & set(arguments),
        f"Pass --config=FILE, or one of the bundled configs: {', '.join(bundled_configs())}.",
    )
    name = name or "moe"
    flags = parse(Flags, "train", arguments, Flags(config=load_config(name), workdir=default_workdir(name)))
    if flags.dry_run:
        from octavo.commands.dry_run import report

        report(flags.config, flags.json)
        return

    # Orbax logs a traceback for each error that it also raises.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    with TrainingDisplay() as display:
        hosts.join_hosts()
        if not hosts.is_first():
            logging.getLogger("lm_core").setLevel(logging.ERROR)
        train(flags.config, flags.workdir, observer=display)
    if hosts.is_first():
        _show_outcome(flags, name)


def _show_outcome(flags: Flags, config_file: str) -> None:
    last = (read_metrics(as_folder(flags.workdir)) or [{}])[-1]
    if flags.json:
        terminal.print_json({"workdir": flags.workdir, **last})
    if "samples" in last:
        terminal.say("\nSamples", style="bold")
        terminal.say(join_samples(last["samples"]))

    # The interpreter that runs this has Octavo and TensorBoard, whether or not it is on the PATH.
    python = shlex.quote(str(Path(sys.executable)).removeprefix(f"{Path.cwd()}/"))
    workdir = shlex.quote(flags.workdir)
    has_own_parts = f'"type": "{OWN}' in json.dumps(flags.config.to_json())
    model = f"--model={workdir}" + f" --config={shlex.quote(config_file)}" * has_own_parts
    terminal.say("\nNext", style="bold")
    terminal.say(f"  {python} -m octavo sample {model}")
    terminal.say(f"  {python} -m octavo eval {model} --split=validation")
    terminal.say(f"  {python} -m tensorboard.main --logdir={workdir}  # One screen: the Custom Scalars tab")
