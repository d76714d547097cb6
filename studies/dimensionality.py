"""The curse of dimensionality: what does more context cost an n-gram, and an MLP, and what does each gain by it?"""

from collections.abc import Iterator

import octavo
from lm_core.data.prepare import open_corpus
from octavo.baselines import fit_ngram
from studies import common


def get_config() -> octavo.Config:
    return octavo.Config(
        model=octavo.MLPConfig(embed_dim=16, hidden_dim=256),
        # Split by hash: in the article's split, names leak from training, which rewards memorising.
        data=octavo.DataConfig(
            path="data/names.txt",
            format="list",
            tokenizer="char",
            seq_len=1,
            validation_fraction=0.1,
            test_fraction=0.1,
        ),
        optimizer=octavo.OptimizerConfig(
            learning_rate=8e-3, schedule="wsd", cooldown=0.8, weight_decay=0.1, beta2=0.99
        ),
        steps=6000,
        batch_size=256,
        log_every=200,
        eval_every=10_000,
        sample_every=None,
    )


def get_sweep() -> octavo.Sweep:
    return octavo.Sweep(grid={"model.context": (1, 2, 3, 4, 6, 10), "seed": common.SEEDS}, test=True)


def table() -> Iterator[dict[str, object]]:
    corpus = open_corpus(get_config().data)
    for row, [model, *_] in common.run("dimensionality", get_config(), get_sweep()):
        order = row.settings["model.context"] + 1
        yield {
            "Context": order - 1,
            "Full table": f"{corpus.tokenizer.vocab_size**order:.0e}",
            "n-gram parameters": f"{fit_ngram(corpus, order).parameters:,}",
            "n-gram test loss": f"{octavo.evaluate(model, 'test', ngram=order)['test'].loss:.3f}",
            "MLP parameters": f"{row.total_parameters:,}",
            "MLP test loss": common.pooled(row, "test/loss"),
        }


if __name__ == "__main__":
    common.print_table(table())
