"""The routing report: figures for every layer, and a page that shows some layers in detail."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, cast

from lm_core.data.spelling import label
from lm_core.errors import UserError, require
from lm_core.inference.trained import Trained
from lm_core.model import ModelConfig
from lm_core.settings import Settings
from lm_core.statistics import layer_number
from moe_lm.analysis.excerpts import excerpt
from moe_lm.analysis.page import render_page
from moe_lm.analysis.routes import Domain, collect_routes, middle_windows, spread_windows
from moe_lm.analysis.statistics import routing_figures
from moe_lm.config import TransformerConfig


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Settings):
    layers: tuple[int, ...] | Literal["all"] = ()
    """The layers whose shares, text and tokens the page shows: numbers from 0, or all. By default the first, middle
    and last. The figures cover every layer."""
    max_tokens: int = 50_000
    """The most tokens read from a domain, in evenly spaced windows."""
    excerpt_tokens: int = 300
    """Tokens of each domain that the page quotes, in colour."""
    batch_size: int | None = None
    """Windows routed at once."""

    def validate(self) -> None:
        self.require_nonnegative("excerpt_tokens")
        require(self.max_tokens > 1, f"max_tokens must be at least 2, not {self.max_tokens}.")

    def shown_layers(self, config: ModelConfig) -> list[int]:
        sparse, count = _sparse_layers(config)[0], cast(TransformerConfig, config).num_layers
        chosen = (
            sparse if self.layers == "all" else self.layers or (sparse[0], sparse[(len(sparse) - 1) // 2], sparse[-1])
        )
        for layer in chosen:
            require(-count <= layer < count, f"This model has no layer {layer}. Choose from 0 to {count - 1}.")
            require(layer % count in sparse, f"Layer {layer} is dense, so it has no routing. Choose from {sparse}.")
        return sorted({layer % count for layer in chosen})


@dataclass(frozen=True, repr=False)
class RoutingReport:
    figures: dict[str, Any]
    """What `octavo routing --json` prints."""
    layers: list[int]
    """Those that the page shows in detail."""
    excerpts: dict[str, list[dict[str, Any]]]

    def html(self, title: str) -> str:
        """One page that needs no other file."""
        return render_page(title, self.figures, self.layers, self.excerpts)


def report_routing(
    model: Trained,
    domains: dict[str, Domain],
    options: ReportOptions,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> RoutingReport:
    tokenizer, shown = model.tokenizer, options.shown_layers(model.config)
    layers, num_experts = _sparse_layers(model.config)
    max_tokens, excerpt_tokens, batch_size = options.max_tokens, options.excerpt_tokens, options.batch_size
    starts = {name: spread_windows(domain.split, model.seq_len, max_tokens) for name, domain in domains.items()}
    done = 0

    def on_windows(count: int) -> None:
        nonlocal done
        on_progress(done := done + count, sum(map(len, starts.values())))

    routes, excerpts, sizes = {}, {}, {}
    for name, domain in domains.items():
        sample = collect_routes(model, domain, starts[name], batch_size, on_windows)
        require(
            (sample.experts.max(axis=(0, 2)) < num_experts).all(),
            "The router chose an expert that the model does not have.",
        )
        routes[name] = sample.select((sample.tokens != tokenizer.end_id).nonzero()[0][:max_tokens])
        middle = collect_routes(model, domain, middle_windows(domain.split, model.seq_len, excerpt_tokens), batch_size)
        quoted, columns = middle.select(slice(excerpt_tokens + 1)), [layers.index(layer) for layer in shown]
        excerpts[name] = excerpt(quoted, tokenizer, columns) if excerpt_tokens else []
        available = len(domain.split.stream) - domain.split.documents - len(domain.split.inner_ends)
        sizes[name] = {"tokens": len(routes[name].tokens), "available_tokens": available, "id": domain.id}
    figures = routing_figures(routes, num_experts, functools.cache(functools.partial(label, tokenizer)), layers)
    return RoutingReport({"domains": sizes, **figures}, shown, excerpts)


def _sparse_layers(config: ModelConfig) -> tuple[list[int], list[int]]:
    """Their numbers, and how many experts each has."""
    stacks = {layer_number(path[0]): config.declared.parameters[path][0] for path in config.declared.paths("expert")}
    if not isinstance(config, TransformerConfig) or not stacks:
        kind = "a dense transformer" if isinstance(config, TransformerConfig) else "not a transformer"
        raise UserError(f"This model is {kind}, so it has no routing. Pass one trained with model.num_experts above 1.")
    return sorted(stacks), [len(stacks[layer]) for layer in sorted(stacks)]
