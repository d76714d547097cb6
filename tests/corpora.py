"""Small corpora, and reading their text back."""

import json

from lm_core.data import report
from lm_core.data.prepare import open_corpus
from octavo import DataConfig
from tests.helpers import made_up_words

WORDS = made_up_words(200)
SENTENCES = [" ".join(made_up_words(6, seed)) for seed in range(200)]


def prose(length, seed=1000):
    """Text that repeats no passage, of itself or of another seed's."""
    return " ".join(made_up_words(length // 3 + 1, seed))[:length]


def listen(monkeypatch):
    """A list that gets each line that is said about a corpus."""
    said = []
    monkeypatch.setattr(report.log, "log", lambda level, _, line: said.append(line))
    return said


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def json_lines(texts, field="text"):
    return "".join(json.dumps({"id": index, field: text}) + "\n" for index, text in enumerate(texts))


def corpus_at(path, **settings):
    return open_corpus(DataConfig(path=path, **{"tokenizer": "char", **settings}))


def corpus_of(path, content, **settings):
    return corpus_at(write(path, content), **{"format": "list", **settings})


def texts_of(split, tokenizer):
    texts, ids = [], []
    for id_ in split.stream.tolist():
        if id_ == tokenizer.end_id:
            texts.append(tokenizer.decode(ids))
            ids = []
        else:
            ids.append(id_)
    return texts


def documents(corpus, source="corpus"):
    """Each split's texts."""
    return {name: texts_of(split, corpus.tokenizer) for name, split in corpus.sources[source].splits.items()}
