"""The neural probabilistic language model of Bengio et al. (2003), as makemore rebuilds it."""

from mlp_lm.model import MLP, MLPConfig, gather_contexts

__all__ = ["MLP", "MLPConfig", "gather_contexts"]
