"""Cuts a traced function into compiled stages wherever it calls `pause`, so that the host can act in between.

This is how the expert cache runs the model's own forward pass, whatever its blocks and its head are.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from lm_core.backend.programs import compile_lowered, compiling

_pause = core.Primitive("pause")
_pause.def_abstract_eval(lambda first, *_, number: first.update(dtype=jnp.dtype(jnp.float32), weak_type=False))


def pause(number: int, *arrays: Array) -> Array:
    """Hands `arrays` to the host, which answers with a float32 array shaped like the first."""
    return _pause.bind(*arrays, number=number)


class _Stage(NamedTuple):
    program: jax.stages.Compiled
    inputs: list[core.Var]
    outputs: list[core.Var]
    last_needed: list[core.Var]
    pause: core.JaxprEqn | None


class Staged:
    def __init__(self, function: Callable[..., Any], mesh: Mesh, consumed: PyTree, *arguments: PyTree) -> None:
        """Compiles `function(consumed, *arguments)`. The results may take over the memory of `consumed`."""
        with compiling(mesh):
            closed, result = jax.make_jaxpr(function, return_shape=True)(consumed, *arguments)
            self._jaxpr, self._result = closed.jaxpr, jax.tree.structure(result)
            self._constants = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
            self._stages = _cut(closed.jaxpr, mesh, donated=closed.jaxpr.invars[: len(jax.tree.leaves(consumed))])

    def __call__(self, answer: Callable[..., Array], *arguments: PyTree) -> PyTree[Array]:
        """`answer(number, *arrays)` is called at each pause."""
        values = self._constants | dict(zip(self._jaxpr.invars, jax.tree.leaves(arguments), strict=True))

        def read(variable: Any) -> Any:
            is_literal = isinstance(variable, core.Literal)
            return np.asarray(variable.val, variable.aval.dtype) if is_literal else values[variable]

        for stage in self._stages:
            values.update(zip(stage.outputs, stage.program(*map(read, stage.inputs)), strict=True))
            if stage.pause:
                values[stage.pause.outvars[0]] = answer(stage.pause.params["number"], *map(read, stage.pause.invars))
            for variable in stage.last_needed:
                del values[variable]
        return jax.tree.unflatten(self._result, map(read, self._jaxpr.outvars))


def _cut(jaxpr: core.Jaxpr, mesh: Mesh, donated: Sequence[core.Var]) -> list[_Stage]:
    """From the last stage to the first, so that each knows which of its values are needed later."""
    ends = [index for index, equation in enumerate(jaxpr.eqns) if equation.primitive is _pause]
    stages: list[_Stage] = []
    needed, programs = _variables(jaxpr.outvars), dict[str, jax.stages.Compiled]()
    for start, end in reversed(list(zip([-1, *ends], [*ends, None], strict=True))):
        pause, after = None if end is None else jaxpr.eqns[end], needed
        needed = needed | _variables(pause.invars if pause else [])
        equations, used = list[core.JaxprEqn](), dict(needed)
        for equation in reversed(jaxpr.eqns[start + 1 : end]):
            if any(variable in used for variable in equation.outvars):
                equations.insert(0, equation)
                used |= _variables(equation.invars)
        made = _variables([variable for equation in equations for variable in equation.outvars])
        read = _variables([variable for equation in equations for variable in equation.invars])
        inputs, outputs = [v for v in read if v not in made], [v for v in made if v in needed]

        reusable = [output.aval for output in outputs]
        donate = [i for i, v in enumerate(inputs) if v in donated and v not in needed and v.aval in reusable]
        lowered = _lower(jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=equations), mesh, donate)
        if (text := lowered.as_text()) not in programs:  # Layers that are alike share one program.
            programs[text] = compile_lowered(lowered, mesh)
        needed |= _variables(inputs)
        stages.insert(0, _Stage(programs[text], inputs, outputs, [v for v in needed if v not in after], pause))
        needed = {v: None for v in needed if v not in made and not (pause and v is pause.outvars[0])}
    return stages


def _variables(atoms: Sequence[core.Var | core.Literal]) -> dict[core.Var, None]:
    """A set that keeps its order."""
    return {atom: None for atom in atoms if isinstance(atom, core.Var)}


def _lower(jaxpr: core.Jaxpr, mesh: Mesh, donate: list[int]) -> jax.stages.Lowered:
    avals: list[Any] = [variable.aval for variable in jaxpr.invars]
    like = (
        jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type, sharding=NamedSharding(mesh, P())) for a in avals
    )
    return jax.jit(lambda *inputs: jax.core.eval_jaxpr(jaxpr, [], *inputs), donate_argnums=donate).lower(*like)
