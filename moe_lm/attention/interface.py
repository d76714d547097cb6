"""Causal grouped-query attention."""

from dataclasses import dataclass

import flax.linen as nn
from jaxtyping import Array, Float

from lm_core.model import Inputs, Mode
from lm_core.settings import Part
from moe_lm.attention.rope import rotate
from moe_lm.kernels.attention import attention_logits
from moe_lm.kernels.cache import attend_with_cache
from moe_lm.kernels.choice import attention_kernel
from moe_lm.layers import Layer, Stream
from moe_lm.sizes import Sizes

Queries = Float[Array, "batch length heads size"]
Keys = Float[Array, "batch length kv_heads size"]


@dataclass(frozen=True, kw_only=True)
class Attention(Part):
    """Mixtral's attention. A subclass's fields are its settings, under `model.attention`."""

    def attend(self, layer: "AttentionLayer", x: Stream, inputs: Inputs, mode: Mode) -> Stream:
        queries, keys, values = self.project(layer, x)
        queries, keys = (rotate(heads, inputs.positions, layer.config.rope_base) for heads in (queries, keys))
        mixed = layer.mix(queries, keys, values, inputs, mode)
        return layer.linear("output", mixed.reshape(*x.shape[:2], -1), layer.config.dim)

    def project(self, layer: "AttentionLayer", x: Stream) -> tuple[Queries, Keys, Keys]:
        config = layer.config
        queries = layer.linear("query", x, config.num_heads * config.head_size, role="query_key")
        keys = layer.linear("key", x, config.num_kv_heads * config.head_size, role="query_key")
        values = layer.linear("value", x, config.num_kv_heads * config.head_size)
        shape = *x.shape[:2], -1, config.head_size
        return queries.reshape(shape), keys.reshape(shape), values.reshape(shape)

    def flops_per_token(self, config: Sizes, seq_len: int) -> float:
        """Of the matmuls that have no weights, forward and backward. Only the keys that a query can see count."""
        window = min(seq_len, config.sliding_window or seq_len)
        return 12 * config.num_heads * config.head_size * (window - window * (window - 1) / (2 * seq_len))


class AttentionLayer(Layer):
    attention: Attention

    @nn.compact
    def __call__(self, x: Stream, inputs: Inputs, mode: Mode) -> Stream:
        return self.attention.attend(self, x.astype(self.config.compute_dtype), inputs, mode)

    def mix(self, queries: Queries, keys: Keys, values: Keys, inputs: Inputs, mode: Mode) -> Queries:
        """softmax(q k^T / sqrt(size)) v over the window in each token's own document, cached while decoding."""
        config = self.config
        window = config.sliding_window or max(queries.shape[1], mode.decode_length)
        queries, keys, values = (heads.astype(config.compute_dtype) for heads in (queries, keys, values))
        kernel = attention_kernel(config)
        if mode.decode_length:
            return attend_with_cache(self, kernel, queries, keys, values, inputs.positions, window, mode.decode_length)
        return kernel(queries, keys, values, inputs.positions, window)

    def logits(self, queries: Queries, keys: Keys, inputs: Inputs) -> Float[Array, "batch heads length length"]:
        """What the softmax in `mix` reads, and -inf where it is masked. It costs a second matmul: use it to log."""
        return attention_logits(queries, keys, inputs.positions, self.config.sliding_window or queries.shape[1])
