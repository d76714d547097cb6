"""Any Octavo model as a model of lm-evaluation-harness. It needs the `lm-eval` extra.

Importing this module registers the model "octavo" with the harness.
"""

import itertools
import math
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from lm_core.data.coverage import BITS_PER_LOST_BYTE, lost_in_text
from lm_core.errors import require
from lm_core.inference.likelihood import Request, encode_request, likelihoods
from lm_core.storage.paths import PathLike
from octavo.loading import load
from octavo.model import Model

PROMPTS_PER_BATCH = 16
NATS_PER_LOST_BYTE = BITS_PER_LOST_BYTE * math.log(2)
TOKEN_LIMITS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
"""The harness's names for one setting, in its order of precedence."""


@register_model("octavo")
class OctavoLM(LM):
    def __init__(
        self,
        model: Model | PathLike,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **load_options: Any,
    ) -> None:
        """Takes the options of `octavo.load`. JAX chooses the device, and Octavo the batch: the harness's default,
        one text at a time, would waste both."""
        super().__init__()
        self.model = model if isinstance(model, Model) else load(model, **load_options)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        encoded = [encode_request(self.model.tokenizer, *request.args) for request in requests]
        scores, is_greedy = likelihoods(self.model, encoded, check_greedy=True)
        lost = [lost_in_text(self.model.tokenizer, request.args[1]) for request in requests]
        return [
            (score - NATS_PER_LOST_BYTE * each.bytes, greedy and not each.unknown_tokens)
            for score, greedy, each in zip(scores.tolist(), np.asarray(is_greedy).tolist(), lost, strict=True)
        ]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        tokenizer, texts, owners, windows = self.model.tokenizer, [request.args[0] for request in requests], [], []
        for index, (start, *tokens) in enumerate(map(tokenizer.encode_document, texts)):
            # A model that looks back a fixed distance needs no windows, and would lose context at their edges.
            length = len(tokens) + 1 if self.model.config.lookback else self.model.seq_len
            for window in get_rolling_token_windows(tokens, start, length, context_len=1):
                owners.append(index)
                windows.append(Request(*make_disjoint_window(window)))
        scores = likelihoods(self.model, windows).log_probabilities
        lost = np.array([lost_in_text(tokenizer, text).bytes for text in texts])
        return (np.bincount(np.array(owners, int), scores, len(requests)) - NATS_PER_LOST_BYTE * lost).tolist()

    def generate_until(self, requests: list[Instance]) -> list[str]:
        texts: list[str] = []
        for options, alike in itertools.groupby(requests, lambda request: request.args[1]):
            prompts = [request.args[0] for request in alike]
            for first in range(0, len(prompts), PROMPTS_PER_BATCH):
                texts += self._generate(prompts[first : first + PROMPTS_PER_BATCH], seed=len(texts), **options)
        return texts

    def _generate(
        self,
        prompts: list[str],
        seed: int,
        until: str | list[str] | None = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
        **others: Any,
    ) -> list[str]:
        limits = [limit for name in TOKEN_LIMITS if (limit := others.pop(name, None)) is not None]
        require(not others, f"Octavo cannot generate with {', '.join(others)}. Remove that from the task's settings.")
        if do_sample is False or temperature is None:
            temperature = 1.0 if do_sample else 0.0
        sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k or None, "top_p": top_p, "seed": seed}
        sampling["until"] = tuple(filter(None, [until] if isinstance(until, str) else until or ()))
        samples = self.model.sample(prompts, 1, max_tokens=int(limits[0]) if limits else 256, **sampling).samples
        return [sample.text for sample in samples]
