"""From paths, folders and globs to the files that each split reads, and a list of what is left out."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lm_core.data import naming
from lm_core.data.builtin import BUILTIN
from lm_core.data.config import DataConfig
from lm_core.data.files import File, describe, extension, unreadable
from lm_core.data.probing import SMALL, is_binary, is_metadata, is_records, kind_of, require_as_named
from lm_core.data.report import listed, summary
from lm_core.data.store import SPLITS, is_prepared, is_versioned
from lm_core.errors import UserError, require, suggest
from lm_core.storage.buckets import UNFINISHED
from lm_core.storage.meter import Meter
from lm_core.storage.paths import is_bucket
from lm_core.storage.remote import localise

Inputs = dict[str, list[File]]
"""A source's files. Those under "train" are shared out; any under "validation" and "test" are that split."""

PROBED = 1_000_000
"""Bytes. A smaller table or JSON file without the field may be metadata. In a larger one, that is an error."""
NOTES = 100_000
"""Bytes of READMEs and licences that may come with records, however few those are."""
TINY = 5000
"""Bytes. A smaller file with a split's name, beside much more text, may have that name by chance."""


class Selection:
    """The files of one source."""

    def __init__(self, config: DataConfig, meter: Meter, *, split: bool = True) -> None:
        self.config, self.meter = config, meter
        self.left_out: dict[str, dict[str, int]] = {}
        """For each reason, the paths and their sizes."""
        self.roots: list[str] = []
        self.origins: dict[str, str] = {}
        """Where each file came from. A copy in the cache has lost the names of the folders above it."""
        self.cards: list[str] = []
        files = self._find(config.paths)
        names = self._name_splits(files) if config.revision > 1 else {}
        if names:
            files = self._without_metadata(files, names)
        given = {"validation": config.validation_path, "test": config.test_path}
        self.inputs: Inputs = {"train": files} | {name: self._find([path]) for name, path in given.items() if path}
        if config.revision > 1:
            require_as_named(
                [file for each in self.inputs.values() for file in each if kind_of(file) == "data"], config
            )
        if split and names and not config.pool_splits:
            self._honour(names)

    def report(self) -> dict[str, Any]:
        root = self.roots[0] if len(set(self.roots)) == 1 else None
        read = {split: summary(_sizes(files), root) for split, files in self.inputs.items()}
        return {"read": read, "left_out": {why: summary(sizes, root) for why, sizes in self.left_out.items()}}

    def _name_splits(self, files: list[File]) -> dict[File, str]:
        """Empty unless the files fall into several splits. Those with no name would train."""
        files = [file for file in files if file.format != "builtin"]
        named = naming.own_splits({self.origins[file.path]: (kind_of(file), file.size) for file in files})
        declared = {path: split for card in self.cards for path, split in naming.declared_splits(card).items()}
        splits = {f: declared.get(os.path.abspath(f.path)) or named.get(self.origins[f.path]) for f in files}
        found = {split or "train" for file, split in splits.items() if split or kind_of(file) != "note"}
        return {file: split for file, split in splits.items() if split} if len(found) > 1 else {}

    def _without_metadata(self, files: list[File], names: dict[File, str]) -> list[File]:
        """Such as sample_submission.csv, and test_labels.csv beside test.csv. A shard without the field is an error."""
        unnamed = [file for file in files if file not in names or "label" in os.path.basename(file.path).lower()]
        lacking = {file for file in unnamed if file.path not in self.config.paths and is_metadata(file)}
        return self._without(files, f"no field {self.config.field!r}", lacking.__contains__)

    def _honour(self, names: dict[File, str]) -> None:
        files, given = self.inputs["train"], self.inputs.keys() - {"train"}
        taken = {os.path.abspath(file.path) for split in given for file in self.inputs[split]}
        self.inputs["train"] = []
        for file in files:
            split = names.get(file, "train")
            if os.path.abspath(file.path) in taken:
                continue
            if split in given:
                self._leave(f"replaced by data.{split}_path", file.path, file.size)
            else:
                self.inputs.setdefault(split, []).append(file)
        self.inputs = {split: self.inputs[split] for split in SPLITS if split in self.inputs}
        require(
            any(kind_of(file) != "note" for file in self.inputs["train"]),
            f"By their names, the files of {', '.join(self.config.paths)} are all held out: "
            f"{listed(summary(_sizes(names), None))}. Add training files, or set data.pool_splits to train on these.",
        )
        smallest = min(TINY, _size(self.inputs["train"]) / (1000 if "train" in names.values() else 20))
        for split, held_out in self.inputs.items():
            if split not in {"train", *given} and _size(held_out) < smallest:
                raise UserError(
                    f"By its name, {listed(summary(_sizes(held_out), None))} is the {split} split, but it is tiny "
                    f"beside the training text. If it is no split, set data.pool_splits. If it is, give it as "
                    f"data.{split}_path."
                )

    def _find(self, paths: Iterable[str]) -> list[File]:
        """In the order of `paths`, and within a folder or a glob by name."""
        files: dict[str, File] = {}
        for path in paths:
            try:
                found = self._expand(local := localise(path, self.meter))
            except OSError as error:
                raise unreadable(error.filename, error) from error
            for file in found:
                files[os.path.abspath(file.path)] = file
                self.origins[file.path] = path + file.path.removeprefix(local) if is_bucket(path) else file.path
        return list(files.values())

    def _expand(self, path: str) -> list[File]:
        if path.startswith("builtin:"):
            require(path in BUILTIN, f"No corpus {path!r}. {suggest(path, BUILTIN)}")
            return [File(path, 0, "builtin")]
        self.roots.append(path if os.path.isdir(path) else os.path.dirname(path.partition("*")[0]))
        if os.path.isfile(path):
            return [describe(path, self.config)]
        require(not is_prepared(path), f"{path} is a prepared corpus, and raw text is needed here. Pass its sources.")
        matches = [path] if os.path.exists(path) else self._glob(path)
        require(matches, f"Cannot read {path}: no such file or folder. Check the path.")
        names = sorted({name for match in matches for name in self._walk(match, set())})
        self.cards += [name for name in names if os.path.basename(name) == "README.md"]
        files = [describe(name, self.config) for name in names]
        files = self._choose(files, path) if self.config.revision > 1 else self._choose_as_revision_1(files)
        require(files, f"{path} holds no files to read. Check the path.")
        return files

    def _glob(self, pattern: str) -> list[str]:
        matches = glob.glob(pattern, recursive=True)
        prepared = set(filter(is_prepared, set(map(os.path.dirname, matches))))
        for folder in sorted(prepared):
            self._leave("runs or prepared corpora", folder)
        return [match for match in matches if os.path.dirname(match) not in prepared]

    def _walk(self, path: str, seen: set[str]) -> Iterator[str]:
        """Follows links. With `data.path=.`, a run lies inside its own data."""
        if not os.path.isdir(path):
            yield path
        elif is_prepared(path) or is_versioned(os.path.join(path, "config.json")):
            self._leave("runs or prepared corpora", path)
        elif seen and os.path.basename(path) in naming.CACHES and self.config.revision > 1:
            self._leave("caches", path)
        elif (real := os.path.realpath(path)) not in seen:
            seen.add(real)
            names = sorted(os.listdir(path))
            require(UNFINISHED not in names, f"The upload of {path} did not finish. Run `octavo prepare` again.")
            for name in names:
                if name.startswith("."):
                    self._leave("hidden", os.path.join(path, name))
                else:
                    yield from self._walk(os.path.join(path, name), seen)

    def _choose(self, files: list[File], path: str) -> list[File]:
        include = self.config.include
        archives = [file for file in files if extension(file.path) in naming.ARCHIVES]
        files = self._without(files, "not text", is_binary)
        require(
            include != "auto" or _size(archives) <= _size(files),
            f"Most of {path} is in archives, which are not read: {listed(summary(_sizes(archives), self.roots[-1]))}. "
            "Unpack them, or read the rest with --include=all or data.include=all.",
        )
        files = self._without(files, "empty", lambda file: not file.size)
        if include == "text":
            return self._without(files, "data.include=text", is_records)
        if include == "records":
            files = self._without(files, "data.include=records", lambda file: not is_records(file))
        main = _commonest_extension(files)
        files = self._without(
            files,
            f"no field {self.config.field!r}",
            lambda file: extension(file.path) != main and file.size < PROBED and is_metadata(file),
        )
        if include == "all":
            return files
        if any(is_records(file) and kind_of(file) != "note" for file in files):
            return self._beside_records(files, path)
        # Where notes and code are much of the text, as in a repository, they are part of it.
        pages = main if main in naming.MARKUP else None  # Among a manual's pages, README.md is one more.
        others = {file for file in files if kind_of(file) in ("note", "code") and extension(file.path) != pages}
        size = _size(files) - _size(others)
        code = _size(file for file in others if kind_of(file) == "code")
        is_little = code <= max(size / 10, min(size / 2, SMALL)) and _size(others) <= size
        return self._without(files, "notes or scripts", others.__contains__) if is_little else files

    def _beside_records(self, files: list[File], path: str) -> list[File]:
        notes = {file for file in files if kind_of(file) == "note"}
        size = _size(file for file in files if is_records(file) and file not in notes)
        if _size(notes) <= max(size, NOTES):
            files = self._without(files, "notes or scripts", notes.__contains__)
        records, texts = [file for file in files if is_records(file)], [f for f in files if not is_records(f)]
        plain = {file for file in texts if extension(file.path) == ".txt" and file not in notes}
        others, root = set(texts) - plain, self.roots[-1] or "."
        if _size(others) <= max(size / 10, min(size, SMALL)):
            if _size(plain) < min(size / 10, SMALL):
                others |= {file for file in plain if not naming.has_split_word(os.path.relpath(file.path, root))}
            return self._without(files, "notes or scripts", others.__contains__)
        readings = {"text": texts, "records": records}
        lines = [
            f"  include={name} reads {listed(summary(_sizes(each), self.roots[-1]))}" for name, each in readings.items()
        ]
        remedy = "Choose with --include or data.include, where all reads both. Or name the files with a glob."
        raise UserError("\n".join([f"{path} holds both text files and records. Which are the data?", *lines, remedy]))

    def _choose_as_revision_1(self, files: list[File]) -> list[File]:
        def is_note(file: File) -> bool:
            stem, *extensions = Path(file.path).name.lower().split(".")
            return stem in ("readme", "license", "licence") or not (file.has_records or "txt" in extensions)

        return self._without(files, "data.revision=1", is_note) if any(f.has_records for f in files) else files

    def _without(self, files: list[File], reason: str, is_left_out: Callable[[File], bool]) -> list[File]:
        """No rule leaves out everything: whoever asks for `*.svg` means those."""
        left_out = dict.fromkeys(filter(is_left_out, files))
        if len(left_out) == len(files):
            return files
        for file in left_out:
            self._leave(reason, file.path, file.size)
        return [file for file in files if file not in left_out]

    def _leave(self, reason: str, path: str, size: int = 0) -> None:
        self.left_out.setdefault(reason, {})[path] = size


def _commonest_extension(files: list[File]) -> str:
    sizes: dict[str, int] = {}
    for file in files:
        sizes[extension(file.path)] = sizes.get(extension(file.path), 0) + file.size
    return max(sizes, key=sizes.__getitem__, default="")


def _sizes(files: Iterable[File]) -> dict[str, int]:
    return {file.path: file.size for file in files}


def _size(files: Iterable[File]) -> int:
    return sum(file.size for file in files)
