"""Mixtral 8x7B from scratch, on 128 chips or a multiple. The paper gives the model, but no recipe: that is ours."""

from octavo import Config, DataConfig, MeshConfig, OptimizerConfig, TransformerConfig


def get_config() -> Config:
    return Config(
        model=TransformerConfig(
            vocab_size=32_000,
            dim=4096,
            num_layers=32,
            num_heads=32,
            num_kv_heads=8,
            expert_dim=14_336,
            num_experts=8,
            top_k=2,
            dtype="bfloat16",
            remat=True,
        ),
        # Make it with `octavo prepare --vocab_size=32000 --out=data/corpus`, or set data.path.
        data=DataConfig(path="data/corpus", tokenizer="bpe", vocab_size=32_000, seq_len=4096),
        optimizer=OptimizerConfig(learning_rate=3e-4, warmup=0.01, weight_decay=0.1),
        mesh=MeshConfig(fsdp=16, expert=8),
        steps=250_000,
        batch_size=1024,
        microbatches=2,
        eval_every=1000,
        eval_tokens=2**22,
        checkpoint_seconds=1800,
    )
