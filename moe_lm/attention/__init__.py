"""Attention: the part that you can replace, and its rotary embedding."""

from moe_lm.attention.interface import Attention, AttentionLayer
from moe_lm.attention.rope import rotate

__all__ = ["Attention", "AttentionLayer", "rotate"]
