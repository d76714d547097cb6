"""Experts as the kernels see them: their matrices, and the elementwise formula between those."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from flax import struct
from jaxtyping import Array, Float

from lm_core.backend.precision import matmul
from lm_core.statistics import sowing_into

Matmul = Callable[[Array, Array], Array]


class Experts(struct.PyTreeNode):
    """The weights of one expert, or of a stack of them.

    Each matrix is `[outputs, inputs]`, as Hugging Face stores it. So an expert is a few contiguous blocks that can be
    mapped from a file as they are, and decoding reads each row of weights once, in order.
    """

    up: tuple[Float[Array, "*experts hidden dim"], ...]
    """One for each argument of the formula."""
    down: Float[Array, "*experts dim hidden"]
    formula: Any = struct.field(pytree_node=False)

    @classmethod
    def of(cls, formula: Any, matrices: Sequence[Any]) -> Self:
        return cls(tuple(matrices[:-1]), matrices[-1], formula)

    def __call__(self, x: Float[Array, "*rows dim"]) -> Float[Array, "*rows dim"]:
        return self.project_down(self.project_up(x))

    def project_up(self, x: Float[Array, "*rows dim"], matmul: Matmul = matmul) -> list[Float[Array, "*rows hidden"]]:
        return [matmul(x, matrix) for matrix in self.up]

    def activate(self, *hidden: Float[Array, "*rows hidden"]) -> Float[Array, "*rows hidden"]:
        with sowing_into("an expert's formula, which runs inside the kernels"):
            return self.formula.activate(*hidden).astype(hidden[0].dtype)

    def project_down(
        self, hidden: Sequence[Float[Array, "*rows hidden"]], matmul: Matmul = matmul
    ) -> Float[Array, "*rows dim"]:
        return matmul(self.activate(*hidden), self.down)
