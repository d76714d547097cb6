"""Losses and statistics from inside a model: one call from any depth, with no change to what a layer returns.

Each call sows into the Linen module that is running, and `ModelConfig.forward` gathers what was sown.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from flax.traverse_util import flatten_dict
from jaxtyping import Array, ArrayLike, Float, PyTree

from lm_core.errors import UserError, require

Statistics = dict[str, Float[Array, "..."]]
"""Each is averaged over layers, microbatches and steps, unless its name is a `Maximum` or a `StepTotal`."""

RECORDED = ("losses", "statistics", "intermediates")
_MARK = "@"
"""Linen refuses a variable that has the name of a submodule."""


class Maximum(str):
    """The name of a statistic of which the largest value is logged."""


class StepTotal(str):
    """The name of a statistic made from `mean_over_step`, so that its last microbatch speaks for the whole step."""


_running: ContextVar[nn.Module | str | None] = ContextVar("running", default=None)
"""The innermost module; or what is running instead, where nothing can be sown."""


class _Statistic(struct.PyTreeNode):
    value: Float[Array, "..."]
    kind: type[str] = struct.field(pytree_node=False, default=str)
    per_layer: bool = struct.field(pytree_node=False, default=False)


def add_loss(name: str, value: Float[ArrayLike, ""]) -> None:
    """Adds a term to the training objective, and logs it as `losses/NAME`. Layers that share a name are averaged."""
    require(jnp.ndim(value) == 0, f"The loss {name!r} has shape {jnp.shape(value)}. Reduce it to one number.")
    _sow("losses", name, value)


def log_statistic(
    name: str, values: ArrayLike, *, reduce: Literal["mean", "max"] = "mean", per_layer: bool = False
) -> None:
    """Logs the mean or the maximum of `values` over everything since the last log: as `NAME`, or `NAME/LAYER`."""
    require(reduce in ("mean", "max"), f"The statistic {name!r} needs reduce='mean' or 'max', not {reduce!r}.")
    array = jnp.asarray(values, jnp.float32)
    value, kind = (array.max(), Maximum) if reduce == "max" else (array.mean(), str)
    _sow("statistics", name, _Statistic(value, kind, per_layer))


def log_statistics(statistics: Statistics) -> None:
    """Logs each under its name, and keeps its shape."""
    for name, value in statistics.items():
        _sow("statistics", str(name), _Statistic(value, type(name)))


def expose(name: str, value: PyTree[Array]) -> None:
    """Hands a value to `Model.inspect` and `ModelConfig.summarize`. It costs nothing where they do not read it."""
    _sow("intermediates", name, value)


def mean_over_step(mean: Float[Array, "*shape"], count: ArrayLike) -> Float[Array, "*shape"]:
    """This microbatch's `mean` of `count` tokens, pooled with those of the step's earlier microbatches.

    Only this microbatch gets a gradient (Qiu et al., 2025, arXiv 2501.11873).
    """
    module = _running.get()
    if not isinstance(module, nn.Module) or not module.is_mutable_collection("counts"):
        return mean
    earlier: Any = module.get_variable("earlier", _MARK)
    call = len(module.get_variable("counts", _MARK, ()))
    total, tokens = earlier[call] if earlier else (0.0, 0.0)
    total, tokens = total + jax.lax.stop_gradient(mean) * count, tokens + jnp.float32(count)
    module.sow("counts", _MARK, (total, tokens))
    return total / jnp.maximum(1, tokens) + (mean - jax.lax.stop_gradient(mean))


@contextlib.contextmanager
def sowing_into(target: nn.Module | str) -> Iterator[None]:
    """A string names code that cannot sow, for the error."""
    token = _running.set(target)
    try:
        yield
    finally:
        _running.reset(token)


def track_modules(call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
    """A Linen interceptor that lets the calls above find their module."""
    if isinstance(_running.get(), str):
        return call(*arguments, **options)
    with sowing_into(context.module):
        return call(*arguments, **options)


def _sow(collection: str, name: str, value: Any) -> None:
    module = _running.get()
    if isinstance(module, str):
        raise UserError(f"{name!r} cannot be recorded from {module}. Record it from a layer, such as the block.")
    require(
        module is None or module.sow(collection, _MARK + name, value),
        f"{name!r} is recorded inside a Linen transform that does not pass the {collection!r} collection out.",
    )


def gather_losses(sown: Mapping[str, Any]) -> Statistics:
    """Added up within a layer, and averaged over the layers."""
    totals: dict[str, dict[str, Any]] = {}
    for name, layers in by_layer(sown).items():
        for call, value in layers.items():
            sums, layer = totals.setdefault(f"losses/{name}", {}), call.partition("#")[0]
            sums[layer] = sums[layer] + value if layer in sums else value
    return {name: jnp.stack(list(sums.values())).mean() for name, sums in totals.items()}


def gather_statistics(sown: Mapping[str, Any], intermediates: Mapping[str, Any]) -> Statistics:
    """What Linen's own `sow` gave counts as a mean: any array among the statistics, and numbers among intermediates."""
    numbers = {
        name: layers
        for name, layers in by_layer(intermediates).items()
        if all(getattr(value, "shape", None) == () for value in layers.values())
    }
    groups: dict[str, list[_Statistic]] = {}
    for name, layers in (numbers | by_layer(sown)).items():
        for layer, value in layers.items():
            statistic = value if isinstance(value, _Statistic) else _Statistic(jnp.mean(value))
            full_name = f"{name}/{layer.partition('#')[0]}" if statistic.per_layer else name
            groups.setdefault(full_name, []).append(statistic)
    gathered: Statistics = {}
    for name, group in groups.items():
        shapes, kinds = {jnp.shape(part.value) for part in group}, {part.kind for part in group}
        require(len(shapes) == 1, f"Layers log {name!r} with different shapes. Give each its own name.")
        require(Maximum not in kinds or len(kinds) == 1, f"{name!r} is logged as a mean and as a maximum. Rename one.")
        values = jnp.stack([part.value for part in group]).astype(jnp.float32)
        kind = kinds.pop() if len(kinds) == 1 else str
        gathered[kind(name)] = values.max(axis=0) if kind is Maximum else values.mean(axis=0)
    return gathered


def by_layer(sown: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """A collection's values by name and then by layer, such as "layer_3". A layer's second value is "layer_3#1"."""
    named: dict[str, dict[str, Any]] = {}
    for (*path, name), values in flatten_dict(dict(sown)).items():
        layers = named.setdefault(name.removeprefix(_MARK), {})
        layer = next((part for part in path if part[-1].isdigit()), "/".join(path) or "model")
        for value in values:
            earlier = sum(other.partition("#")[0] == layer for other in layers)
            layers[f"{layer}#{earlier}" if earlier else layer] = value
    return named


def layer_number(layer: str) -> int:
    """0 for a layer without a number."""
    return int(re.findall(r"\d+", "0 " + layer.partition("#")[0])[-1])


def in_order(layers: Mapping[str, Any]) -> list[tuple[int, Any]]:
    """Each value with its layer's number. JAX would sort layer_10 before layer_2."""
    return [(layer_number(layer), layers[layer]) for layer in sorted(sorted(layers), key=layer_number)]
