"""`octavo sample`"""

from dataclasses import dataclass, field

from tyro.conf import OmitArgPrefixes, Suppress, UseAppendAction

from lm_core.errors import require
from lm_core.inference.sampling import Sampling
from octavo.commands import terminal
from octavo.commands.flags import ModelFlags, parse


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Generate text."""

    prompt: UseAppendAction[tuple[str, ...]] = ()
    """Text to continue. Repeat the flag for several prompts."""
    num_samples: int = 1
    """Continuations per prompt."""
    sampling: OmitArgPrefixes[Sampling] = field(default_factory=Sampling)
    seq_len: Suppress[None] = None


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "sample", arguments)
    require(flags.num_samples > 0, f"num_samples must be positive, not {flags.num_samples}.")
    model, prompts = flags.load(), flags.prompt or ("",)
    unprinted = [prompts[0]]

    def stream_first_sample(number: int, text: str) -> None:
        if number == 0:
            print(terminal.printable((unprinted.pop() if unprinted else "") + text), end="", flush=True)

    on_text = None if flags.json else stream_first_sample
    samples, speed = model.sample(prompts, flags.num_samples, on_text=on_text, **vars(flags.sampling))
    cache = model.offloaded.report() if model.offloaded else None
    if flags.json:
        result = {"samples": [sample._asdict() for sample in samples], "tokens_per_second": speed}
        terminal.print_json(result | ({"expert_cache": cache} if cache else {}))
        return

    texts = [prompts[number // flags.num_samples] + sample.text for number, sample in enumerate(samples)]
    print(terminal.printable(join_samples(texts)[0 if unprinted else len(texts[0]) :]), flush=True)
    terminal.say(f"{speed:,.1f} tokens/s", style="dim")
    if cache:
        peak = cache["peak_memory_bytes"] / 1e6
        terminal.say(f"Expert cache: hit rate {cache['hit_rate']:.0%}, peak memory {peak:,.0f} MB", style="dim")


def join_samples(texts: list[str]) -> str:
    return ("\n" + "-" * 40 + "\n" if any("\n" in text for text in texts) else "\n").join(texts)
