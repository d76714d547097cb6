"""Which text to train on, and how it becomes tokens."""

import dataclasses
import glob
import os
import re
from dataclasses import dataclass
from typing import Any, Literal, Self

from lm_core.errors import require
from lm_core.settings import Settings

Format = Literal["text", "list", "jsonl", "csv", "parquet"]

PATH_SETTINGS = ("path", "validation_path", "test_path")
"""The settings that only say where the data is. The corpus's fingerprint says what it is."""
LEARNED_TOKENIZERS = ("char", "byte", "word", "bpe")
UNNAMED = "corpus"
"""The one source of a corpus that is no mixture."""

_NAME = re.compile(r"(\w[\w-]*)=(.+)", re.DOTALL)
_OPTION = re.compile(r",(format|field|encoding|separator|quoting|include|validation_path|test_path)=")


@dataclass(frozen=True, kw_only=True)
class DataConfig(Settings):
    path: str | tuple[str, ...]
    """Files, folders, globs or a prepared corpus, here or on gs://; a URL; `builtin:python` or `builtin:names`.
    Several NAME=PATH make a mixture. Each may end in settings of its own: `maths=gsm8k.jsonl,field=question`."""
    weights: tuple[float, ...] = ()
    """How often each source of a mixture is drawn from, in their order. By default equally."""
    validation_path: str | None = None
    """Files to validate on, in place of `validation_fraction`."""
    test_path: str | None = None
    """Files to test on, in place of `test_fraction`."""
    format: Format = "text"
    """How to read a file whose extension does not say, such as .txt: running "text", or a "list" of lines."""
    force_format: bool = False
    """Read even .jsonl, .json, .csv, .tsv and .parquet files as `format` says."""
    field: str = "text"
    """The key or column that holds the text in JSON, CSV and Parquet. Dots lead into nested ones: `text.body`."""
    separator: str | None = None
    r"""A string that ends a document inside a text file; \n is a line break. By default <|endoftext|> does,
    where it ends a line. An empty string turns that off."""
    quoting: Literal["auto", "csv", "none"] = "auto"
    """Whether the " marks in a table enclose cells ("csv") or are text ("none"). With tabs, "auto" goes by the file."""
    include: Literal["auto", "text", "records", "all"] = "auto"
    """What to read in a folder that holds both text files and files of records."""
    encoding: str = "utf-8"
    """Character encoding of the files."""
    tokenizer: str = "bpe"
    """char, byte, word, bpe, a tokenizer.json, its folder, or a hub id. A prepared corpus brings its own."""
    vocab_size: int = 1024
    """Tokens that BPE learns from the training split."""
    bpe_bytes: int = 20_000_000
    """The most text that BPE learns from. More is sampled evenly, which bounds memory."""
    min_count: int = 1
    """The word tokenizer reads words that are rarer than this in the training split as <unk>."""
    seq_len: int = 128
    """Predictions in a window."""
    validation_fraction: float = 0.05
    """Share of the corpus held out for validation."""
    test_fraction: float = 0.05
    """Share of the corpus held out for testing."""
    split: Literal["hash", "makemore", "bengio"] = "hash"
    """How documents are split. "hash" keeps equal ones together. "makemore" is that article's shuffle, and "bengio"
    splits brown.zip as that paper does; both keep their leaks. Long running text is always split by position."""
    pool_splits: bool = False
    """Ignore the names of a dataset's own splits, such as test.jsonl, and split all of its files afresh."""
    keep_leaks: bool = False
    """Score held-out text even where it also occurs in the training split. By default that text is cut."""
    revision: Literal[1, 2] = 2
    """The rules by which files are chosen, read and split. A stored run keeps its own. Revision 1 lets text leak."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return super().from_json({"revision": 1} | stored)  # The first revision did not store its number.

    def validate(self) -> None:
        self.require_positive("vocab_size", "bpe_bytes", "min_count", "seq_len")
        self.require_nonnegative("validation_fraction", "test_fraction")
        require(self.paths and all(self.paths), "data.path is empty. Give it a file, a folder or a glob.")
        require(
            self.validation_fraction + self.test_fraction < 1,
            "data.validation_fraction and data.test_fraction must leave something to train on.",
        )
        require(
            self.validation_fraction or self.validation_path or self.is_mixture,
            "data.validation_fraction must be positive, unless you give a data.validation_path.",
        )
        require(
            self.split == "hash" or not (self.is_mixture or self.validation_path or self.test_path),
            f"data.split={self.split} takes no mixture and no held-out files. Set data.split=hash.",
        )
        require(all(weight > 0 for weight in self.weights), f"data.weights must be positive, not {self.weights}.")

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path

    @property
    def is_mixture(self) -> bool:
        return len(self.paths) > 1 and any(_NAME.match(path) and not os.path.exists(path) for path in self.paths)

    def sources(self) -> dict[str, Self]:
        """A config for each source, by name."""
        if not self.is_mixture:
            return {UNNAMED: self}
        require(
            not self.validation_path and not self.test_path,
            "In a mixture, held-out files belong to a source: write NAME=PATH,validation_path=PATH,test_path=PATH.",
        )
        sources: dict[str, Self] = {}
        for name, settings in map(parse_source, self.paths):
            require(name not in sources, f"The mixture has two sources named {name!r}. Rename one, or use a glob.")
            sources[name] = self.reading(**settings)
        return sources

    def reading(self, path: Any, **settings: Any) -> Self:
        """A config for other files. Settings that are None stay as they are, and a `format` outranks extensions."""
        settings = {name: value for name, value in settings.items() if value is not None}
        reset: dict[str, Any] = {
            "weights": (),
            "split": "hash",
            "validation_path": None,
            "test_path": None,
            "validation_fraction": self.validation_fraction or DataConfig.validation_fraction,
            "force_format": self.force_format or "format" in settings,
        }
        return dataclasses.replace(self, path=path, **reset | settings)

    def absolute(self) -> Self:
        """With every local path made absolute, so that it means the same from any folder."""
        paths = tuple(map(_absolute_source if self.is_mixture else _absolute, self.paths))
        is_local = self.tokenizer not in LEARNED_TOKENIZERS and os.path.exists(os.path.expanduser(self.tokenizer))
        return dataclasses.replace(
            self,
            path=paths[0] if len(paths) == 1 else paths,
            validation_path=self.validation_path and _absolute(self.validation_path),
            test_path=self.test_path and _absolute(self.test_path),
            tokenizer=_absolute(self.tokenizer) if is_local else self.tokenizer,
        )


def parse_source(source: str) -> tuple[str, dict[str, str]]:
    """The name and the settings in `NAME=PATH,field=question`."""
    require(_NAME.match(source), f"Every source of a mixture needs a name: write {source!r} as NAME=PATH.")
    name, _, rest = source.partition("=")
    return name, parse_path(rest)


def parse_path(entry: str) -> dict[str, str]:
    """The settings in `PATH,field=question`."""
    path, *options = _OPTION.split(entry)
    return {"path": path, **dict(zip(options[::2], options[1::2], strict=True))}


def _absolute_source(source: str) -> str:
    name, settings = parse_source(source)
    settings = {key: _absolute(value) if key in PATH_SETTINGS else value for key, value in settings.items()}
    return f"{name}={settings.pop('path')}" + "".join(f",{key}={value}" for key, value in settings.items())


def _absolute(path: str) -> str:
    if "://" in path or path.startswith("builtin:"):
        return path
    path = os.path.expanduser(path)
    is_pattern = glob.escape(path) != path and not os.path.exists(path)
    return os.path.normpath(os.path.join(glob.escape(os.getcwd()) if is_pattern else os.getcwd(), path))
