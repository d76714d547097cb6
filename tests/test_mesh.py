import jax
import pytest

from lm_core.mesh import MeshConfig, abstract_variables, load_rows, shardings
from lm_core.training.step import compute_gradients
from octavo import Config, DataConfig, MLPConfig, UserError
from tests.helpers import TINY, assert_close, init, on_devices, random_batch


def raw_gradients(meshes):
    config, batch, results = Config(model=TINY, data=DataConfig(path="unused")), jax.device_get(random_batch(8, 8)), []
    for settings in meshes:
        mesh = settings.build(TINY)
        variables = jax.device_put(init(TINY), shardings(abstract_variables(TINY, mesh)))
        with jax.set_mesh(mesh):
            rows = load_rows(lambda mine: jax.tree.map(lambda x: x[mine], batch), 8, mesh)
            gradients, _, metrics = jax.jit(compute_gradients, static_argnums=0)(
                config, variables, rows, jax.random.key(0)
            )
        results.append(jax.device_get((gradients, metrics)))
    return results


def test_raw_gradients_do_not_depend_on_the_mesh():
    [expected] = raw_gradients([MeshConfig()])
    for result in on_devices(8, raw_gradients, [MeshConfig(expert=8), MeshConfig(data=2, fsdp=2, expert=2)]):
        assert_close(result, expected)


@pytest.mark.parametrize(
    ("settings", "devices", "sizes"),
    [
        (MeshConfig(), 1, (1, 1, 1)),
        (MeshConfig(), 4, (1, 1, 4)),
        (MeshConfig(), 48, (3, 2, 8)),
        (MeshConfig(expert=1), 8, (1, 8, 1)),
        (MeshConfig(data=2), 8, (2, 1, 4)),
    ],
)
def test_unset_axes_take_the_devices_that_are_left(settings, devices, sizes):
    assert settings.sizes(TINY, devices) == sizes


def test_a_model_that_splits_nothing_is_data_parallel():
    assert MeshConfig().sizes(MLPConfig(vocab_size=5), 8) == (8, 1, 1)


def test_a_size_that_does_not_divide_is_refused_with_those_that_would():
    with pytest.raises(UserError, match=r"mesh.expert=3 .* \[1, 2, 4, 8\]"):
        MeshConfig(expert=3).sizes(TINY, 6)
    with pytest.raises(UserError, match=r"multiply to 6, so each is one of \[1, 2, 3, 6\]"):
        MeshConfig(expert=4).sizes(TINY, 6)
