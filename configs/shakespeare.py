"""A small transformer on Tiny Shakespeare, by character. The text is from Andrej Karpathy's char-rnn."""

from octavo import Config, DataConfig, OptimizerConfig, TransformerConfig

TINY_SHAKESPEARE = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e"
    "/data/tinyshakespeare/input.txt#sha256=86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
)


def get_config() -> Config:
    return Config(
        # Dense: on 1 MB of text, 8 experts take longer to reach the same loss.
        model=TransformerConfig(dim=96, num_layers=3, num_experts=1, expert_dim=256, rope_base=1000, init_std=0.05),
        # The first 90% trains and the rest validates, as in nanoGPT, so that the losses compare. No passage of this
        # file is in both, so nothing is cut; every start gives the leaked share.
        data=DataConfig(
            path=TINY_SHAKESPEARE,
            format="text",
            tokenizer="char",
            seq_len=128,
            validation_fraction=0.1,
            test_fraction=0,
        ),
        optimizer=OptimizerConfig(
            name="muon", learning_rate=8e-3, schedule="wsd", warmup=0.02, cooldown=0.8, weight_decay=0.1
        ),
        steps=2400,
        batch_size=16,
        eval_every=800,
        eval_tokens=120_000,  # All of it.
    )
