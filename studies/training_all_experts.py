"""Is it worth training every expert on every token, or a soft tree, to get a better sparse model at inference?"""

import time
from collections.abc import Iterator

import octavo
from moe_lm.routers import AllExperts, Tree
from studies import common


def get_config() -> octavo.Config:
    return common.small_transformer()


def get_sweep() -> octavo.Sweep:
    routers = {
        "top-2": {},
        "all-experts": {"model.router": AllExperts()},
        "top-1": {"model.top_k": 1},  # What the tree costs at inference.
        "tree": {"model.router": Tree(), "model.top_k": 1},
    }
    return octavo.Sweep(grid={"router": routers, "seed": common.SEEDS}, test=True)


def scoring_speed(model: octavo.Model) -> float:
    octavo.evaluate(model, "test")  # Compiles.
    started = time.perf_counter()
    return octavo.evaluate(model, "test")["test"].tokens / (time.perf_counter() - started)


def table() -> Iterator[dict[str, object]]:
    for row, [model, *_] in common.run("training_all_experts", get_config(), get_sweep()):
        yield {
            "Router": row.settings["model.router"],
            "Experts at inference": row.settings["model.top_k"],
            "Last training loss": common.pooled(row, "train/loss"),
            "Test loss": common.pooled(row, "test/loss"),
            "Training tokens/s": f"{round(common.training_speed(common.config_of(model)), -3):,.0f}",
            "Scoring tokens/s": f"{round(scoring_speed(model), -3):,.0f}",
        }


if __name__ == "__main__":
    common.print_table(table())
