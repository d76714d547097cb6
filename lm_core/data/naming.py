"""What a file's name says: whether it is data at all, and which of a dataset's own splits it belongs to."""

import collections
import functools
import glob
import operator
import os
import re
from collections.abc import Iterable
from typing import Literal

from lm_core.data.files import FORMATS, extension
from lm_core.errors import UserError

Kind = Literal["note", "code", "markup", "data"]


def _extensions(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


ARCHIVES = _extensions("zip tar tgz xz 7z rar arrow")
NOT_TEXT = ARCHIVES | _extensions(
    "png jpg jpeg gif svg svgz webp ico bmp tif tiff eps ps pdf doc docx odt rtf epub xls xlsx ods ppt pptx mp3 mp4 "
    "wav flac ogg ttf otf woff woff2 whl jar pyc pyo dll exe class npy npz pkl safetensors sqlite db"
)
CODE = _extensions(
    "sh bash bat ps1 ipynb yaml yml toml cfg ini lock log md5 sha256 bib cff "
    "py pyi js jsx mjs ts tsx c h cc cpp hpp cu cs java kt scala go rs rb php pl lua r jl swift hs sql css"
)
LANGUAGES = _extensions("cs pl")
"""C# and Perl, or Czech and Polish. Only the content tells."""
MARKUP = _extensions("md rst html htm tex")
CACHES = ("__pycache__", "__MACOSX", "node_modules")

_NOTE = re.compile(
    r"(readme|licen[cs]e|(\w+[-_])?requirements)([-_.].*)?|(copying|notice|citation|changelog|makefile|dockerfile|urls"
    r"|robots|checksums?|(md5|sha\d+)sums?|data(set)?_?(card|infos?|dict))(\.\w+)?"
    r"|(vocab|merges|labels|urls_\w+)\.(txt|json)|.*\.(vocab|feat)"
)
_KEYWORDS = {
    "train": "train|training|trainval|trn",
    "test": "(?:news|dev)?test|tests|testb|tst|testing|eval|evaluation|hold[-_]?out|held[-_]?out",
    "validation": "validation|validate|valid|val|(?:news)?dev|development|testa",
}
"""The hub's words, and those of WMT, CoNLL and FLORES. A name with two, such as train_val, takes the first here."""
_SPLIT_WORDS = {
    split: re.compile(rf"(?<![^\W\d_])({words})([-_ ]?(set|data|split))?(?![^\W\d_])")
    for split, words in _KEYWORDS.items()
}
_ANY_WORD = re.compile("|".join(word.pattern for word in _SPLIT_WORDS.values()))
_NUMBERING = re.compile(r"\d+-of-\d+(-[0-9a-f]{16})?|\b(split|partial)\b|[\W\d_]+")


def kind_of(path: str) -> Kind:
    ending = extension(path)
    if _NOTE.fullmatch(os.path.basename(path).lower()) and ending not in (".jsonl", ".parquet"):
        return "note"
    return "code" if ending in CODE else "markup" if ending in MARKUP else "data"


def has_split_word(path: str) -> bool:
    return bool(_ANY_WORD.search(_words(path)))


def own_splits(files: dict[str, tuple[Kind, int]]) -> dict[str, str]:
    """The split of each file whose name, or whose folder's, gives one. `files` has their kinds and sizes."""
    paths = [path for path, (kind, _) in files.items() if kind != "note"]
    if len(paths) < 2:
        return {}
    whole = [os.path.abspath(path) for path in paths]
    skipped = len(os.path.commonpath(whole))
    if not has_split_word("\n".join(path[skipped:] for path in whole)):  # Quick, for the usual large folder.
        return {}
    parts = dict(zip(paths, _telling([_parts(path[skipped:].lstrip(os.sep)) for path in whole]), strict=True))
    splits: dict[str, str | None] = {}
    for kind in ("code", "markup"):
        # Here train.py, training.md and a folder of tests are ordinary, unless nearly everything is named so.
        plain = {path: _plain_split(path, names, kind) for path, names in parts.items() if files[path][0] == kind}
        named, size = (sum(files[path][1] for path in each) for each in (filter(plain.get, plain), plain))
        splits |= plain if "train" in plain.values() and named >= 0.9 * size else {}
    data = {path: names for path, names in parts.items() if files[path][0] == "data"}
    is_repository = 2 * sum(files[p][1] for p in parts if p not in data) > sum(files[p][1] for p in data)
    if "train" in splits.values() or _names_its_splits(list(data.values()), is_repository):
        splits |= {path: _split_of(names, alone=True) or _split_of(names) for path, names in data.items()}
    elif not is_repository:
        # With no training split named, neither the_test.txt nor a folder of notes deep down named dev is a split.
        for path, names in data.items():
            splits[path] = _split_of(names if extension(path) in FORMATS else names[:1], alone=True)
    return {path: split for path, split in splits.items() if split}


def declared_splits(card: str) -> dict[str, str]:
    """The held-out files that the YAML of a hub dataset's README.md declares, by absolute path."""
    with open(card, "rb") as file:
        if file.read(3) != b"---" or b"data_files" not in file.read():
            return {}
    import huggingface_hub

    splits = {}
    try:
        for config in (huggingface_hub.metadata_load(card) or {}).get("configs") or []:
            folder = os.path.abspath(os.path.join(os.path.dirname(card), config.get("data_dir", "")))
            entries = config.get("data_files")
            for entry in entries if isinstance(entries, list) else []:
                if isinstance(entry, dict) and (split := _split_of([_words(entry["split"])])) not in (None, "train"):
                    for pattern in [entry["path"]] if isinstance(entry["path"], str) else entry["path"]:
                        for match in glob.glob(pattern, root_dir=folder, recursive=True):
                            splits[os.path.normpath(os.path.join(folder, match))] = str(split)
    except Exception as error:  # Broken YAML, or values of any other shape.
        problem = f"{card} declares its splits in YAML that cannot be read ({type(error).__name__}: {error})."
        raise UserError(f"{problem} Mend it, or name the data files with a glob.") from error
    return splits


def _plain_split(path: str, names: list[str], kind: str) -> str | None:
    """Only a folder gives code a split. Markup may also be named train.md, but training.md is a manual's page."""
    has_name = kind == "markup" and not os.path.basename(path).lower().startswith("training")
    return _split_of(names if has_name else names[:-1], alone=True)


def _words(path: str) -> str:
    """In lower case. TrainSet is two words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path).lower()


def _parts(path: str) -> list[str]:
    """The names of its folders and its own, without the extension."""
    *folders, name = _words(path).split(os.sep)
    ending = extension(name)
    return [*folders, name[: name.rindex(ending)] if ending and not _split_of([ending]) else name]


def _telling(paths: list[list[str]]) -> list[list[str]]:
    """Less the words that tell no split apart: those in every path, and a folder's whose content is split again."""
    texts = ["/".join(names) for names in paths]
    counts = (collections.Counter(match[0] for match in _ANY_WORD.finditer(text)) for text in texts)
    for word, count in functools.reduce(operator.and_, counts).items():
        texts = [re.sub(rf"(?<![^\W\d_]){word}(?![^\W\d_])", "", text, count=count) for text in texts]
    paths = [text.split("/") for text in texts]
    trains = functools.cache(lambda name: _split_of([name], alone=True) == "train")
    parents = {tuple(names[:depth]) for names in paths for depth, name in enumerate(names) if trains(name)}
    return [
        ["" if tuple(names[:depth]) in parents and trains(name) else name for depth, name in enumerate(names, 1)]
        for names in paths
    ]


def _split_of(names: Iterable[str], alone: bool = False) -> str | None:
    """That of the outermost name with a split's word in it. `alone` allows nothing beside the word but numbers."""
    for name in names:
        for split, word in _SPLIT_WORDS.items():
            if word.search(name) and not (alone and _rest([name])):
                return split
    return None


def _rest(names: list[str]) -> str:
    """What is left of a path without the words for splits and the numbers of shards."""
    return _NUMBERING.sub("", _ANY_WORD.sub(" ", "/".join(names)))


def _names_its_splits(paths: list[list[str]], needs_train: bool) -> bool:
    """Whether every name gives a split, one is plainly `train`, or two differ in little but their split."""
    splits = [_split_of(names) for names in paths]
    if set(splits) <= {None, "train"} or (needs_train and "train" not in splits):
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
