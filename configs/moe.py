"""A small Mixtral, 8 experts and top-2, that learns Python from the standard library's source. Needs no network."""

from octavo import Config, DataConfig, OptimizerConfig, TransformerConfig


def get_config() -> Config:
    return Config(
        model=TransformerConfig(
            dim=96, num_layers=3, num_heads=4, num_kv_heads=2, expert_dim=128, num_experts=8, top_k=2
        ),
        data=DataConfig(path="builtin:python", format="text", tokenizer="bpe", vocab_size=1024, seq_len=128),
        # Tuned as a whole, for Muon. With another optimizer, start from a new `OptimizerConfig`.
        optimizer=OptimizerConfig(
            name="muon",
            learning_rate=8e-3,
            embedding_scale=4,
            head_scale=1.5,
            query_key_scale=1.6,
            schedule="step",
            warmup=0.02,
            weight_decay=0.1,
            clip_norm=0.25,
            beta1=0.7,
            beta2=0.99,
            muon_momentum=0.92,
            muon_iterations=3,
        ),
        steps=1200,
        batch_size=16,
    )
