"""Causal grouped-query attention: the layer, its rotary embedding and its kernels."""
