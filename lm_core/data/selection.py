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
from lm_core.data.readers import lacks_field
from lm_core.data.report import listed, summary
from lm_core.data.store import SPLITS, is_prepared, is_versioned
from lm_core.errors import UserError, require, suggest
from lm_core.storage.buckets import UNFINISHED
from lm_core.storage.meter import Meter
from lm_core.storage.paths import is_bucket
from lm_core.storage.remote import localise

Inputs = dict[str, list[File]]
"""A source's files. Those under "train" are shared out; any under "validation" and "test" are that split."""

SMALL = 10_000
"""Bytes. So little text beside more of records is taken to describe them."""
PROBED = 1_000_000
"""Bytes. A smaller table or JSON file without the field may be metadata. In a larger one, that is an error."""


class Selection:
    """The files of one source."""

    def __init__(self, config: DataConfig, meter: Meter, *, split: bool = True) -> None:
        self.config, self.meter = config, meter
        self.left_out: dict[str, dict[str, int]] = {}
        """For each reason, the paths and their sizes."""
        self.roots: list[str] = []
        self.origins: dict[str, str] = {}
        """Where each file came from. A copy in the cache has lost the names of the folders above it."""
        files = self._find(config.paths)
        given = {"validation": config.validation_path, "test": config.test_path}
        self.inputs: Inputs = {"train": files} | {name: self._find([path]) for name, path in given.items() if path}
        if split and config.revision > 1 and not config.pool_splits:
            self._honour_names()

    def report(self) -> dict[str, Any]:
        root = self.roots[0] if len(set(self.roots)) == 1 else None
        read = {split: summary(_sizes(files), root) for split, files in self.inputs.items()}
        return {"read": read, "left_out": {why: summary(sizes, root) for why, sizes in self.left_out.items()}}

    def _honour_names(self) -> None:
        files, given = self.inputs["train"], self.inputs.keys() - {"train"}
        taken = {os.path.abspath(file.path) for split in given for file in self.inputs[split]}
        names = naming.own_splits([self.origins[file.path] for file in files if file.format != "builtin"])
        if not names:
            return
        self.inputs["train"] = []
        for file in files:
            split = names.get(self.origins[file.path], "train")
            if os.path.abspath(file.path) in taken:
                continue
            if split in given:
                self._leave(f"replaced by data.{split}_path", file.path, file.size)
            else:
                self.inputs.setdefault(split, []).append(file)
        self.inputs = {split: self.inputs[split] for split in SPLITS if split in self.inputs}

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
        files = self._without(files, "not text", _is_binary)
        require(
            include != "auto" or _size(archives) <= _size(files),
            f"Most of {path} is in archives, which are not read: {listed(summary(_sizes(archives), self.roots[-1]))}. "
            "Unpack them, or read the rest with --include=all or data.include=all.",
        )
        files = self._without(files, "empty", lambda file: not file.size)
        if include == "text":
            return self._without(files, "data.include=text", _is_records)
        if include == "records":
            files = self._without(files, "data.include=records", lambda file: not _is_records(file))
        main = _commonest_extension(files)
        files = self._without(
            files,
            f"no field {self.config.field!r}",
            lambda file: (
                _is_records(file) and extension(file.path) != main and file.size < PROBED and lacks_field(file)
            ),
        )
        if include == "all":
            return files
        if any(map(_is_records, files)):
            return self._beside_records(files, path)
        data = {file for file in files if not _is_note_or_script(file) and extension(file.path) not in naming.CODE}
        if naming.own_splits([file.path for file in data]) and _size(files) - _size(data) < max(_size(data), SMALL):
            return self._without(files, "notes or scripts", lambda file: file not in data)
        return files

    def _beside_records(self, files: list[File], path: str) -> list[File]:
        files = self._without(files, "notes or scripts", _is_note_or_script)
        records, texts = [file for file in files if _is_records(file)], [f for f in files if not _is_records(f)]
        others = {file for file in texts if ".txt" not in os.path.basename(file.path).lower()}
        if not records:
            return files
        if _size(others) <= max(_size(records) / 10, min(_size(records), SMALL)):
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


def _is_binary(file: File) -> bool:
    """By its extension, or where that says nothing, by a zero byte near its start, as git decides."""
    ending = extension(file.path)
    if ending in naming.NOT_TEXT:
        return not file.path.endswith("brown.zip")
    is_known = ending == ".txt" or ending in naming.CODE or ending in naming.MARKUP or file.has_records
    if is_known or file.compression or "16" in file.encoding or "32" in file.encoding:
        return False
    with open(file.path, "rb") as stream:
        return b"\0" in stream.read(1000)


def _is_records(file: File) -> bool:
    """`data.format=jsonl` does not make records of a script."""
    ending = extension(file.path)
    return file.has_records and ending not in naming.CODE and ending not in naming.MARKUP


def _is_note_or_script(file: File) -> bool:
    ending = extension(file.path)
    return ending in naming.SCRIPTS or (naming.is_note(file.path) and ending not in (".jsonl", ".parquet"))


def _commonest_extension(files: list[File]) -> str:
    sizes: dict[str, int] = {}
    for file in files:
        sizes[extension(file.path)] = sizes.get(extension(file.path), 0) + file.size
    return max(sizes, key=sizes.__getitem__, default="")


def _sizes(files: Iterable[File]) -> dict[str, int]:
    return {file.path: file.size for file in files}


def _size(files: Iterable[File]) -> int:
    return sum(file.size for file in files)
