"""An expert's formula: y = down(activate(a(x), b(x), ...)), where a, b, ... and down are matrices."""

import abc
import inspect
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from lm_core.errors import require
from lm_core.settings import Part

Hidden = Float[Array, "*rows hidden"]


@dataclass(frozen=True, kw_only=True)
class Expert(Part, abc.ABC):
    """A subclass's fields are its settings, under `model.expert`."""

    @abc.abstractmethod
    def activate(self, *hidden: Any, **_: Any) -> Hidden:
        """Each named argument is the input times a matrix of that name.

        It must be elementwise, because kernels and devices each compute some of the tokens and hidden units.
        """

    @property
    def matrices(self) -> tuple[str, ...]:
        return *inspect.signature(self.activate).parameters, "down"

    def require_elementwise(self) -> None:
        hidden = np.random.default_rng(0).standard_normal((len(self.matrices) - 1, 4, 4), np.float32)
        with jax.set_mesh(None):
            whole, part = jax.jit(lambda x: (self.activate(*x)[2:, 2:], self.activate(*x[:, 2:, 2:])))(hidden)
        require(
            np.allclose(whole, part, rtol=1e-4, atol=1e-5),
            f"{type(self).__name__}.activate must be elementwise, and keep the shape of its arguments: kernels and "
            "devices each compute only some of the tokens and hidden units. Write other formulas in a Block.",
        )


@dataclass(frozen=True, kw_only=True)
class SwiGLU(Expert):
    """Mixtral's expert (Shazeer, 2020)."""

    def activate(self, gate: Hidden, up: Hidden) -> Hidden:
        return jax.nn.silu(gate) * up
