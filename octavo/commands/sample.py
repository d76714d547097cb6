"""`octavo sample`"""

from dataclasses import dataclass, field

from tyro.conf import OmitArgPrefixes

from lm_core.sampling import Sample, Sampling
from octavo.commands import terminal
from octavo.commands.flags import ModelFlags, parse


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Generate text."""

    prompt: str = ""
    """Text to continue."""
    num_samples: int = 1
    """How many continuations."""
    sampling: OmitArgPrefixes[Sampling] = field(default_factory=Sampling)


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "sample", arguments)
    samples, speed = flags.load().sample(flags.prompt, flags.num_samples, **vars(flags.sampling))
    if flags.json:
        terminal.print_json({"samples": [sample._asdict() for sample in samples], "tokens_per_second": speed})
    else:
        print(terminal.printable(format_samples(flags.prompt, samples)))


def format_samples(prompt: str, samples: list[Sample]) -> str:
    texts = [prompt + sample.text for sample in samples]
    return ("\n" + "-" * 40 + "\n" if any("\n" in text for text in texts) else "\n").join(texts)
