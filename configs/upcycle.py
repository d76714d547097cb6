"""Upcycles SmolLM2-135M (Hugging Face, Apache 2.0): its feed-forward blocks become 4 experts each, top-2.

The result has 373M parameters and starts at SmolLM2's loss. Weights, gradients and AdamW's state take 6 GB.
"""

from octavo import Config, DataConfig, OptimizerConfig, TransformerConfig


def get_config() -> Config:
    return Config(
        init_from="HuggingFaceTB/SmolLM2-135M",
        model=TransformerConfig(
            dim=576,
            num_layers=30,
            num_heads=9,
            num_kv_heads=3,
            expert_dim=1536,
            rope_base=1e5,
            tie_embeddings=True,
            num_experts=4,
            top_k=2,
        ),
        data=DataConfig(path="builtin:python", format="text", seq_len=256),
        # A low rate and a warm-up, because the weights are already good.
        optimizer=OptimizerConfig(name="adamw", learning_rate=1e-4, warmup=0.1),
        steps=200,
        batch_size=4,
        eval_every=100,
        eval_tokens=4096,
    )
