"""The MLP of "Makemore Part 2", exactly. The names are from Andrej Karpathy's makemore (US Social Security data)."""

from octavo import Config, DataConfig, MLPConfig, OptimizerConfig

NAMES = (
    "https://raw.githubusercontent.com/karpathy/makemore/988aa59e4d8fefa526d06f3b453ad116258398d4/names.txt"
    "#sha256=0a30b5557f192f32ab962680889aac5f6fda0f4cecf40a6d0b5694f58ea8cc4d"
)


def get_config() -> Config:
    return Config(
        # The article's prose says 4 characters of context. Its code, which its losses come from, uses 5.
        model=MLPConfig(context=5, embed_dim=10, hidden_dim=10, initialisation="normal", dtype="float32"),
        data=DataConfig(
            path=NAMES,
            format="list",
            tokenizer="char",
            seq_len=1,
            # This split lets repeated names leak into validation, and every start says how many. It stays so that
            # losses compare with the article's.
            split="makemore",
            validation_fraction=0.1,
            test_fraction=0.1,
        ),
        optimizer=OptimizerConfig(name="sgd", learning_rate=0.1, boundaries=(0.5,), decay=0.1, clip_norm=None),
        steps=200_000,
        batch_size=32,
        log_every=2000,
        eval_every=50_000,
    )
