"""The experts: the formula that you can replace, and the layer that mixes them."""

from moe_lm.experts.interface import Expert, SwiGLU

__all__ = ["Expert", "SwiGLU"]
