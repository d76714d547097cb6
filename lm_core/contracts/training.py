"""A step trains every parameter, and gives the same result on any mesh and after a resume."""

import contextlib
import functools
import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from lm_core.backend.caches import until_code_changes
from lm_core.backend.compiler import quick_jit, quick_options
from lm_core.backend.cross_entropy import softmax_cross_entropy
from lm_core.config import Config
from lm_core.contracts.tiny import END, LENGTH, ROWS, as_windows, layout_of, random_tokens, random_variables, tiny_model
from lm_core.data.batches import Windows
from lm_core.mesh import load_rows
from lm_core.optimizer import OptimizerConfig, TrainState
from lm_core.parameters import Role
from lm_core.placement import MeshConfig, arrange, largest_splits, shardings
from lm_core.runs.checkpoints import Checkpoints, Progress, restore_state
from lm_core.storage.files import as_folder
from lm_core.training.state import abstract_state, new_state
from lm_core.training.step import train_step


def tiny_config(config: Config) -> Config:
    model, microbatches = tiny_model(config.model), min(2, config.microbatches)
    return replace(config, model=model, mesh=MeshConfig(), batch_size=ROWS, microbatches=microbatches)


def lacks_gradients(config: Config) -> str | None:
    gradients = flatten_dict(_first_step(config).optimizer[0], sep="/")
    for problem, is_wrong in (("no gradient", lambda g: not g.any()), ("a NaN", lambda g: not np.isfinite(g).all())):
        if names := [name for name, gradient in gradients.items() if is_wrong(gradient)]:
            return f"{', '.join(names[:4])}{' and others' * (len(names) > 4)} got {problem}"
    return None


def climbs(config: Config) -> str | None:
    """Without weights to decay, the first update must point against the gradient."""
    gradients = random_variables(config.model)["params"]
    optimizer = config.optimizer.build(config.steps, config.model.declared.roles)

    def slope(gradients: PyTree[Array]) -> Array:
        params = optax.tree.zeros_like(gradients)
        return optax.tree.vdot(gradients, optimizer.update(gradients, optimizer.init(params), params)[0])

    with jax.set_mesh(None):
        is_uphill = quick_jit(slope)(gradients) > 0
    problem = (
        "the optimizer steps uphill. `direction` takes a transformation such as optax.scale_by_lion, not optax.lion"
    )
    return problem if is_uphill else None


def loss_has_another_gradient() -> str | None:
    def gradient(loss: Callable[..., Array], logits: Array) -> Array:
        return jax.grad(lambda logits: loss(logits, jnp.arange(len(logits))).sum())(logits)

    both = quick_jit(lambda logits: [gradient(f, logits) for f in (softmax_cross_entropy, softmax_cross_entropy.fun)])
    with jax.set_mesh(None):
        written, derived = both(np.random.default_rng(0).normal(0, 9, (4, 8)).astype(np.float32))
    problem = "the cross-entropy was edited, and its hand-written gradient was not. Add a LossTerm instead"
    return None if np.allclose(written, derived, atol=1e-5) else problem


def meshes_disagree(config: Config) -> str | None:
    limits, left, sizes = largest_splits(config.model), min(ROWS // config.microbatches, jax.local_device_count()), {}
    for axis in ("expert", "fsdp", "data"):
        sizes[axis] = math.gcd(limits.get(axis, 2 if axis == "data" else 1), 2 if left > 1 else 1)
        left //= sizes[axis]
    expected, actual = _first_step(config), _first_step(config, (sizes["data"], sizes["fsdp"], sizes["expert"]))
    before = {"params": random_variables(config.model)["params"]}
    # An update can be as large for a gradient that is only rounding, so it is compared loosely.
    for what, tolerance, trees in (
        ("gradient", 1e-3, [state.optimizer[0] for state in (actual, expected)]),
        ("new value", 1e-3, [{**state.variables, "params": {}} for state in (actual, expected)]),
        (
            "update",
            0.1,
            [optax.tree.sub({"params": state.variables["params"]}, before) for state in (actual, expected)],
        ),
    ):
        ours, theirs = (flatten_dict(tree, sep="/") for tree in trees)
        floor = 1e-6 * max((np.linalg.norm(array) for array in theirs.values()), default=0)
        for name, array in theirs.items():
            if not np.linalg.norm(ours[name] - array) <= tolerance * np.linalg.norm(array) + floor:
                return f"the {what} of {name} on the mesh {sizes} differs from that on one device"
    return None


def resumes_differently(config: Config) -> str | None:
    """The resumed run reads its config and its state back from disk, and traces its step again."""
    state, mesh = _first_step(config), _mesh((1, 1, 1))
    if (stored := Config.from_json(json.loads(json.dumps(config.to_json())))) != config:
        return "the config does not come back from JSON as it was. Use plain numbers, strings, tuples and Settings"
    like = abstract_state(_keeping_gradients(config), mesh)
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(Checkpoints(as_folder(folder), 0)) as checkpoints:
            checkpoints.prepare()
            checkpoints.save(
                jax.device_put(state, shardings(like)), Progress(), {}, is_kept=True, before_receipt=lambda: None
            )
            checkpoints.wait()
        restored = restore_state(as_folder(folder), 1, like)
    unbroken, resumed = _step(config, mesh)(state), _Step(stored, mesh, twin=_step(config, mesh))(restored)
    if jax.tree.all(jax.tree.map(functools.partial(np.array_equal, equal_nan=True), unbroken, resumed)):
        return None
    return 'a step after a resume has other bits. Keep state in the "state" collection, and draw from `make_rng`'


class _KeepGradients(NamedTuple):
    """An optimizer whose state also holds the last gradients."""

    optimizer: OptimizerConfig

    def build(self, steps: int, roles: PyTree[Role]) -> optax.GradientTransformation:
        keep = optax.GradientTransformation(optax.tree.zeros_like, lambda new, *_, **__: (new, new))
        return optax.chain(keep, self.optimizer.build(steps, roles))


def _keeping_gradients(config: Config) -> Config:
    return config.unchecked(optimizer=_KeepGradients(config.optimizer))


class _Step:
    """`train_step`, compiled for a mesh, on the same random rows every time."""

    def __init__(self, config: Config, mesh: Mesh, twin: "_Step | None" = None) -> None:
        tokens, config = random_tokens(config.model, 0), _keeping_gradients(config)
        tokens[::2, -LENGTH // 2] = END
        self.like = abstract_state(config, mesh)
        self.windows = load_rows(lambda rows: Windows._make(x[rows] for x in as_windows(tokens)), ROWS, mesh)

        def step(state: TrainState, windows: Windows) -> TrainState:
            return train_step(config, state, layout_of(config.model).batch(windows))[0]

        with jax.set_mesh(mesh):
            lowered = jax.jit(step, out_shardings=shardings(self.like)).lower(self.like, self.windows)
        self.text = lowered.as_text()
        self.program: jax.stages.Compiled = (
            twin.program if twin and twin.text == self.text else lowered.compile(quick_options())
        )

    def __call__(self, state: TrainState) -> TrainState:
        return jax.device_get(self.program(jax.device_put(state, shardings(self.like)), self.windows))


_step = until_code_changes(2)(_Step)


@until_code_changes(2)
def _first_step(config: Config, sizes: tuple[int, ...] = (1, 1, 1)) -> TrainState:
    state = quick_jit(functools.partial(new_state, _keeping_gradients(config)))(random_variables(config.model))
    return _step(config, _mesh(sizes))(jax.device_get(state))


def _mesh(sizes: tuple[int, ...]) -> Mesh:
    return arrange(jax.local_devices()[: math.prod(sizes)], sizes)
