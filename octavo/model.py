"""The model that `train` and `load` return."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lm_core.errors import require
from lm_core.inference.inspection import Inspection, inspect_text
from lm_core.inference.sampling import Generation, OnText, Sampling, generate
from lm_core.inference.trained import Trained
from lm_core.runs.folder import Run
from octavo.checking import sampling_problem

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Model(Trained):
    """A trained model, as `train` and `load` return it."""

    run: Run | None
    """None for a Hugging Face model."""

    def sample(
        self, prompt: str | Sequence[str] = "", num_samples: int = 1, *, on_text: OnText | None = None, **sampling: Any
    ) -> Generation:
        """`num_samples` continuations of each prompt.

        Takes the fields of `Sampling`: `max_tokens`, `temperature`, `top_k`, `top_p`, `seed` and `until`.
        `on_text(sample_number, text)` is called with each piece of text as it is drawn.
        """
        problem = sampling_problem(self.config)
        require(not problem, f"This model cannot sample: {problem}. Test your remedy with `octavo check`.")
        prompts = [text for text in ([prompt] if isinstance(prompt, str) else prompt) for _ in range(num_samples)]
        generation = generate(self, prompts, Sampling(**sampling), on_text)
        if (
            self.context_length
            and (self.config.attention_window or self.config.lookback or 2**31) > self.context_length
        ):
            lengths = {text: len(self.tokenizer.encode_prompt(text)) for text in set(prompts)}
            longest = max(lengths[text] + len(s.token_ids) for text, s in zip(prompts, generation.samples, strict=True))
            if longest > self.context_length:
                log.warning("A sample reached %d tokens; the model was trained on %d.", longest, self.context_length)
        return generation

    def inspect(self, text: str) -> Inspection:
        """The tokens of `text`, with their logits, losses, hidden states and routes."""
        return inspect_text(self, text)

    def __repr__(self) -> str:
        return f"Model({self.run and str(self.run.folder)!r}, {self.config})"
