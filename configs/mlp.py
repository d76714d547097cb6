"""An MLP that invents first names, from the 6,800 in Faker. Needs no network."""

from octavo import Config, DataConfig, MLPConfig, OptimizerConfig


def get_config() -> Config:
    return Config(
        model=MLPConfig(context=5, embed_dim=16, hidden_dim=200, dropout=0.1),
        data=DataConfig(path="builtin:names", format="list", tokenizer="char", seq_len=1),
        optimizer=OptimizerConfig(learning_rate=5e-3, boundaries=(0.6, 0.8, 0.9), weight_decay=0.1),
        steps=6000,
        batch_size=128,
        log_every=100,
        eval_every=1000,
    )
