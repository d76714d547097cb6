"""`octavo prepare`"""

import contextlib
import shlex
from collections.abc import Callable
from dataclasses import dataclass

import octavo
from lm_core.data.config import DataConfig, Format
from lm_core.errors import require
from octavo.commands import terminal
from octavo.commands.flags import parse
from octavo.preparation import prepare


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Tokenize a corpus ahead of training, which otherwise does so on first use."""

    input: tuple[str, ...] = ()
    """Files, folders or globs, here or on gs://. Several NAME=PATH make a mixture."""
    out: str | None = None
    """A new folder, here or on gs://. By default the cache, where training with the same settings finds it."""
    config: str | None = None
    """A config whose data settings replace the defaults."""
    format: Format | None = None
    """By default by extension, and running text where that does not say."""
    field: str | None = None
    """The key or column that holds the text: by default "text"."""
    encoding: str | None = None
    """Character encoding of the files: by default utf-8."""
    tokenizer: str | None = None
    """char, byte, word, bpe (the default), a tokenizer.json, its folder, or a hub id."""
    vocab_size: int | None = None
    """Tokens that BPE learns: by default 1024."""
    bpe_bytes: int | None = None
    """The most text that BPE learns from: by default 20 MB."""
    min_count: int | None = None
    """The word tokenizer reads rarer words as <unk>: by default 1."""
    validation_fraction: float | None = None
    """Share held out for validation: by default 0.05."""
    test_fraction: float | None = None
    """Share held out for testing: by default 0.05."""
    validation_path: str | None = None
    """Files to validate on, in place of a share."""
    test_path: str | None = None
    """Files to test on, in place of a share."""
    json: bool = False
    """Print one JSON value."""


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
    flags = parse(Flags, "prepare", arguments)
    require(flags.input or flags.config, "Pass the text to prepare as --input=PATH.")
    others = ("input", "out", "config", "json")
    settings = {name: value for name, value in vars(flags).items() if name not in others and value is not None}
    if flags.input:
        settings["path"] = flags.input
    with _Bars() as bars:
        on_progress = bars.show if terminal.console.is_terminal else None
        corpus = prepare(_base(flags), flags.out, on_progress=on_progress, **settings)

    sizes = {
        name if len(corpus.sources) == 1 else f"{name}/{source_name}": split
        for source_name, source in corpus.sources.items()
        for name, split in source.splits.items()
    }
    if flags.json:
        counts = {name: {"documents": s.documents, "tokens": s.tokens, "bytes": s.bytes} for name, s in sizes.items()}
        totals = {"documents": corpus.documents, "tokens": corpus.tokens, "vocab_size": corpus.tokenizer.vocab_size}
        terminal.print_json(totals | {"fingerprint": corpus.fingerprint, "splits": counts})
        return
    terminal.print_table(
        ("split", "documents", "tokens", "bytes"),
        ((name, f"{s.documents:,}", f"{s.tokens:,}", f"{s.bytes:,}") for name, s in sizes.items()),
    )
    terminal.say(f"The vocabulary has {corpus.tokenizer.vocab_size:,} tokens.")
    if flags.out:
        terminal.say(f"Train on it with --config.data.path={shlex.quote(flags.out)}")


def _base(flags: Flags) -> DataConfig | tuple[str, ...]:
    return octavo.load_config(flags.config).data if flags.config else flags.input
