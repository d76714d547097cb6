"""`octavo prepare`"""

import contextlib
import dataclasses
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from tyro.conf import Suppress, arg

from lm_core.data.config import DataConfig
from lm_core.errors import require
from octavo.commands import terminal
from octavo.commands.flags import parse, pop_config
from octavo.config_files import load_config
from octavo.preparation import prepare


@dataclass(frozen=True, kw_only=True)
class Flags(DataConfig):
    """Tokenize a corpus ahead of training, which otherwise does so on first use. --format outranks extensions."""

    path: Annotated[tuple[str, ...], arg(name="input")]
    """Files, folders or globs, here or on gs://. Several NAME=PATH make a mixture."""
    out: str | None = None
    """A new folder, here or on gs://. By default the cache, where training with the same settings finds it."""
    config: str | None = None
    """A config whose data settings replace the defaults."""
    json: bool = False
    """Print one JSON value."""
    # Only training reads these two.
    weights: Suppress[tuple[float, ...]] = ()
    seq_len: Suppress[int] = DataConfig.seq_len


class _Bars(contextlib.ExitStack):
    """A progress bar for each pass over the input, one after another."""

    stage = ""
    update: Callable[[int, int], None]

    def show(self, stage: str, done: int, total: int) -> None:
        if stage != self.stage:
            self.close()
            self.stage, self.update = stage, self.enter_context(terminal.progress_bar(stage))
        self.update(done, total)


def main(arguments: list[str]) -> None:
    config, arguments = pop_config(arguments)
    given = {argument[2:].partition("=")[0].replace("-", "_") for argument in arguments if argument.startswith("--")}
    require(config or given & {"input", "help"} or "-h" in arguments, "Pass the text to prepare as --input=PATH.")
    base: dict[str, Any] = {}
    if config:
        stored = load_config(config).data
        base = vars(stored) | {"path": stored.paths}
    flags = parse(Flags, "prepare", arguments, Flags(**base) if base else None)
    data = {field.name: getattr(flags, field.name) for field in dataclasses.fields(DataConfig)}
    with _Bars() as bars:
        on_progress = bars.show if terminal.console.is_terminal else None
        corpus = prepare(
            DataConfig(**data), flags.out, on_progress=on_progress, **{n: data[n] for n in given & {*data}}
        )

    sizes = {
        name if len(corpus.sources) == 1 else f"{name}/{source_name}": split
        for source_name, source in corpus.sources.items()
        for name, split in source.splits.items()
    }
    if flags.json:
        counts = {name: {"documents": s.documents, "tokens": s.tokens, "bytes": s.bytes} for name, s in sizes.items()}
        totals = {"documents": corpus.documents, "tokens": corpus.tokens, "vocab_size": corpus.tokenizer.vocab_size}
        terminal.print_json(totals | {"fingerprint": corpus.fingerprint, "splits": counts, "sources": corpus.reports})
        return
    terminal.print_table(
        ("split", "documents", "tokens", "bytes"),
        ((name, f"{s.documents:,}", f"{s.tokens:,}", f"{s.bytes:,}") for name, s in sizes.items()),
    )
    terminal.say(f"The vocabulary has {corpus.tokenizer.vocab_size:,} tokens.")
    if flags.out:
        terminal.say(f"Train on it with --config.data.path={shlex.quote(flags.out)}")
