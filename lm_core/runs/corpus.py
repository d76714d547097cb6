"""Finding the corpus that a run was trained on."""

from lm_core.data.prepare import find_cached, open_corpus
from lm_core.data.report import say
from lm_core.data.store import Corpus
from lm_core.errors import UserError, require
from lm_core.runs.folder import Run


def run_corpus(run: Run | None) -> Corpus:
    """What the run was trained on: from the cache, or else from where it was."""
    if run is None:
        raise UserError("A Hugging Face model has no splits. Pass the text to score as --data=PATH.")
    if corpus := find_cached(run.corpus_fingerprint):
        say(corpus.reports, leaks_only=True)
        return corpus
    try:
        corpus = open_corpus(run.config.data, run.tokenizer)
    except UserError as error:
        raise UserError(f"{error}\nThis run's splits need its corpus. To score other text, pass --data.") from error
    require(
        corpus.fingerprint == run.corpus_fingerprint,
        f"{', '.join(run.config.data.paths)} has changed since this run was trained. "
        "To score it as it is, pass it as --data.",
    )
    return corpus
