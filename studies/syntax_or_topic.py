"""What do experts specialise in? And is routing by meaning better or worse, for the loss and for an expert cache?"""

import statistics
from collections.abc import Iterator
from typing import Any

import octavo
from lm_core.data.prepare import open_corpus
from lm_core.inference.scoring import Score, score_split
from lm_core.model import NO_DOMAIN
from moe_lm.routers import ByDomain, DocumentPool
from octavo.config_files import override
from studies import common

SOURCES = (
    "code=builtin:python",
    f"prose={common.PROSE}",
    f"maths={common.MATHS},field=answer",
    f"wikipedia={common.WIKIPEDIA}",
    f"russian={common.RUSSIAN}",
)
PROMPTS = ("def __init__(self", "Call me Ishmael.", "She has 4 * 12 =", " The album was released", "Нехлюдов сказал")


def get_config() -> octavo.Config:
    changes = {"data.path": SOURCES, "data.vocab_size": 1024, "data.seq_len": 128, "batch_size": 10}
    return override(common.small_transformer(), {**changes, "model.num_experts": 10})


def get_sweep() -> octavo.Sweep:
    routers = {
        "top-2": {},
        "document-pool": {"model.router": DocumentPool(pool_size=3)},
        "by-domain": {"model.router": ByDomain(groups=len(SOURCES))},
    }
    return octavo.Sweep(grid={"router": routers, "seed": common.SEEDS}, test=True)


def bits(layers: list[dict[str, Any]], about: str) -> float:
    """The first expert's mutual information with `about`, above the shuffled baseline, averaged over the layers."""
    return statistics.fmean(layer["information"][about]["excess"] for layer in layers)


def unlabelled_loss(model: octavo.Model) -> float:
    """The test loss when no router is told the domain."""
    sources = open_corpus(common.config_of(model).data).sources.values()
    return Score.total(score_split(model, source.splits["test"], domain=NO_DOMAIN) for source in sources).loss


def hit_rate(model: octavo.Model) -> float:
    """With 3 of the 10 experts cached, while sampling from one prompt per domain."""
    assert model.run
    offloaded = octavo.load(model.run.folder, expert_cache=3)
    for prompt in PROMPTS:
        offloaded.sample(prompt, max_tokens=100)
    assert offloaded.offloaded
    return offloaded.offloaded.report()["hit_rate"]


def table() -> Iterator[dict[str, object]]:
    for row, models in common.run("syntax_or_topic", get_config(), get_sweep()):
        reports = [octavo.routing_report(model, max_tokens=20_000).figures["layers"] for model in models]
        is_labelled = row.settings["model.router"] == "ByDomain"
        yield {
            "Router": row.settings["model.router"],
            "Test loss": common.pooled(row, "test/loss"),
            "Test loss without labels": common.spread([unlabelled_loss(model) for model in models])
            if is_labelled
            else "same",
            "Bits about the token": common.spread([bits(layers, "token") for layers in reports], 2),
            "Bits about the domain, given the token": common.spread(
                [bits(layers, "domain_given_token") for layers in reports], 2
            ),
            "Cache hit rate": common.spread([hit_rate(model) for model in models], 2),
        }


if __name__ == "__main__":
    common.print_table(table())
