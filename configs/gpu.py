"""A Mixtral of 364M parameters, 137M of them active, for one GPU with 16 GB. It reads 2.6B tokens."""

from octavo import Config, DataConfig, OptimizerConfig, TransformerConfig


def get_config() -> Config:
    return Config(
        model=TransformerConfig(dim=768, num_layers=8, num_heads=12, num_kv_heads=4, expert_dim=2048),
        # Make it with `octavo prepare --vocab_size=32000 --out=data/corpus`, or set data.path.
        data=DataConfig(path="data/corpus", tokenizer="bpe", vocab_size=32_000, seq_len=1024),
        optimizer=OptimizerConfig(learning_rate=6e-4, warmup=0.02, weight_decay=0.1),
        steps=20_000,
        batch_size=128,
        microbatches=64,  # Fits the 12 GB that JAX takes, even in float32. Lower it on a larger card.
        eval_every=500,
        eval_tokens=2**20,
    )
