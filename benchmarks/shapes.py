"""The model shapes that benchmarks use."""

from typing import Any, Literal

from octavo import Config, DataConfig, OptimizerConfig, TransformerConfig


def _shape(vocab_size: int, batch_size: int, seq_len: int, **model: Any) -> Config:
    return Config(
        model=TransformerConfig(vocab_size=vocab_size, **model),
        # Real text, so that the routing is as uneven as it really is.
        data=DataConfig(path="builtin:python", vocab_size=vocab_size, seq_len=seq_len),
        optimizer=OptimizerConfig(name="adamw", learning_rate=3e-4, weight_decay=0.1),
        batch_size=batch_size,
    )


Shape = Literal["S", "M", "L", "G", "fine"]
SHAPES = {
    "S": _shape(257, 16, 128, dim=128, expert_dim=448, num_layers=4, num_heads=4, num_kv_heads=2),
    "M": _shape(4096, 8, 256, dim=256, expert_dim=896, num_layers=4, num_heads=8, num_kv_heads=2),
    "L": _shape(8192, 4, 512, dim=512, expert_dim=1792, num_layers=4, num_heads=8, num_kv_heads=2),
    "G": _shape(32000, 8, 2048, dim=1024, expert_dim=3584, num_layers=8, num_heads=16, num_kv_heads=4),
    "fine": _shape(4096, 8, 256, dim=256, expert_dim=128, num_layers=4, num_heads=8, num_experts=64, top_k=8),
}
