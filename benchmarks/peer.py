"""transformers' Mixtral, trained and scored on the windows that Octavo reads."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import octavo
from lm_core.backend.precision import fastest_dtype
from lm_core.data.batches import Layout, scoring_windows, training_windows
from lm_core.data.prepare import open_corpus
from lm_core.data.store import Split
from moe_lm.huggingface.settings import write_settings


class Setting(NamedTuple):
    experts: str
    dtype: str = "float32"
    """grouped_mm ignores autocast, so only with "bfloat16 weights" does it run in bfloat16."""
    device: str = "cpu"
    compiled: bool = False

    def __str__(self) -> str:
        return f"transformers {self.experts} {self.dtype}{' compiled' * self.compiled}"

    def prepare(self, model: Any) -> Any:
        model.set_experts_implementation(self.experts)
        model.to(self.device)
        if self.dtype == "bfloat16 weights":
            model.bfloat16()
        if self.compiled:
            model.compile()
        return model

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        import torch

        return torch.autocast(self.device, torch.bfloat16, enabled=self.dtype == "bfloat16")


def cpu_settings() -> list[Setting]:
    """Without hardware for it, PyTorch's bfloat16 is about a hundred times slower."""
    dtypes = ["float32", "bfloat16", "bfloat16 weights"] if fastest_dtype() == "bfloat16" else ["float32"]
    return list(itertools.starmap(Setting, itertools.product(("eager", "grouped_mm"), dtypes)))


def mixtral(config: octavo.Config, setting: Setting) -> Any:
    """A fresh `MixtralForCausalLM` of the same shape as `config.model`."""
    import torch
    import transformers

    model: Any = config.model.resolve(open_corpus(config.data).tokenizer.vocab_size, config.data.seq_len)
    # The window is the whole row, and would only cost transformers its fastest attention.
    changes = {"sliding_window": None, "router_aux_loss_coef": 0.01 / model.top_k}
    stored = write_settings(dataclasses.replace(model, dtype="float32"), config.data.seq_len)
    shape = transformers.MixtralConfig.from_dict(stored | changes)
    torch.manual_seed(config.seed)
    return setting.prepare(transformers.AutoModelForCausalLM.from_config(shape))


def train(model: Any, config: octavo.Config, setting: Setting, rates: list[float]) -> Iterator[int]:
    """Takes one AdamW step per learning rate. Yields the number of steps done."""
    import torch

    settings, corpus = config.optimizer, open_corpus(config.data)
    matrices, norms = ([p for p in model.parameters() if (p.ndim > 1) == is_matrix] for is_matrix in (True, False))
    groups = [{"params": matrices, "weight_decay": settings.weight_decay}, {"params": norms, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2), fused=True)
    model.train()
    for step, rate in enumerate(rates):
        rows = step * config.batch_size + np.arange(config.batch_size)
        windows = training_windows(corpus, Layout(config.data.seq_len, 0, 0, 0), config.seed, rows)
        loss = _loss(model, setting, windows.tokens, output_router_logits=True)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm or np.inf)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % config.log_every == 0:
            loss.item()  # Waits for the device, as a log does.
        yield step + 1


def split_of(config: octavo.Config, name: str) -> Split:
    (source,) = open_corpus(config.data).sources.values()
    return source.splits[name]


def score(model: Any, setting: Setting, split: Split, seq_len: int, batch_size: int) -> float:
    """Nats per token. Unlike Octavo, it lets a token attend to the previous document."""
    import torch

    model.eval()
    nats, starts = 0.0, np.arange(0, split.tokens, seq_len)
    with torch.inference_mode():
        for first in range(0, len(starts), batch_size):
            tokens = scoring_windows(split, Layout(seq_len, 0, 0, 0), starts[first : first + batch_size], 0).tokens
            nats += _loss(model, setting, tokens).item() * np.sum(tokens[:, 1:] >= 0)
    return float(nats / split.tokens)


def _loss(model: Any, setting: Setting, windows: Any, **options: bool) -> Any:
    import torch

    tokens = torch.tensor(windows, device=setting.device).long()
    inputs, targets = tokens[:, :-1].clamp(min=0), tokens[:, 1:].where(tokens[:, 1:] >= 0, -100)
    with setting.autocast():
        return model(inputs, labels=targets, shift_labels=targets, use_cache=False, **options).loss
