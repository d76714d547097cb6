"""What a file's name says: whether it is data at all, and which of a dataset's own splits it belongs to."""

import os
import re
from collections.abc import Iterable

from lm_core.data.files import FORMATS, extension


def _extensions(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


ARCHIVES = _extensions("zip tar tgz xz 7z rar arrow")
NOT_TEXT = ARCHIVES | _extensions(
    "png jpg jpeg gif svg svgz webp ico bmp tif tiff eps ps pdf doc docx odt rtf epub xls xlsx ods ppt pptx mp3 mp4 "
    "wav flac ogg ttf otf woff woff2 whl jar pyc pyo so dll exe class npy npz pkl pt safetensors sqlite db"
)
SCRIPTS = _extensions("sh bash bat ps1 ipynb yaml yml toml cfg ini lock log md5 sha256 bib cff")
"""These fetch, build or describe a dataset. Among other source code they are text like any other."""
CODE = SCRIPTS | _extensions(
    "py pyi js jsx mjs ts tsx c h cc cpp hpp cu cs java kt scala go rs rb php pl lua r jl swift hs sql css"
)
MARKUP = _extensions("md rst html htm tex")
CACHES = ("__pycache__", "__MACOSX", "node_modules")

_NOTE = re.compile(
    r"(readme|licen[cs]e|requirements)([-_.].*)?|(copying|notice|citation|changelog|makefile|dockerfile|robots|urls"
    r"|checksums?|(md5|sha\d+)sums?|data(set)?_?(card|infos?|dict))(\.\w+)?"
)
_KEYWORDS = {
    "train": "train|training",
    "test": "test|testing|eval|evaluation|hold[-_]?out|held[-_]?out",
    "validation": "validation|valid|val|dev",
}
"""The hub's words, and a few more. A name with two of them, such as train_val, takes the first split here."""
_SPLIT_WORDS = {
    split: re.compile(rf"(?<![^\W\d_])({words})([-_ ]?(set|data|split))?(?![^\W\d_])")
    for split, words in _KEYWORDS.items()
}
_NUMBERING = re.compile(r"\d+-of-\d+(-[0-9a-f]{16})?|\b(split|partial)\b|[\W\d_]+")


def is_note(path: str) -> bool:
    return bool(_NOTE.fullmatch(os.path.basename(path).lower()))


def own_splits(paths: list[str]) -> dict[str, str]:
    """The split of each file whose name, or whose folder's, gives one. Empty unless some are held out and some not."""
    if len(paths) < 2:
        return {}
    whole = [os.path.abspath(path) for path in paths]
    skipped = len(os.path.commonpath(whole))
    if not _split_of([_words("\n".join(path[skipped:] for path in whole))]):  # Quick, for the usual large folder.
        return {}
    parts = {path: _parts(absolute[skipped:].lstrip(os.sep)) for path, absolute in zip(paths, whole, strict=True)}
    if any(extension(path) in CODE for path in paths):
        # In source code, train.py and a folder of tests are ordinary. Only one folder per split counts.
        splits = {path: _split_of(names[:-1][:1], alone=True) for path, names in parts.items()}
        if all(splits.values()):
            return _checked(splits)
        named = [path for path in paths if extension(path) not in CODE]
        parts = {path: parts[path] for path in named} if _names_its_splits([parts[path] for path in named]) else {}
    if _names_its_splits(list(parts.values())):
        splits = {path: _split_of(names, alone=True) or _split_of(names) for path, names in parts.items()}
    else:
        splits = {path: _without_train(path, names) for path, names in parts.items()}
    return _checked({path: splits.get(path) for path in paths})


def _without_train(path: str, names: list[str]) -> str | None:
    """Where nothing is named as the training split, neither the_test.txt nor a folder of notes named dev is a split."""
    ending = extension(path)
    return None if ending in MARKUP else _split_of(names if ending in FORMATS else names[:1], alone=True)


def _checked(splits: dict[str, str | None]) -> dict[str, str]:
    is_training = {split in (None, "train") for split in splits.values()}
    return {path: split for path, split in splits.items() if split} if len(is_training) == 2 else {}


def _words(path: str) -> str:
    """In lower case. TrainSet is two words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path).lower()


def _parts(path: str) -> list[str]:
    """The names of its folders and its own, without the extension."""
    *folders, name = _words(path).split(os.sep)
    ending = extension(name)
    return [*folders, name[: name.rindex(ending)] if ending and not _split_of([ending]) else name]


def _split_of(names: Iterable[str], alone: bool = False) -> str | None:
    """That of the outermost name with a split's word in it. `alone` allows nothing beside the word but numbers."""
    for name in names:
        for split, word in _SPLIT_WORDS.items():
            if word.search(name) and not (alone and _rest([name])):
                return split
    return None


def _rest(names: list[str]) -> str:
    """What is left of a path without the words for splits and the numbers of shards."""
    rest = "/".join(names)
    for word in _SPLIT_WORDS.values():
        rest = word.sub(" ", rest)
    return _NUMBERING.sub("", rest)


def _names_its_splits(paths: list[list[str]]) -> bool:
    """Whether every name gives a split, one is plainly `train`, or two differ in little but their split."""
    splits = [_split_of(names) for names in paths]
    if set(splits) <= {None, "train"}:
        return False
    if all(splits) or any(_split_of(names, alone=True) == "train" for names in paths):
        return True
    training: set[str] = set()
    held_out: set[str] = set()
    for names, split in zip(paths, splits, strict=True):
        side = training if split in (None, "train") else held_out
        # Folders such as news-train and news-test hold files of other names.
        depth = next((depth for depth, name in enumerate(names, 1) if _split_of([name])), None)
        side.add(_rest(names[:depth]))
    return bool(training & held_out)
