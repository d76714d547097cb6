import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lm_core.dropout import Dropout


def test_units_are_dropped_independently_at_the_rate_and_the_mean_is_kept():
    def drop(key):
        return Dropout(0.3, training=True).apply({}, jnp.ones((128, 128)), rngs=key)

    x = np.asarray(jax.jit(jax.vmap(drop))(jax.random.split(jax.random.key(0), 64)))
    assert np.unique(x) == pytest.approx([0, 1 / 0.7])
    assert x.mean() == pytest.approx(1, abs=0.003)
    for axis in range(3):
        assert abs(np.corrcoef(x.ravel(), np.roll(x, 1, axis).ravel())[0, 1]) < 0.005
