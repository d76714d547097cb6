"""Any model's embedding table: nearest neighbours by cosine similarity, and a projection to two dimensions."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from lm_core.data.spelling import label
from lm_core.errors import UserError, require
from lm_core.inference.trained import Trained
from lm_core.mesh import fetch


class Neighbour(NamedTuple):
    token: str
    id: int
    similarity: float


class Projection(NamedTuple):
    points: Float[np.ndarray, "vocab 2"]
    axes: list[str]


class Embeddings:
    """A model's input embeddings, without the rows that only pad the table."""

    def __init__(self, model: Trained) -> None:
        self.tokenizer = tokenizer = model.tokenizer
        table = model.config.embedding_table(model.variables)
        require(table is not None, 'This model has no parameter with the role "embedding".')
        self.table = np.asarray(fetch(table)[: tokenizer.vocab_size], np.float32)
        self.directions = self.table / np.maximum(np.linalg.norm(self.table, axis=1, keepdims=True), 1e-30)
        self.labels = [label(tokenizer, token) for token in range(len(self.table))]

    def find(self, token: str | int) -> list[int]:
        """The ids of a token, given as an id, as text or as its label: with and without a leading space."""
        if not isinstance(token, str):
            require(token in range(len(self.labels)), f"No token has id {token}. The last is {len(self.labels) - 1}.")
            return [token]
        written = token.translate({ord(" "): "␣", ord("\n"): r"\n", ord("\t"): r"\t"})
        # If two tokens have the same label, the earlier is a fallback byte that the tokenizer never uses.
        ids = {label: id_ for id_, label in enumerate(self.labels)}
        if found := [ids[label] for label in (written, f"␣{written}") if written and label in ids]:
            return found
        pieces = [self.labels[piece] for piece in self.tokenizer.backend.encode(token, add_special_tokens=False).ids]
        options = dict.fromkeys([*difflib.get_close_matches(written, self.labels), *pieces[:5]] or self.labels[1:6])
        raise UserError(f"{token!r} is not one token of this vocabulary. Try one of: {' '.join(options)}")

    def nearest(self, token: int, count: int) -> list[Neighbour]:
        require(count > 0, f"count must be positive, not {count}.")
        similarities = self.directions @ self.directions[token]
        best = np.argpartition(-similarities, min(count, len(similarities) - 1))[: count + 1]
        order = best[np.lexsort((best, -similarities[best]))]
        others = order[order != token][:count].tolist()
        return [Neighbour(self.labels[other], other, float(similarities[other])) for other in others]

    def project(self, dims: Sequence[int] | None = None) -> Projection:
        """Two of the table's own dimensions; without `dims`, the first principal components of a wider table."""
        width = self.table.shape[1]
        if dims is None and width > 2:
            return principal_components(self.directions)
        dims = (0, width - 1) if dims is None else dims
        require(
            len(dims) == 2 and all(dim in range(width) for dim in dims),
            f"dims must be two numbers from 0 to {width - 1}, not {tuple(dims)}.",
        )
        return Projection(self.table[:, list(dims)], [f"dimension {dim}" for dim in dims])


def principal_components(directions: Float[np.ndarray, "vocab dim"]) -> Projection:
    """PCA of unit vectors, so that the plot agrees with cosine similarity and a few long rows cannot dominate."""
    centred = directions - directions.mean(axis=0)
    variances, vectors = np.linalg.eigh(centred.T @ centred)
    points, explained = centred @ vectors[:, :-3:-1], variances[:-3:-1] / max(variances.sum(), 1e-30)
    # An eigenvector's sign is arbitrary. Fixing it gives the same picture on every machine.
    points *= np.where((points**3).sum(axis=0) < 0, -1, 1)
    axes = [f"principal component {number} ({share:.0%} of the variance)" for number, share in enumerate(explained, 1)]
    return Projection(points, axes)
