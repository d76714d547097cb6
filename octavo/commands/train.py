"""`octavo train`"""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import octavo
from lm_core.errors import require
from octavo.commands import terminal
from octavo.commands.flags import parse, pop_config
from octavo.commands.progress import TrainingDisplay
from octavo.commands.sample import format_samples
from octavo.config_files import bundled_configs
from octavo.training import default_workdir


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Train the config that --config=FILE or --config=NAME gives. The same command again resumes the run."""

    config: octavo.Config
    workdir: str
    """The run folder."""


def main(arguments: list[str]) -> None:
    name, arguments = pop_config(arguments)
    require(
        name or {"-h", "--help"} & set(arguments),
        f"Pass --config=FILE, or one of the bundled configs: {', '.join(bundled_configs())}.",
    )
    name = name or "moe"
    flags = parse(Flags, "train", arguments, Flags(config=octavo.load_config(name), workdir=default_workdir(name)))
    with TrainingDisplay() as display:
        model = octavo.train(flags.config, flags.workdir, observer=display)

    is_list = flags.config.data.format == "list"
    samples = model.sample(num_samples=8 if is_list else 2, max_tokens=32 if is_list else 128, temperature=0.8).samples
    terminal.say("\nSamples", style="bold")
    terminal.say(format_samples("", samples))

    # The interpreter that runs this has Octavo and TensorBoard, whether or not it is on the PATH.
    python = shlex.quote(str(Path(sys.executable)).removeprefix(f"{Path.cwd()}/"))
    workdir = shlex.quote(flags.workdir)
    terminal.say("\nNext", style="bold")
    terminal.say(f"  {python} -m octavo sample --model={workdir}")
    terminal.say(f"  {python} -m octavo eval --model={workdir} --split=validation")
    terminal.say(f"  {python} -m tensorboard.main --logdir={workdir}")
