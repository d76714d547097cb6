"""The word-level model of Bengio et al. (2003) on the Brown corpus (Francis and Kucera), at the paper's sizes.

`--config.model.direct=True` adds its direct connections, and `octavo eval --ngram=3 --ngram_weight=0.5` mixes it with
a trigram. The optimizer is today's: the paper ran SGD for weeks.
"""

from octavo import Config, DataConfig, MLPConfig, OptimizerConfig

BROWN = (
    "https://raw.githubusercontent.com/nltk/nltk_data/5db857e6f7df11eabb5e5665836db9ec8df07e28"
    "/packages/corpora/brown.zip#sha256=9b275f9b3b95d7bd66ccfb7cd259f445a13bbe5d1f4107aba09fd3e8364bafa6"
)


def get_config() -> Config:
    return Config(
        model=MLPConfig(context=4, embed_dim=30, hidden_dim=100),
        # The paper's split by position, and its rare words counted over all splits, so that the margins compare.
        # Every start says that the vocabulary has seen the held-out splits.
        data=DataConfig(path=BROWN, split="bengio", tokenizer="word", min_count=4, seq_len=1),
        optimizer=OptimizerConfig(
            learning_rate=8e-3, schedule="wsd", warmup=0.01, cooldown=0.8, weight_decay=0.15, beta2=0.999
        ),
        steps=4700,
        batch_size=512,
        log_every=50,
        eval_every=1200,
    )
