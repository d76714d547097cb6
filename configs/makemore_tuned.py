"""The best MLP that we found for makemore's names in two minutes on 2 cores. It keeps the article's leaky split."""

from dataclasses import replace

from octavo import Config, MLPConfig, OptimizerConfig, load_config


def get_config() -> Config:
    return replace(
        load_config("makemore"),
        model=MLPConfig(context=10, embed_dim=24, hidden_dim=384, num_layers=2, activation="gelu", dropout=0.25),
        optimizer=OptimizerConfig(
            learning_rate=4e-3, schedule="wsd", warmup=0.02, cooldown=0.8, weight_decay=0.25, beta2=0.99
        ),
        steps=13_000,
        batch_size=512,
        log_every=250,
        eval_every=3250,
    )
