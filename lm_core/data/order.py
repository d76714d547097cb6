"""A seeded shuffle that is computed, not stored: any place in any epoch, with no table."""

import numpy as np
from jaxtyping import Int, UInt

ROUNDS = 4


def mix(x: UInt[np.ndarray, "*n"]) -> UInt[np.ndarray, "*n"]:
    """A 64-bit integer hash (SplitMix64's finaliser)."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def shuffle(index: Int[np.ndarray, " n"], size: int, key: UInt[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Where each index goes in the permutation of `range(size)` that its key selects.

    A Feistel network permutes a nearly square grid of at least `size` cells. The few results that fall outside are
    permuted again until they fall inside, which keeps it one to one.
    """
    width = int(size**0.5) + 1
    height = -(-size // width)
    left, right = np.divmod(index.astype(np.uint64), width)
    for round_ in range(ROUNDS):
        modulus = width if round_ % 2 else height
        noise = (mix(right * ROUNDS + round_ + key) >> 32) * modulus >> 32
        left += noise
        left, right = right, np.minimum(left, left - modulus)  # Modulo, since an unsigned difference wraps around.
    result = (left * width + right).astype(np.int64)
    outside = result >= size
    if outside.any():
        result[outside] = shuffle(result[outside], size, key[outside])
    return result
