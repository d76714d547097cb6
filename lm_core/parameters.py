"""A parameter states its role and its sharding where it is created. All that treats parameters differently follows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import flax.linen as nn
import jax
from jaxtyping import Array

Role = Literal["embedding", "head", "router", "expert", "query_key", "matrix", "norm", "other"]
"""An "expert" is a stack of routed experts on a leading axis. Plain Linen parameters are "other"."""

READ_BY_MATMULS: tuple[Role, ...] = ("head", "expert", "query_key", "matrix")
"""Matrices of these roles can be held in the compute dtype without changing any result."""

_WHOLE_MODULE = "*"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Declaration:
    role: Role
    share: float = 1.0
    """How much of it one token uses."""
    training_uses: float = 1.0
    """How many times a token multiplies by all of it in training."""


def parameter(
    module: nn.Module,
    name: str,
    shape: Sequence[int | None],
    init: nn.initializers.Initializer,
    role: Role | Declaration,
    axes: tuple[str | None, ...] | None = None,
) -> Array:
    """`module.param`, with a role and the mesh axis that each dimension is split along."""
    declare(module, role, name)
    return cast(Array, module.param(name, nn.with_partitioning(init, axes) if axes else init, tuple(shape)))


def declare(module: nn.Module, role: Role | Declaration, name: str = _WHOLE_MODULE) -> None:
    """Gives a role to one parameter, or to all in `module` and its submodules."""
    if module.is_mutable_collection("roles"):
        module.put_variable("roles", name, role if isinstance(role, Declaration) else Declaration(role))


def declare_linen_layers(call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
    """An interceptor that declares for Linen's own layers, while a model makes one prediction."""
    if isinstance(context.module, nn.Embed):
        declare(context.module, "embedding")
    elif isinstance(context.module, nn.Dense) and context.method_name == "__call__" and arguments:
        declare(context.module, Declaration("other", training_uses=math.prod(arguments[0].shape[:-1])))
    return call(*arguments, **options)


def find_declaration(scope: Any, path: tuple[str, ...]) -> Declaration:
    """A parameter's, in the "roles" collection. The outermost counts."""
    for part in path:
        if _WHOLE_MODULE in scope:
            return scope[_WHOLE_MODULE]
        scope = scope.get(part, {})
    return scope or Declaration("other")
